"""The dashboard as a reader meets it, in headless Chromium. Any console error or outside request fails a test."""

import re
from datetime import UTC, datetime
from pathlib import Path

import pytest
from browser import choose, menu, query, visiting
from dashboard_history import (
    BROKEN_AT,
    MACHINE,
    MARKUP,
    PROJECT,
    SLOW_AT,
    SUBJECTS,
    cell,
    commit,
    metric,
    series_id,
    serving,
    source,
    write_history,
)
from playwright.sync_api import expect
from stored_results import LATENCY, Results, sha
from tradeoff_history import write_tradeoffs

from longwatch.cli import main
from longwatch.dashboard.access import Access
from longwatch.results.hotspots import FlameNode, Hotspot, Hotspots
from longwatch.results.proof import Proof, ProofVerdict
from longwatch.results.records import Cell, Kind, Measurement, Metric, Run, RunStatus
from longwatch.results.store.database import Database
from longwatch.results.store.writer import Writer


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return write_history(tmp_path_factory.mktemp("browser") / "history.db")


@pytest.fixture(scope="module")
def site(database):
    # Under a prefix, so that any link which ignores it breaks a test.
    with serving(database, prefix="/team/perf/") as address:
        yield address


def test_the_trade_offs_follow_the_readers_choices_and_their_link_restores_them(context, tmp_path):
    with serving(write_tradeoffs(tmp_path / "results.db")) as site, visiting(context, site, "tradeoffs") as (page, _):
        expect(page.locator(".card h3")).to_contain_text("fastest within 1% of dense is number 8, sparse · mass=0.98")
        expect(page.locator(".chart .point")).to_have_count(7)

        choose(page, "Within", "2% of dense")
        expect(page.locator(".card h3")).to_contain_text("sparse: 6 s, against 10 s")
        choose(page, "Overlay", "Change 0")
        expect(page.locator(".chart .point")).to_have_count(14)
        page.reload()
        expect(page.locator(".chart .legend")).to_contain_text(f"Frontier at {sha(0)[:8]}")
        expect(page.locator(".grid")).to_contain_text("7.5 s · now −20%")

        page.locator(".grid").get_by_role("link", name="6 s", exact=True).click()
        expect(page.locator("h1")).to_have_text("Time to first token")


def test_an_alert_leads_to_its_history_and_its_cause_and_stays_accepted(context, site):
    with visiting(context, site) as (page, _):
        alert = page.locator("article", has_text=SUBJECTS[SLOW_AT])
        alert.locator("a.shift").first.click()
        expect(page.locator("h1")).to_have_text("Time to first token")
        expect(page.locator(".chart .annotation")).to_contain_text("worse")
        expect(page.locator(".samples")).to_contain_text("3 samples")

        page.get_by_role("link", name=f"Compare with {commit(SLOW_AT - 1).short}").click()
        expect(page.locator(".verdict h2")).to_contain_text("Time to first token is 7")
        expect(page.locator(".verdict dl")).to_contain_text("9 latency series, 10 counter series")
        expect(page.locator(".section").first).to_contain_text("attention grew by")
        expect(page.locator(".chart .heatmap-label").first).to_contain_text("▲")
        expect(page.locator(".command code")).to_contain_text(f"{commit(SLOW_AT - 1).short} {commit(SLOW_AT).short}")

        page.go_back()
        expect(page.locator("h1")).to_have_text("Time to first token")
        page.go_back()
        alert.get_by_role("button", name="Accept").click()
        page.get_by_label("Note").fill(f"Needed for long prompts {MARKUP}")
        page.get_by_role("button", name="Accept alert").click()
        expect(alert).to_have_count(0)
        page.get_by_text("Accepted 1").click()
        expect(alert).to_be_visible()

        page.reload()
        expect(alert.locator(".tags")).to_contain_text("Accepted")
        expect(alert).to_contain_text(f"Needed for long prompts {MARKUP}")
        alert.get_by_role("button", name="Reopen").focus()
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Reopen alert").click()
        expect(page.get_by_text("Open 3")).to_be_visible()


