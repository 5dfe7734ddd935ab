"""Steps in headless Chromium. Any console error or outside request fails a test."""

from contextlib import contextmanager
from urllib.parse import parse_qsl, urlsplit

from playwright.sync_api import expect


@contextmanager
def visiting(context, site, path=""):
    """Yields the page, and a list of problems that must be empty at the end."""
    page, problems = context.new_page(), []
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("dialog", lambda dialog: (problems.append("a script opened a dialog"), dialog.dismiss()))
    page.on("request", lambda request: request.url.startswith((site, "data:")) or problems.append(request.url))
    try:
        page.goto(site + path)
        yield page, problems
        assert page.locator("img[src='x']").count() == 0
    finally:
        page.close()
    assert problems == []


def query(page):
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).query))


def menu(page, name):
    page.locator("#menu").get_by_role("link", name=name).click()
    expect(page.locator("h1")).to_have_text(name)


def choose(page, label, option):
    page.locator(f'input[id*=\'"label":"{label}"\']').click()
    page.get_by_role("option", name=option).click()
