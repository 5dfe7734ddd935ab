"""A link that was copied from the address bar shows the same view after other runs."""

import re

import pytest
from browser import choose, query, visiting
from dashboard_history import serving
from playwright.sync_api import expect
from stored_results import Results, sha
from sweep_pages import inference, readings

from longwatch.benchmarks.suites import NEEDLE_JOB, QUALITY
from longwatch.results.records import Metric


def results(model, lengths, factor=1):
    """Something for each page."""
    found = inference(lengths, factor, model=model)
    for length in lengths:
        cell = {"model": model, "context_length": length, "attn_type": "sparse"}
        found |= readings(NEEDLE_JOB, cell, factor) | readings(QUALITY, cell)
        name, params = "time_to_first_token_p50", {"model": model, "request_rate": length / 1024}
        found[Metric(f"endpoint.{name}", params, suite="endpoint", name=name)] = factor * length / 1e4
    return found


@pytest.mark.parametrize(
    "path", ["scaling", "needle", *(pytest.param(one, marks=pytest.mark.slow) for one in ("load", "tradeoffs"))]
)
def test_a_saved_link_outlives_a_newer_commit_another_suite_and_another_project(context, stored, path):
    stored.run(0, results("first", [1024, 2048]))
    with serving(stored.path) as site, visiting(context, site, path) as (page, _):
        page.wait_for_url(f"**commit={sha(0)[:8]}**")
        saved, table = page.url, page.locator(".grid").last.text_content()

        stored.run(1, results("first", [1024, 2048], factor=2))
        larger = readings(QUALITY, {"model": "second", "context_length": 512, "attn_type": "a_shape"})
        stored.run(2, results("second", [512, 4096, 8192]) | larger)
        page.goto(site + path)
        page.wait_for_url(f"**commit={sha(2)[:8]}**")
        expect(page.locator(".grid").last).not_to_have_text(table)
        Results(stored.path, "another").run(0, results("third", [256, 512]))
        page.goto(saved)

        expect(page.locator("main .notice")).to_contain_text("A newer commit has results")
        expect(page.locator(".grid").last).to_have_text(table)
        assert page.url == saved
        page.locator("main .notice").get_by_role("link", name="Change 1").click()
        expect(page.locator(".grid").last).not_to_have_text(table)


def test_choosing_another_benchmark_resets_what_it_makes_meaningless_and_back_undoes_it(context, stored):
    stored.run(0, {Metric("parse", {"n": n}): n for n in (1, 2)})
    stored.run(1, inference([1024, 2048]))
    stored.run(2, inference([1024, 2048]))
    with serving(stored.path) as site, visiting(context, site, "scaling?versus=HEAD~1") as (page, _):
        page.wait_for_url(f"**versus={sha(1)[:8]}**")
        before = query(page)

        choose(page, "Benchmark", "parse")

        page.wait_for_url(re.compile("axis=n"))
        assert query(page) == {"project": "demo", "suite": "parse", "machine": "box", "commit": sha(0)[:8]} | {
            "axis": "n",
            "metric": "main",
        }
        expect(page.locator("main .notice")).to_have_count(0)
        page.go_back()
        expect(page.locator(".grid")).to_contain_text(f"at {sha(1)[:8]}")
        assert query(page) == before
