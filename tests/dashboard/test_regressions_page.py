"""The home page and the report never look better than things are, and say what they leave out."""

import shlex
from datetime import UTC, datetime, timedelta

import pytest
from browser import visiting
from dashboard_history import PROJECT, serving, source, walk
from playwright.sync_api import expect
from stored_results import LATENCY, PROBE, STEPS, Results, metric, noisy, sha

from longwatch.cli import main
from longwatch.dashboard.markup import to_html
from longwatch.dashboard.pages import PAGES, overview
from longwatch.dashboard.report import render_report
from longwatch.dashboard.view import View
from longwatch.results.records import Cell, Kind, Measurement, Metric, RunStatus, Status

SHORT, LONG = metric("ttft", context_length=512), metric("ttft", context_length=8000)
POOL = Metric("pool", unit="bytes", kind=Kind.COUNTER)


@pytest.fixture
def stored(location):
    return Results(location, PROJECT)


def ago(minutes):
    return datetime.now(UTC) - timedelta(minutes=minutes)


def home(stored, page="", **query):
    return PAGES[page].draw(source(stored.path).snapshot(), View(page, query))


def text(node):
    return " ".join(" ".join(part for part in walk(node) if isinstance(part, str)).split())


def green(node):
    return [text(part) for part in walk(node) if "tone-good" in str(getattr(part, "className", ""))]


def measure_a_range_whose_tip_crashes(stored):
    """As `run HEAD~2..HEAD` does: the newest commit first."""
    stored.run(0, {SHORT: 1.0, LONG: 2.0}, batch="before", started_at=ago(60))
    stored.run(2, {SHORT: 1.0, LONG: "killed by SIGSEGV"}, batch="range", started_at=ago(9))
    stored.run(1, {SHORT: 1.0, LONG: 2.0}, batch="range", started_at=ago(5))


def test_the_page_and_the_report_give_the_health_of_the_whole_command_and_of_the_tip(context, stored, tmp_path):
    measure_a_range_whose_tip_crashes(stored)
    assert main(["report", "--output", "report.html"]) == 0

    def check(page):
        expect(page.locator(".tile", has_text="Last run")).to_contain_text("Failed 2 commits")
        expect(page.locator(".tile", has_text="newest commit")).to_contain_text(f"1 of 2 done1 failed at {sha(2)[:8]}")
        expect(page.locator("main .notice").first).to_have_text(f"In the last run, 1 cell failed at {sha(2)[:8]}.")
        assert page.locator(".tiles .tone-good").count() == 0

    with visiting(context, (tmp_path / "report.html").as_uri()) as (page, _):
        check(page)
        expect(page.get_by_role("heading", name=f"Cells that did not finish at {sha(2)[:8]}")).to_be_visible()
    with serving(stored.path) as site, visiting(context, site) as (page, _):
        check(page)
        page.locator(".tile", has_text="Last run").click()
        expect(page.locator("h1")).to_have_text("Runs")
        expect(page.locator("table").last).to_contain_text("killed by SIGSEGV")


def test_a_later_run_of_an_old_commit_does_not_hide_the_tip_and_a_rerun_of_the_tip_clears_it(stored):
    measure_a_range_whose_tip_crashes(stored)
    stored.run(0, {SHORT: 1.0}, batch="old", started_at=ago(3))
    assert "1 of 2 done 1 failed" in text(home(stored))
    stored.run(2, {LONG: 2.0}, batch="again", started_at=ago(2))
    assert "2 of 2 done None failed" in text(home(stored))
    assert green(home(stored)) == ["Complete", "No open alerts in 2 series over 3 commits."]


def test_a_lost_shard_and_a_command_that_stopped_early_are_said(stored):
    stored.run(0, {SHORT: 1.0}, started_at=ago(9))
    stored.run(1, {SHORT: 1.0}, started_at=ago(5), details={"elsewhere": [["suite", LONG.params]]}, batch="b")
    assert "1 of 2 done 1 not measured" in text(home(stored)) and green(home(stored)) == ["Complete"]
    stored.run(0, {}, started_at=ago(7), batch="b", planned=(Cell("suite"),), status=RunStatus.INCOMPLETE)
    assert f"stopped before its end, at {sha(0)[:8]}" in text(home(stored)) and green(home(stored)) == []


