"""Times each dashboard page in headless Chromium, until its last chart and table are painted.

python scripts/results_scale.py /tmp/scale.db --series 2000 --commits 1000 --every-page
python scripts/dashboard_speed.py /tmp/scale.db
"""

import argparse
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from command import LONGWATCH
from playwright.sync_api import Page, sync_playwright

from longwatch.results.alerts import find_regressions
from longwatch.results.store import Store
from longwatch.results.wording import metric_title

LIMIT_S = 1.5
# Resolves, with the milliseconds since `start`, in the frame after the page is complete.
WHEN_DRAWN = """([start, heading]) => new Promise((resolve) => {
  const each = (outer, inner) => [...document.querySelectorAll(outer)].every((one) => one.querySelector(inner));
  const check = () => {
    const isNew = document.querySelector("main h1")?.textContent === heading;
    if (isNew && each(".chart", ".trace, .hm")) {
      requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - start)));
    } else setTimeout(check, 15);
  };
  check();
})"""
CLICK = """(href) => {
  const link = Object.assign(document.body.appendChild(document.createElement("a")), { href });
  const start = performance.now();
  link.click();
  return start;
}"""


@contextmanager
def serving(database: str) -> Iterator[str]:
    """Runs `longwatch dashboard` on a free port, and yields its address."""
    command = [*LONGWATCH, "dashboard", "--port", "0", "--db", database]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            said = process.stderr.readline()
            yield next((word for word in said.split() if word.startswith("http://")), "") or sys.exit(said)
        finally:
            process.terminate()


def make_views(store: Store, count: int) -> list[dict[str, tuple[str, str]]]:
    """For each round, each page's link and heading. They differ between rounds, so no answer is a remembered one."""
    alerts = [alert for alert in find_regressions(store).alerts if alert.last_good and alert.shifts[0].after]
    if len(alerts) < count:
        sys.exit(f"{count} rounds need as many alerts, and this history has {len(alerts)}")

    rounds = []
    for index, alert in enumerate(alerts[:count]):
        assert alert.last_good
        series, commit = alert.shifts[0].series, alert.commit
        rounds.append(
            {
                "Regressions": (f"./?page={index + 1}", "Regressions"),
                "History": (f"history?series={series.id}&point={commit.short}", metric_title(series)),
                "All series": ("history", "History"),
                "Scaling": (f"scaling?commit={commit.short}", "Scaling"),
                "Load": (f"load?commit={commit.short}", "Load"),
                "Needle": (f"needle?commit={commit.short}", "Needle"),
                "Trade-offs": (f"tradeoffs?commit={commit.short}", "Trade-offs"),
                "Compare": (f"compare?base={alert.last_good.short}&head={commit.short}", "Compare"),
                "Runs": (f"runs?run={store.run_ids[commit.hash][0]}", "Runs"),
            }
        )
    return rounds


def time_click(page: Page, href: str, heading: str) -> float:
    return float(page.evaluate(WHEN_DRAWN, [page.evaluate(CLICK, href), heading])) / 1000


def time_load(page: Page, url: str, heading: str) -> float:
    page.goto(url, wait_until="commit")
    return float(page.evaluate(WHEN_DRAWN, [0, heading])) / 1000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("database")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    store = Store.open(arguments.database)
    warm_up, *rounds = make_views(store, arguments.rounds + 1)
    clicks: dict[str, list[float]] = {name: [] for name in warm_up}
    loads: dict[str, list[float]] = {name: [] for name in warm_up}
    uncached: dict[str, list[float]] = {name: [] for name in warm_up}
    with serving(arguments.database) as site, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        first_visit_s = time_load(page, site, "Regressions")
        time.sleep(3)  # A reader looks before clicking on.
        first = {name: time_click(page, *view) for name, view in reversed(warm_up.items())}
        time_click(page, *warm_up["Runs"])
        for views in rounds:
            for name, view in views.items():
                time.sleep(0.3)
                clicks[name].append(time_click(page, *view))
        for views in rounds:
            for name, (href, heading) in views.items():
                loads[name].append(time_load(page, site + href, heading))
        page.close()
        for views in rounds:
            for name, (href, heading) in views.items():
                with browser.new_page(viewport={"width": 1280, "height": 900}) as stranger:
                    time.sleep(1)  # for the browser to settle
                    uncached[name].append(time_load(stranger, site + href, heading))
    print(f"{len(store.series):,} series × {len(store.commits):,} commits. Seconds, median of {len(rounds)} (worst).")
    print(f"The first visit, to a server just started and with an empty browser cache: {first_visit_s:.2f}\n")
    print("| Page | By a click | First click after the start | By loading its URL | With an empty cache |")
    print("|---" * 5 + "|")
    for name in warm_up:
        click, load, cold = (f"{median(one[name]):.2f} ({max(one[name]):.2f})" for one in (clicks, loads, uncached))
        print(f"| {name} | {click} | {first[name]:.2f} | {load} | {cold} |")
    return int(any(median(times) > LIMIT_S for times in (*clicks.values(), *loads.values())))


if __name__ == "__main__":
    sys.exit(main())