@pytest.mark.slow
def test_a_deep_link_restores_its_view_and_clicks_on_the_chart_make_new_ones(context, site, database):
    series = series_id(source(database).snapshot(), "time_to_first_token", cell(4096, chunk_size=128))
    link = f"history?series={series}&overlay=chunk_size&point={commit(BROKEN_AT).short}"
    with visiting(context, site, link) as (page, _):
        expect(page.locator("pre")).to_contain_text("killed by SIGSEGV")
        expect(page.locator(".chart .legendtext")).to_contain_text(["chunk 128", "chunk 512", "Failed"])
        expect(page).to_have_title("History · Longwatch")

        choose(page, "Metric", "Peak memory")
        expect(page.locator("h1")).to_have_text("Peak memory")
        page.locator(".mantine-InputClearButton-root").click()
        expect(page.locator(".chart .legendtext").first).to_have_text("Measured")
        page.locator(".chart .scatterlayer .points .point").nth(3).click(force=True)
        expect(page.locator("h2")).to_have_text("Change number 3")

        box = page.locator(".chart .nsewdrag").bounding_box()
        page.mouse.move(box["x"] + box["width"] * 0.3, box["y"] + 100)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] * 0.6, box["y"] + 100, steps=3)
        page.mouse.up()
        expect(page.get_by_role("link", name="Show all commits")).to_be_visible()
        assert {"from", "to"} < query(page).keys()

        page.set_viewport_size({"width": 600, "height": 800})
        expect(page.locator(".chart .main-svg").first).to_have_attribute("width", re.compile(r"^5\d\d$"))


@pytest.mark.slow
def test_search_and_sort_live_in_the_url_and_back_undoes_them(context, site):
    with visiting(context, site, "history") as (page, _):
        values = page.locator(".grid [data-column=value]")
        page.get_by_label("Search benchmarks").fill("kv sparse")
        expect(values).to_have_text(["16 MiB", "64 MiB", "256 MiB"])
        header = page.locator("th").get_by_role("link", name="Latest")
        header.click()
        page.wait_for_url("**sort=value")
        header.click()
        page.wait_for_url("**sort=-value")
        expect(values).to_have_text(["256 MiB", "64 MiB", "16 MiB"])
        with page.expect_download() as download:
            page.locator("a.download[href$='sort=-value']").click()
        assert Path(download.value.path()).read_text().splitlines()[1].startswith("inference.kv_bytes,268435456.0,")

        page.go_back()
        expect(values).to_have_text(["16 MiB", "64 MiB", "256 MiB"])
        assert query(page) == {"q": "kv sparse", "sort": "value"}

        page.locator(".grid td a").first.focus()
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_have_text("KV bytes")


def test_markup_in_names_stays_text_and_every_page_fits_a_phone_in_the_dark(context, site):
    with visiting(context, site) as (page, _):
        page.set_viewport_size({"width": 390, "height": 800})
        page.get_by_label("Switch between light and dark").click()
        expect(page.locator("body")).to_have_css("background-color", "rgb(14, 17, 23)")
        page.locator("a.shift", has_text=MARKUP).click()
        expect(page.locator("h1")).to_have_text(MARKUP)
        page.locator(".chart .scatterlayer .points .point").nth(BROKEN_AT).hover(force=True)
        expect(page.locator(".hovertext")).to_contain_text(MARKUP)
        assert page.locator(".chart a").count() == 0
        for name in ("Regressions", "History", "Scaling", "Compare", "Runs"):
            menu(page, name)
            expect(page.locator(".shift, .grid td").first).to_be_attached()
            assert page.evaluate("document.documentElement.scrollWidth") <= 390, name
        expect(page.locator("pre")).to_contain_text(MARKUP)
        page.locator(".pages").get_by_text("3", exact=True).click()
        expect(page.locator(".run-list a").last).to_contain_text("Change number 0")
        page.evaluate("localStorage.clear()")


def test_a_proven_alert_is_found_by_its_function_and_is_legible_on_a_phone(context, tmp_path):
    stored, guilty = Results(tmp_path / "proven.db"), Hotspot("count_all_the_blocks", "a.py", 8, 0, 0.2, "seconds")
    stored.history({LATENCY: [1.0, 1.2]})
    flame = (FlameNode(-1, "step", "a.py:1", 1, 1.2), FlameNode(0, guilty.name, guilty.place, 0, 0.2))
    hotspots = Hotspots("suite.ttft", {"n": 7}, sha(0), sha(1), "seconds", 1, 1.2, (guilty,), (), flame, True)
    pair = {"series_id": 1, "base": sha(0), "head": sha(1), "verdict": ProofVerdict.CONFIRMED, "threshold": 0.05}
    proof = Proof(**pair, base_value=1, head_value=1.2, ratio=1.2, created_at=datetime.now(UTC), hotspots=hotspots)
    stored.writer.add_proofs(stored.project, [proof])

    with serving(stored.path) as site, visiting(context, site) as (page, _):
        page.set_viewport_size({"width": 390, "height": 800})
        page.goto(f"{site}?q={guilty.name}")
        expect(page.locator(".alert .card")).to_contain_text("suite.ttft(n=7)")
        expect(page.locator(".bartext").first).to_be_visible()
        heights = page.locator(".bartext").evaluate_all("all => all.map(one => one.getBoundingClientRect().height)")
        assert min(filter(None, heights)) >= 10
        assert page.get_by_text("Fixed 0").evaluate("tab => tab.getBoundingClientRect().right") <= 390


