"""The Scaling page: what it claims, and what it says it leaves out."""

from collections import defaultdict

import pytest
from stored_results import LATENCY, Results, sha
from sweep_pages import LEVEL_AT, Shown, inference, readings

from longwatch.benchmarks.profile import BUILT_IN, load_profile
from longwatch.benchmarks.suites import NEEDLE_JOB
from longwatch.results.records import Machine, Measurement, Metric, Status

SHORT, LONG = [1024, 2048, 8192], [32768, 131072]
TIME = "inference.time_to_first_token (seconds)"


def crossovers(shown):
    return [shape.x0 for shape in shown.figure().layout.shapes if shape.label.text == "crossover "]


def crosses(shown):
    return [x for trace in shown.figure().data if trace.marker.symbol == "x" for x in trace.x if x]


def shared_lengths(cells, *switched):
    """For each cell whose `switched` settings are unusual, the lengths that it shares with plain cells."""
    plain, lengths = {"attn_type": "dense", "kv_cache_dtype": "auto"}, defaultdict(set)
    for cell in cells:
        twin = cell | {name: plain[name] for name in switched}
        if all(cell[name] != plain[name] for name in switched) and twin in cells:
            lengths[str(cell | {"context_length": 0})].add(cell["context_length"])
    return [sorted(one) for one in lengths.values()]


@pytest.mark.parametrize("name", sorted(path.stem for path in BUILT_IN.glob("*.toml")))
def test_a_shipped_profile_shows_all_that_its_cells_allow(stored, name):
    profile = load_profile(name)
    every = [cell.params for cell in profile.cells if cell.suite.name == "inference"]
    cells = [params for params in every if params["model"] == every[0]["model"]]
    pairs = shared_lengths(cells, "attn_type") + shared_lengths(cells, "attn_type", "kv_cache_dtype")
    longest = max(pairs, key=len, default=[])
    level_at = (longest[-2] * longest[-1]) ** 0.5 if len(longest) > 1 else None
    found = [readings(cell.suite, cell.params, level_at=level_at or LEVEL_AT, accuracy=0) for cell in profile.cells]
    stored.run(0, {metric: value for some in found for metric, value in some.items()})

    shown = Shown(stored, "scaling")

    assert shown.legend() and (not cells or shown.select("Benchmark").value == "inference")
    assert crossovers(shown) == ([pytest.approx(level_at)] if level_at else [])
    assert ("Crossover: faster from about" in shown.text) is bool(level_at)
    assert level_at or name not in ("smoke", "default", "nightly", "nightly-gpu")
    if shared_lengths(cells, "kv_cache_dtype"):
        assert "KV bytes −50%" in shown.text.partition("fp8 against unquantised")[2]
    assert len({(row["context_length"], row.get("batch_size"), row["settings"]) for row in shown.rows}) == len(
        shown.rows
    )
    for cell in (one.params for one in profile.cells if one.suite is NEEDLE_JOB):
        needles = Shown(stored, f"scaling?suite=needle_job&model={cell['model']}&metric=needle_job.accuracy")
        figure, (low, _) = needles.figure(), needles.figure().layout.yaxis.range
        assert (cell["context_length"], 0) in [point for one in figure.data for point in zip(one.x, one.y, strict=True)]
        assert figure.layout.yaxis.type == "linear" and low < 0 and "vertical axis is linear" in needles.text


def test_an_accuracy_that_falls_to_0_is_in_its_card(stored):
    dense, sparse = ({"model": "m", "context_length": 4096, "attn_type": one} for one in ("dense", "sparse"))
    stored.run(0, readings(NEEDLE_JOB, dense) | readings(NEEDLE_JOB, sparse, accuracy=0))

    assert "Accuracy −100 pts" in Shown(stored, "scaling").text


def test_lengths_at_which_sparse_failed_are_drawn_and_end_the_claim(stored):
    sparse = inference(SHORT, attn_type="sparse") | inference(LONG, failure="out of memory", attn_type="sparse")
    stored.run(0, inference(SHORT + LONG) | sparse)

    shown = Shown(stored, "scaling")

    assert crosses(shown) == LONG and crossovers(shown) == [pytest.approx(LEVEL_AT)]
    assert "Failed: 32K tokens · sparse; 128K tokens · sparse (out of memory)." in shown.text
    assert (
        "from about 3,000 up to 8K tokens, by time to first token. With sparse, it failed at 32K and 128K" in shown.text
    )
    assert [row["failure"] for row in shown.rows if row["settings"] == "sparse"] == [""] * 3 + ["out of memory"] * 2


def test_a_crossover_at_a_measured_length_is_not_rounded_below_it(stored):
    stored.run(0, inference([512, 8192]) | inference([512, 8192], factor=0.17, attn_type="sparse"))

    assert "faster from about 512 up to 8K tokens" in Shown(stored, "scaling").text


def test_no_crossover_spans_a_failure_or_hides_an_unmeasured_length(stored):
    sparse = inference([1024, 2048, 32768], attn_type="sparse") | inference([8192], failure="hung", attn_type="sparse")
    stored.run(0, inference(SHORT + LONG) | sparse)

    shown = Shown(stored, "scaling")

    assert crossovers(shown) == [] and "faster from" not in shown.text
    assert "clearly faster at 32K tokens" in shown.text and "With sparse, it was not measured at 128K" in shown.text
    assert shown.legend()["sparse"].y[2] is None


