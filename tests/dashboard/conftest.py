import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 40_000
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def context():
    with sync_playwright() as playwright:
        names = ("chromium", "chromium-browser", "google-chrome", playwright.chromium.executable_path)
        path = next(filter(None, map(shutil.which, names)), None)
        if path is None:
            pytest.skip("no browser: run `apt-get install chromium` or `.venv/bin/playwright install chromium`")
        browser = playwright.chromium.launch(executable_path=path)
        shared = browser.new_context(viewport={"width": 1280, "height": 900}, reduced_motion="reduce")
        shared.set_default_timeout(PATIENCE_MS)
        yield shared
        browser.close()
