"""Tables, the search field and a server that goes away, in headless Chromium."""

from urllib.parse import urlsplit

import pytest
from browser import choose, menu, query, visiting
from dashboard_history import HEAVY_AT, PROJECT, SLOW_AT, commit, serving, write_history
from playwright.sync_api import expect
from stored_results import Results, metric

from longwatch.cli import main

LONG = {"dataset": "calls_of_one_whole_week_in_the_capital", "analyze": True, "subscribers": 1000}
OVERFLOWS = """() => [document.documentElement, ...document.querySelectorAll('.grid, .grid td')]
    .filter((one) => one.scrollWidth > one.clientWidth + 1).map((one) => one.textContent)"""


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return write_history(tmp_path_factory.mktemp("tables") / "history.db")


@pytest.fixture(scope="module")
def site(database):
    with serving(database) as address:
        yield address


@pytest.fixture(scope="module")
def hundred_rows(tmp_path_factory):
    """Long configurations that differ only at their end, and one long error."""
    stored = Results(tmp_path_factory.mktemp("hundred") / "results.db")
    readings = {metric("query", **LONG, variant=f"number_{index}"): [1.0, 1.0] for index in range(100)}
    readings[next(iter(readings))] = [1.0, "could not open " + "/a/long/path" * 12 + ": no space left"]
    stored.history(readings)
    with serving(stored.path) as address:
        yield address


def test_a_stopped_server_is_said_hides_the_old_verdict_and_is_found_again(context, database):
    pair = f"compare?base={commit(SLOW_AT - 1).short}&head={commit(SLOW_AT).short}"
    page = context.new_page()
    notice, verdict = page.get_by_text("The dashboard does not answer"), page.locator(".verdict")
    with serving(database) as site:
        page.goto(site + pair)
        expect(page.locator(".chart .main-svg").first).to_be_visible()
        expect(notice).to_be_hidden()

    choose(page, "Head", commit(HEAVY_AT).short)
    expect(notice).to_be_visible()
    expect(verdict).to_be_hidden()

    with serving(database, port=urlsplit(site).port):
        expect(verdict).to_contain_text(commit(HEAVY_AT).subject)
        expect(verdict).to_be_visible()
        expect(notice).to_be_hidden()
        menu(page, "Runs")

    expect(notice).to_be_visible()  # A live page notices by itself, and keeps what it had.
    expect(page.locator("h1")).to_be_visible()
    with serving(database, port=urlsplit(site).port):
        expect(notice).to_be_hidden()
        menu(page, "History")
        page.close()


@pytest.mark.parametrize(("path", "words"), [("history", "first token batch 4"), ("", "rewrite xx attention")])
def test_no_character_is_lost_at_three_keys_a_second_on_a_slow_processor(context, site, path, words):
    with visiting(context, site, path) as (page, _):
        field = page.get_by_role("searchbox")
        field.click()
        context.new_cdp_session(page).send("Emulation.setCPUThrottlingRate", {"rate": 4})
        page.keyboard.type(words, delay=333)

        page.wait_for_url(f"**q={words.replace(' ', '+')}")
        expect(page.locator("html")).not_to_have_class("is-outdated")
        expect(field).to_have_value(words)
        expect(field).to_be_focused()
        page.go_back()
        expect(field).to_have_value("")


@pytest.mark.parametrize("width", [390, 1280])
@pytest.mark.parametrize("path", ["history", "compare", "runs"])
def test_nothing_is_cut_and_what_all_rows_share_stands_once(context, hundred_rows, path, width):
    with visiting(context, hundred_rows, path) as (page, _):
        page.set_viewport_size({"width": width, "height": 900})
        rows = page.locator(".grid tbody tr")
        expect(rows).to_have_count(100)

        assert page.evaluate(OVERFLOWS) == []
        assert len(set(rows.all_inner_texts())) == 100
        assert page.locator(".grid").inner_text().count(LONG["dataset"]) == 1
        if path != "history":
            expect(rows.first).to_contain_text("no space left")


def test_one_tab_passes_a_hundred_rows_and_the_arrow_keys_reach_their_links(context, hundred_rows):
    with visiting(context, hundred_rows, "history") as (page, _):
        page.locator("a.download").focus()
        page.evaluate("document.body.append(Object.assign(document.createElement('button'), {id: 'after'}))")
        page.keyboard.press("Tab")
        expect(page.locator(".grid")).to_be_focused()
        page.keyboard.press("Tab")
        expect(page.locator("#after")).to_be_focused()

        for key in ("Shift+Tab", "ArrowDown", "ArrowDown", "Tab"):
            page.keyboard.press(key)
        expect(page.locator("#after")).to_be_focused()

        for key in ("Shift+Tab", "ArrowRight", "Enter"):
            page.keyboard.press(key)
        expect(page.locator("th[aria-sort=ascending] a")).to_be_focused()
        page.keyboard.press("ArrowDown")
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_have_text("Query")


@pytest.mark.parametrize("typed", [commit(SLOW_AT).hash[:6], commit(SLOW_AT).hash])
def test_a_hash_typed_into_head_replaces_the_old_text(context, site, typed):
    with visiting(context, site, "compare") as (page, _):
        head = page.locator('input[id*=\'"label":"Head"\']')
        head.click()
        page.keyboard.type(typed)
        expect(head).to_have_value(typed)
        expect(page.get_by_role("option")).to_have_count(1)
        page.keyboard.press("Enter")

        expect(page.locator(".verdict")).to_contain_text(commit(SLOW_AT).subject)
        assert query(page) == {"project": PROJECT, "base": commit(22).short, "head": commit(SLOW_AT).short}


def test_the_dashboard_runs_on_postgresql(context, database, postgres):
    url = postgres.new_schema()
    assert main(["import", str(database), "--db", url]) == 0
    with serving(url) as site, visiting(context, site) as (page, _):
        for name in ("History", "Scaling", "Load", "Needle", "Trade-offs", "Compare", "Runs", "Regressions"):
            menu(page, name)
        alert = page.locator("article", has_text=commit(HEAVY_AT).subject)
        alert.get_by_role("button", name="Accept").click()
        page.get_by_label("Note").fill("Known")
        page.get_by_role("button", name="Accept alert").click()
        expect(alert).to_have_count(0)

        assert "Known" in page.request.get(f"{site}regressions.csv?project={PROJECT}&state=accepted").text()
