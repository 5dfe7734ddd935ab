"""What a search finds, what a table says once, and what its download holds."""

import csv
import io
from dataclasses import replace

import pytest
from dashboard_history import HEAVY_AT, SLOW_AT, SUBJECTS, cell, commit, source, walk, write_history
from stored_results import LATENCY, MACHINE, Results, metric, sha
from stored_results import commit as toy_commit

from longwatch.dashboard.pages import PAGES
from longwatch.dashboard.search import Search
from longwatch.dashboard.table import Column, Entry, Table
from longwatch.dashboard.view import View
from longwatch.results.errors import ResultsError
from longwatch.results.records import Cell, Kind, Machine, Measurement, Metric, Run, Status
from longwatch.results.units import format_ratio, format_value
from longwatch.results.wording import title

CELLS = {
    "plain": cell(1024),
    "batch 4": cell(1024, batch_size=4),
    "batch 16": cell(2048, batch_size=16),
    "fp8": cell(20480, kv_cache_dtype="fp8"),
    "sparse": cell(8000, attn_type="sparse", chunk_size=2048),
}


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    return source(write_history(tmp_path_factory.mktemp("tables") / "history.db")).snapshot()


def rows(snapshot, path, **query):
    view = View(path, query)
    return list(csv.DictReader(io.StringIO(PAGES[path].table(snapshot, view).filtered(view).to_csv())))


def text(snapshot, path, **query):
    return " ".join(part for part in walk(PAGES[path].draw(snapshot, View(path, query))) if isinstance(part, str))


@pytest.mark.parametrize(
    ("words", "found"),
    [
        ("batch 1", ["plain", "fp8", "sparse"]),
        ("Batch size 4", ["batch 4"]),
        ("batch_size=1", ["plain", "fp8", "sparse"]),
        ("batch_size=4, context_length=1024", ["batch 4"]),
        ("2048", ["batch 16", "sparse"]),
        ("2048 tokens", ["batch 16"]),
        ("2K tokens · batch 16", ["batch 16"]),
        ("1024 batch 4", ["batch 4"]),
        ("chunk 2,048", ["sparse"]),
        ("8000", ["sparse"]),
        ("8k sparse", ["sparse"]),
        ("sparse 8,000", ["sparse"]),
        ("unquantised 1K", ["plain", "batch 4"]),
        ("unquantized 1024", ["plain", "batch 4"]),
        ("kv_cache_dtype=auto 1K", ["plain", "batch 4"]),
        ("attn_type=spa", ["sparse"]),
        ("fp8", ["fp8"]),
        ("attn_type", []),
        ("( [ \\", []),
    ],
)
def test_a_parameter_is_found_in_either_spelling_and_a_number_matches_only_itself(words, found):
    assert [name for name, params in CELLS.items() if Search(words).finds(["Time to first token"], params)] == found


@pytest.mark.parametrize(
    ("words", "shown", "is_found"),
    [
        ("-12%", "−12%", True),
        ("1234", "1234abcd", True),
        ("16", "116 MiB", False),
        ("3", "1.3 s", False),
        ("1.3", "1.31 s", True),
        ("depth 50", "accuracy_at_depth_50", True),
        ("torch=2.13", "torch=2.13.0", True),
    ],
)
def test_what_is_on_screen_is_found(words, shown, is_found):
    assert Search(words).finds([shown]) is is_found


@pytest.mark.parametrize(
    ("words", "subject"),
    [("attention grew", SUBJECTS[SLOW_AT]), (commit(HEAVY_AT - 1).short, SUBJECTS[HEAVY_AT])],
)
def test_an_alert_is_found_by_its_phase_and_by_its_last_good_commit(snapshot, words, subject):
    assert {row["subject"] for row in rows(snapshot, "", q=words)} == {subject}


@pytest.mark.parametrize("path", ["", "history", "compare", "runs"])
def test_every_page_searches_in_the_same_way(snapshot, path):
    found = {row["params"] for row in rows(snapshot, path, q="batch 1 4096 unquantised dense")}
    assert found and all(all(one in params for one in ("=4096", "batch_size=1", "=auto", "=dense")) for params in found)


def test_history_finds_a_phase_though_it_lists_none(snapshot):
    assert not any("attention" in row["benchmark"] for row in rows(snapshot, "history"))
    assert len(rows(snapshot, "history", q="attention")) == 10


def test_shared_words_are_said_once_and_their_link_stays_in_the_row():
    columns = [Column("name", "Name"), Column("cell", "Cell"), Column("value", "Value", numeric=True)]
    made = [{"name": Entry("a", href=one), "cell": Entry(f"big · {one}"), "value": Entry(1)} for one in ("x", "y")]

    table, shared = Table(columns, made).without_shared()

    assert {name: entry.shown for name, entry in shared.items()} == {"Name": "a", "Cell": "big"}
    assert [(row["cell"].shown, row["cell"].href, row["value"].shown) for row in table.rows] == [
        ("x", "x", "1"),
        ("y", "y", "1"),
    ]
    assert Table(columns[:2], made[:1] * 2).without_shared()[0].rows == made[:1] * 2