@pytest.mark.slow
def test_a_first_run_fills_in_while_it_goes_on_and_triage_asks_for_the_token(context, tmp_path):
    path, cells = tmp_path / "new.db", [cell(1024), cell(2048)]
    with serving(path, Access(token="secret")) as site, visiting(context, site, "runs") as (page, problems):
        expect(page.locator("h2")).to_have_text("No results yet")
        writer = Writer(Database(path, create=True))
        planned = tuple(Cell("inference", params) for params in cells)
        run = writer.start_run(Run(PROJECT, commit(0), MACHINE, planned=planned))
        writer.add(run, [Measurement(metric("time_to_first_token", cells[0]), 1.0)])
        expect(page.locator(".grid [data-column=status]")).to_have_text(["Pending", "Done"])
        writer.finish_run(run, RunStatus.INCOMPLETE)
        expect(page.locator(".grid [data-column=status]")).to_have_text(["Missing", "Done"])

        slower = Measurement(metric("time_to_first_token", cells[0]), 2.0)
        writer.import_runs([(Run(PROJECT, commit(1), MACHINE), [slower])])
        menu(page, "Regressions")
        page.get_by_role("button", name="Accept").click()
        page.get_by_role("button", name="Accept alert").click()
        expect(page.locator("#triage-error")).to_contain_text("The token is missing or wrong")
        assert "403" in problems.pop()
        page.get_by_label("Token", exact=True).fill("secret")
        page.get_by_role("button", name="Accept alert").click()
        expect(page.get_by_text("Accepted 1")).to_be_visible()


@pytest.mark.slow
def test_the_dialog_accepts_only_the_kinds_that_it_lists_as_ticked(context, tmp_path):
    stored = Results(tmp_path / "kinds.db", PROJECT)
    memory = Metric("pool", unit="bytes", kind=Kind.COUNTER)
    stored.history({memory: [1.0, 2.0], LATENCY: [1.0, "SIGSEGV"]})
    with serving(stored.path) as address, visiting(context, address, "?kind=memory") as (page, problems):
        page.get_by_role("button", name="Accept").click()
        expect(page.get_by_label("Memory: 1 series, +100%")).to_be_checked()
        expect(page.get_by_label("Failure: 1 series")).not_to_be_checked()

        stored.run(1, {memory: 6.0})
        page.get_by_role("button", name="Accept alert").click()
        expect(page.locator("#triage-error")).to_contain_text("New results have changed this alert")
        assert "409" in problems.pop()
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator("article")).to_contain_text("4.0×")
        page.get_by_role("button", name="Accept", exact=True).click()
        page.get_by_label("Note").fill("Ann agrees")
        page.get_by_role("button", name="Accept alert").click()
        expect(page.locator("article footer")).to_contain_text("for memory (1 series, 4.00×). Note: Ann agrees")

        assert main(["accept", commit(1).hash, "--kind", "memory", "--note", "Bo too", "--db", str(stored.path)]) == 0
        expect(page.locator("article footer")).to_contain_text(re.compile("Ann agrees.*UTC.*Bo too"))
    states = {shift.category: shift.state for shift in stored.regressions().alerts[0].shifts}
    assert states == {"failure": "confirmed", "memory": "accepted"}


def test_the_report_draws_its_charts_from_the_one_file(context, database, tmp_path):
    output = tmp_path / "report.html"
    assert main(["report", "--db", str(database), "--output", str(output)]) == 0
    with visiting(context, output.as_uri()) as (page, _):
        expect(page.locator("article h3")).to_contain_text(
            [SUBJECTS[index] for index in sorted(SUBJECTS, reverse=True)]
        )
        assert page.locator(".chart:has(.point)").count() == page.locator(".chart").count() > 3
        expect(page.locator(".chart .legendtext", has_text="sparse").first).to_be_visible()