def test_a_commit_at_which_everything_failed_shows_only_crosses(stored):
    stored.run(0, inference(SHORT, failure="no weights"))

    shown = Shown(stored, "scaling")

    assert crosses(shown) == SHORT and shown.figure().layout.yaxis.ticktext == ()


@pytest.mark.parametrize("cells", [inference, lambda sizes: {Metric("parse", {"n": n}): n / 1000 for n in sizes}])
def test_a_commit_with_one_size_shows_it_and_links_to_the_others(stored, cells):
    stored.run(0, cells(SHORT))
    stored.run(1, cells(SHORT[:1]))
    stored.run(2, {LATENCY: 1})

    newest = Shown(stored, "scaling")
    older = newest.follow("Change 0")

    assert [one.x for one in newest.legend().values()] == [(1024,)]
    assert f"{sha(1)[:8]} did not measure 2 of the 3 cells" in newest.text and "A newer commit" not in newest.text
    assert [one.x for one in older.legend().values()] == [tuple(SHORT)]
    assert f"A newer commit has results for this benchmark: {sha(1)[:8]}" in older.text
    assert list(newest.options("Commit").values()) == [sha(1)[:8], sha(0)[:8]]
    assert Shown(stored, f"scaling?commit={sha(2)}").follow("Show the results").text == newest.text


def test_curves_cards_and_skipped_cells_that_are_left_out_are_said(stored):
    found = {one: value for size in range(1, 11) for one, value in inference(SHORT, chunk_size=size).items()}
    skipped = {one: Measurement(one, status=Status.SKIPPED, reason="too long") for one in inference(LONG)}
    stored.run(0, found | skipped)

    shown = Shown(stored, "scaling")

    left_out = {f"dense · chunk {size}" for size in range(2, 11)} - shown.legend().keys()
    assert len(shown.legend()) == 8 and len(left_out) == 2
    assert f"Only the table has 6 cells: {'; '.join(sorted(left_out))}." in shown.text
    assert "skipped 2 cells: too long" in shown.text and "These are 4 of 9" in shown.text
    assert shown.follow("Show all 9").text.count("against chunk 1") == 9


def test_optional_settings_and_long_names_are_told_apart(stored):
    long = "a" * 60
    others = [{"quantization": "int4"}, {"pattern_path": f"{long}1"}, {"pattern_path": f"{long}2"}]
    others += [{"pattern_path": f"{long}2", "pattern": "ab"}]
    stored.run(0, {one: value for own in [{}, *others] for one, value in inference(SHORT, **own).items()})

    shown = Shown(stored, "scaling?effects=all")

    assert len(shown.legend()) == len({row["settings"] for row in shown.rows}) == 5
    assert len({(one.marker.color, one.marker.symbol) for one in shown.legend().values()}) == 5
    assert "Int4 weights against the default" in shown.text


def test_an_overlay_has_ratios_only_where_the_same_workload_ran_at_both(stored):
    stored.run(0, inference([1024, 4096]) | inference([2048], version="0") | inference([8192], failure="hung"))
    stored.run(1, inference([*SHORT, 32768], factor=1.5))

    shown = Shown(stored, f"scaling?versus={sha(0)}")

    assert [row[f"ratio {TIME}"] for row in shown.rows] == ["1.5", "", "", "", ""]
    assert float(shown.rows[0][f"base {TIME}"]) == pytest.approx(1.024**2)
    assert {(row["commit"], row["machine"]) for row in shown.rows} == {(sha(1), "box")}
    links = [trace.customdata[0] for trace in shown.figure().data[:2]]
    assert [link.partition("point=")[2] for link in links] == [sha(1)[:8], sha(0)[:8]]
    for words in ("1.05 s · now +50%", "Another workload", "Not measured 16.8 s", "101 s Failed", "s Not measured"):
        assert words in shown.text


def test_two_machines_of_one_name_share_no_chart(stored):
    stored.run(0, inference(SHORT))
    stored.run(0, inference(SHORT, factor=2), machine=Machine.from_hardware("box", {"cpu": "Another"}))

    machines = list(Shown(stored, "scaling").options("Machine").values())

    times = [Shown(stored, f"scaling?machine={one}").legend()["dense"].y[0] for one in machines]
    assert machines[0] == "box" and times == pytest.approx([1.024**2, 2 * 1.024**2])


@pytest.mark.parametrize("asked", ["suite=gone", "model=gone", "machine=gone", "axis=gone", "metric=gone"])
def test_a_choice_that_cannot_be_honoured_is_said(stored, asked):
    stored.run(0, inference(SHORT))

    assert f"This link asks for {asked.partition('=')[0]} “gone”" in Shown(stored, f"scaling?{asked}").text


def test_results_in_another_project_or_of_a_working_tree_are_pointed_to(stored):
    stored.run(0, inference(SHORT), working_tree=True)
    Results(stored.path, "engine").run(0, inference(LONG))

    shown = Shown(stored, "scaling")

    assert "leaves out 1 benchmark that only ran on uncommitted edits" in shown.text
    assert shown.follow("engine").legend()["dense"].x == tuple(LONG)