def test_configurations_and_intervals_sort_as_numbers(tmp_path):
    stored, ratios = Results(tmp_path / "r.db"), {512: 12.0, 2048: 2.0, 16384: 9.0}
    samples = (1.0, 1.01, 0.99, 1.0, 1.02)
    for _ in range(3):
        stored.history(
            {metric("t", n=n): [samples, tuple(one * ratio for one in samples)] for n, ratio in ratios.items()}
        )
    snapshot = source(stored.path).snapshot()

    assert [row["params"] for row in rows(snapshot, "compare", sort="params")] == ["n=512", "n=2048", "n=16384"]
    found = rows(snapshot, "compare", sort="interval")
    assert [row["params"] for row in found] == ["n=2048", "n=16384", "n=512"]
    assert all(float(row["interval_low"]) <= float(row["ratio"]) <= float(row["interval_high"]) for row in found)


@pytest.mark.parametrize("path", ["", "history", "compare"])
def test_series_that_differ_only_in_their_origin_are_told_apart(tmp_path, path):
    stored, twin = Results(tmp_path / "r.db"), Machine.from_hardware(MACHINE.name, {"cpu": "Zen 5"})
    for at, value in enumerate((1.0, 2.0)):
        stored.run(at, {LATENCY: value, metric("alone"): value}, environment="py3.11")
        stored.run(at, {LATENCY: value}, environment="py3.12")
        stored.run(at, {LATENCY: value}, environment="py3.11", machine=twin)
    snapshot = source(stored.path).snapshot()

    found = [row for row in rows(snapshot, path) if row["benchmark"] == LATENCY.benchmark]
    assert sorted((row["machine"], row["environment"]) for row in found) == [
        *[("box", "py3.11")] * 2,
        ("box", "py3.12"),
    ]
    assert len({row["series"] for row in found}) == 3
    captions = {one.id: (one.name, snapshot.captions.of(one)) for one in snapshot.store.series.values()}
    assert len(set(captions.values())) == 4
    assert ("alone", "box") in captions.values()


def test_a_changed_workload_and_a_namesake_model_are_told_apart(tmp_path):
    stored = Results(tmp_path / "r.db")
    stored.run(0, {metric("a", version="old"): 1.0, metric("b", model="x/m"): 1.0, metric("b", model="y/m"): 1.0})
    stored.run(1, {metric("a", version="new"): 1.0})
    snapshot = source(stored.path).snapshot()

    captions = set(map(snapshot.captions.of, snapshot.store.series.values()))
    assert captions == {"workload 1 of 2", "workload 2 of 2", "m · model=x/m", "m · model=y/m"}


def test_units_and_names_read_plainly():
    shown = [format_value(0.8, "fraction"), format_value(1.012, "ratio"), format_value(99, "%"), title("kl_divergence")]
    assert shown == ["80%", "1.012×", "99%", "KL divergence"]
    assert (format_value(113339, "unit"), format_ratio(0.0055)) == ("113,339", "0.0055×")


@pytest.mark.parametrize("path", ["", "history"])
def test_before_the_first_cell_ends_no_filter_is_blamed(tmp_path, path):
    stored = Results(tmp_path / "r.db")
    stored.writer.start_run(Run(stored.project, toy_commit(0), MACHINE, planned=(Cell("suite", {"n": 1}),)))

    said = text(source(stored.path).snapshot(), path)
    assert "No results yet" in said and "filter" not in said


@pytest.mark.parametrize("run", ["9999", "²"])
def test_a_run_that_is_not_there_is_said_beside_the_list(snapshot, run):
    said = text(snapshot, "runs", run=run)
    assert f"There is no run {run}" in said and "Change number 23" in said
    with pytest.raises(ResultsError, match="there is no run"):
        rows(snapshot, "runs", run=run)


@pytest.mark.parametrize(
    ("reading", "planned", "tag"),
    [
        (1.0, (), "Complete"),
        ("out of memory", (), "Failures"),
        (Measurement(LATENCY, status=Status.SKIPPED), (), "Nothing measured"),
        (1.0, (LATENCY.cell, replace(LATENCY, params={"n": 2}).cell), "Cells missing"),
    ],
)
def test_a_run_is_green_only_if_its_cells_are(tmp_path, reading, planned, tag):
    stored = Results(tmp_path / "r.db")
    stored.run(0, {LATENCY: reading, metric("matmul", Kind.PROBE): 1.0}, planned=planned)

    said = text(source(stored.path).snapshot(), "runs", commit=sha(0))
    assert said.count(tag) == 2 and ("Complete" in said) is (tag == "Complete")


def test_jobs_are_numbered_only_where_their_numbers_are_known(tmp_path):
    stored = Results(tmp_path / "r.db")
    stored.run(0, {metric("t", context_length=4096): 1.0}, jobs="2-5")

    said = text(source(stored.path).snapshot(), "runs")
    assert "4K tokens" in said and "Job 2" not in said


def test_runs_opens_at_the_commit_of_a_range_that_failed(tmp_path):
    stored = Results(tmp_path / "r.db")
    for at, reading in ((2, "killed by SIGSEGV"), (1, 1.0), (0, 1.0)):
        stored.run(at, {LATENCY: reading}, batch="one command")
    snapshot = source(stored.path).snapshot()

    assert [(row["commit"], row["status"]) for row in rows(snapshot, "runs")] == [(sha(2), "failed")]
    assert [row["status"] for row in rows(snapshot, "runs", commit=sha(1))] == ["done"]


def test_a_caption_begins_with_what_differs(tmp_path):
    stored = Results(tmp_path / "r.db")
    stored.run(0, {Metric("query", {"days": 7, "users": 1000, "level": level}): 1.0 for level in (1, 3)})
    snapshot = source(stored.path).snapshot()

    captions = [snapshot.captions.of(one) for one in snapshot.store.series.values()]
    assert captions == ["level=1 · days=7 · users=1,000", "level=3 · days=7 · users=1,000"]