@pytest.mark.parametrize(
    ("readings", "words"),
    [
        (["out of memory"], "1 benchmark fails"),
        (["out of memory"] * 3, "The reason: out of memory"),
        ([1.0, 1.0, Measurement(LATENCY, status=Status.SKIPPED)], "The last run measured nothing"),
        ([1.0, 1.0, None], "Nothing could be judged"),
    ],
)
def test_nothing_is_green_where_everything_failed_or_nothing_was_measured(stored, readings, words):
    stored.history({LATENCY: readings, PROBE: [1.0] * len(readings)})
    report = render_report(source(stored.path).snapshot()).partition("<body>")[2].partition("<script>")[0]
    assert words in text(home(stored)) and green(home(stored)) == []
    assert words in report and "tone-good" not in report


def test_accepting_a_crash_does_not_turn_the_page_green(stored):
    stored.history({SHORT: [1.0, 1.0], LONG: [1.0, "SIGSEGV"]})
    assert main(["accept", sha(1)]) == 0
    assert "No alert is open, but 1 benchmark fails" in text(home(stored)) and green(home(stored)) == []
    assert "Not shown: 1 accepted alert." in render_report(source(stored.path).snapshot())


def test_a_filter_says_what_it_hides_and_accepting_leaves_that_open(context, stored):
    stored.history({POOL: [1.0, 2.0], LATENCY: [1.0, "SIGSEGV"]})
    with serving(stored.path) as site, visiting(context, site, "?kind=memory") as (page, _):
        expect(page.locator("article h3")).to_contain_text("pool is up 100%")
        expect(page.locator("article footer")).to_contain_text("hides more of this alert: failure (1 series)")
        page.get_by_role("button", name="Accept").click()
        expect(page.get_by_label("Failure: 1 series")).not_to_be_checked()
        page.get_by_role("button", name="Accept alert").click()
        expect(page.get_by_text("The other kinds stay open")).to_be_visible()
        page.goto(site)
        expect(page.locator("article h3")).to_contain_text("is failing")
    assert {one.category: one.state for one in stored.regressions().alerts[0].shifts} == {
        "failure": "confirmed",
        "memory": "accepted",
    }


def test_every_decision_stays_on_the_card_in_the_history_and_in_the_download(stored):
    stored.history({STEPS: [1, 2]})
    for note in ("Ann: worth it", "", "Bo: agreed"):
        assert main(["accept", sha(1), "--note", note]) == 0
    download = PAGES[""].table(source(stored.path).snapshot(), View("", {"state": "accepted"})).to_csv()
    for shown in (
        text(home(stored, state="accepted")),
        text(home(stored, "history", series="1", point=sha(1))),
        download,
    ):
        assert shown.count("UTC for counter") == 3 and shown.index("Ann: worth it") < shown.rindex("Bo: agreed")


def test_the_notes_that_do_not_fit_are_counted(stored):
    levels = [level for level in (1.0, 1.4, 2.0, 2.8, 4.0) for _ in range(10)]
    stored.history({PROBE: noisy(levels, 0.002), LATENCY: noisy(levels, 0.002)})
    assert "Not shown: 2 earlier changes" in to_html(overview.notes(source(stored.path).snapshot()))


@pytest.mark.parametrize(("page", "query"), [("", {}), ("compare", {}), ("history", {"series": "1", "point": sha(1)})])
def test_a_pages_command_works_on_a_database_with_another_name(location, capsys, page, query):
    stored = Results(location.with_name("team's results.db"), PROJECT)
    stored.history({STEPS: [1, 2]})
    lines = [part.value for part in walk(home(stored, page, **query)) if type(part).__name__ == "CopyButton"]
    assert {main(shlex.split(line)[1:]) for line in lines} == {1}
    assert capsys.readouterr().out.count(": The number of steps is up 100%") == len(lines)


def test_a_card_cuts_nothing_off_at_any_width(context, stored):
    cells = [metric("ttft", weights="a-long-name-without-a-space-" * 4, last=letter) for letter in "ab"]
    stored.history({cell: [1.0, "the same long beginning, " * 8 + cell.params["last"]] for cell in cells})
    is_cut = (
        "all => all.filter(one => one.clientWidth && one.scrollWidth > one.clientWidth + 1).map(one => one.outerHTML)"
    )
    with serving(stored.path) as site, visiting(context, site) as (page, _):
        expect(page.locator(".shift")).to_contain_text(["last=a", "last=b"])
        assert page.locator("article").inner_text().count("weights=") == 1
        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.locator("article, article *").evaluate_all(is_cut) == []
