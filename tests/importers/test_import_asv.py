import itertools
import json
import math
import shutil
from collections import Counter
from pathlib import Path

import pytest
from import_helpers import A, B, longwatch_in_an_empty_folder, pick  # noqa: F401

DATA = Path(__file__).parents[3] / "shared" / "data" / "asv-real"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="real asv results are not at ../shared/data/asv-real")
FOLDERS = ["aicsimageio-mixed", "conda-v1", "conda-v2", "sunpy-v2"]


def result_file(results, commit=A, version=2, **rest):
    described = {"machine": "box", "cpu": "Some CPU", "arch": "x86_64"}
    columns = {"result_columns": ["result", "params", "version", "samples"]} if version == 2 else {}
    head = {"commit_hash": commit, "date": 1700000000000, "env_name": "py3", "python": "3.11", "params": described}
    return head | columns | {"requirements": {}, "results": results, "version": version} | rest


def write_folder(lw, files, benchmarks=None):
    lw.write("results/benchmarks.json", (benchmarks or {}) | {"version": 2})
    lw.write("results/box/machine.json", {"machine": "box", "version": 1})
    for number, content in enumerate(files):
        lw.write(f"results/box/{number}.json", content)
    return "results"


def test_cells_follow_the_product_of_the_parameters(lw):
    row = [
        [1.0, None, math.nan, math.inf],
        [["1", "(2, 3)"], ["'a'", "<class 'int'>"]],
        "v1",
        [[0.9, 1.1], None, None, None],
    ]
    described = {"s.time_it": {"unit": "seconds", "param_names": ["size", "kind"]}}
    rows = lw.load(write_folder(lw, [result_file({"s.time_it": row})], described))
    assert pick(rows, "params", "value", "status", "samples") == [
        ({"size": 1, "kind": "a"}, 1.0, "ok", [0.9, 1.1]),
        ({"size": 1, "kind": "<class 'int'>"}, None, "failed", []),
        ({"size": [2, 3], "kind": "a"}, None, "skipped", []),
        ({"size": [2, 3], "kind": "<class 'int'>"}, None, "failed", []),
    ]
    assert pick(rows[:1], "machine", "environment", "version", "date") == [
        ("box", "py3", "v1", "2023-11-14T22:13:20+00:00")
    ]


def test_an_undescribed_benchmark_gets_its_unit_from_its_name(lw):
    rows = lw.load(write_folder(lw, [result_file({"s.peakmem_x": [None, [["1", "2"]]], "track_y": [[0]]})]))
    assert pick(rows, "benchmark", "params", "unit", "status") == [
        ("s.peakmem_x", {"param1": 1}, "bytes", "failed"),
        ("s.peakmem_x", {"param1": 2}, "bytes", "failed"),
        ("track_y", {}, "unit", "ok"),
    ]


def test_version_1_has_bare_numbers_nulls_and_objects(lw):
    results = {
        "time_a": 2,
        "time_b": None,
        "time_c": {"result": [3, 4], "params": [["1", "2"]]},
        "time_d": {"result": 5},
    }
    rows = lw.load(write_folder(lw, [result_file(results, version=1)]))
    assert [row["value"] for row in rows] == [2, None, 3, 4, 5]


def test_the_same_hardware_under_a_new_name_is_one_series(lw):
    renamed = {"machine": "other", "cpu": "Some CPU", "arch": "x86_64"}
    files = [result_file({"time_a": [[10]]}), result_file({"time_a": [[20]]}, B, params=renamed)]
    lw.load(write_folder(lw, files))
    assert lw.verdicts(A, B) == {"time_a": "regressed"}


def test_a_tracked_rate_that_falls_has_regressed(lw):
    files = [result_file({"track_a": [[100]]}), result_file({"track_a": [[50]]}, B)]
    lw.load(write_folder(lw, files, {"track_a": {"unit": "tokens/s"}}))
    assert lw.verdicts(A, B) == {"track_a": "regressed"}


def test_the_configuration_beside_the_results_names_the_project(lw):
    write_folder(lw, [result_file({"time_a": [[1]]})])
    lw.write("theirs/asv.conf.json", '{\n// a comment\n"project": "theirs"}')
    shutil.move("results", "theirs/results")
    lw.write("pyproject.toml", '[project]\nname = "ours"')
    assert pick(lw.load("theirs/results"), "project") == [("theirs",)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ([[1, 2], [["1", "2", "3"]]], "`result` must be a list of 3"),
        ([["fast"]], "`result` must be a number"),
        ([None, [["1"] * 1000] * 3], "over the limit of 200,000"),
    ],
)
def test_a_wrong_entry_is_named_with_its_line(lw, row, cause):
    content = result_file({"time_good": [[1]], "time_bad": row})
    line = json.dumps(content, indent=1).splitlines().index('  "time_bad": [') + 1
    assert lw.run("import", write_folder(lw, [content, result_file({"time_good": [[2]]}, B)])) == 2
    assert lw.err.startswith(f"results/box/0.json:{line}: time_bad: ")
    assert cause in lw.err
    assert pick(lw.rows(), "commit", "value") == [(B, 2)]


def test_a_format_from_the_future_is_refused(lw):
    assert lw.run("import", lw.write("new.json", result_file({}, version=3))) == 2
    assert "`version` must be 1 or 2" in lw.err


@needs_data
@pytest.mark.parametrize("folder", FOLDERS)
def test_real_folders_hold_what_is_expected_and_what_asv_reads(lw, folder):
    expected = json.loads((DATA / folder / "expected.json").read_text())
    rows = lw.load(DATA / folder / "results")
    assert f"from {expected['result_files']} files" in lw.out
    assert Counter(row["status"] for row in rows) == Counter(
        ok=expected["numeric_values"], failed=expected["failed_values"], skipped=expected["skipped_values"]
    )
    assert sum(bool(row["samples"]) for row in rows) == expected["values_with_samples"]
    for column, count in [
        ("commit", "commits"),
        ("machine", "machines_with_results"),
        ("environment", "environments"),
        ("benchmark", "benchmark_names_in_results"),
    ]:
        assert len({row[column] for row in rows}) == expected[count]

    ours = Counter(
        (
            row["commit"],
            row["environment"],
            row["benchmark"],
            str(list(row["params"].values())),
            row["status"],
            row["value"],
            tuple(row["samples"]),
        )
        for row in rows
    )
    assert ours == Counter(read_with_asv(DATA / folder / "results", lw.folder / "copy"))
    stored = {(commit, name, params, status, value) for commit, _, name, params, status, value, _ in ours}
    for spot in expected["spot_values"]:
        assert (spot["commit"], spot["benchmark"], decoded(spot["params"]), spot["status"], spot["value"]) in stored

    assert lw.load(DATA / folder / "results") == rows
    assert lw.out.startswith("Imported 0 new measurements")


def decoded(params):
    return str([eval(text) for text in params])


def read_with_asv(folder, copy):
    from asv.results import Results

    shutil.copytree(folder, copy, copy_function=shutil.copyfile)
    for path in copy.glob("*/*-*.json"):
        Results.update(str(path))
        results = Results.load(str(path))
        for name in results.get_all_result_keys():
            params = results.get_result_params(name)
            values = results.get_result_value(name, params)
            samples = results.get_result_samples(name, params)
            for cell, value, own in zip(itertools.product(*params), values, samples, strict=True):
                status = "failed" if value is None else "skipped" if math.isnan(value) else "ok"
                value = value if status == "ok" else None
                yield results.commit_hash, results.env_name, name, decoded(cell), status, value, tuple(own or ())


@needs_data
def test_the_real_memory_step_is_found_at_its_commit(lw):
    lw.load(DATA / "sunpy-v2" / "results")
    assert lw.run("regressions", "--format", "json") == 1
    name = "benchmarks_for_resample.PeakMemorySuite.peakmem_resample"
    (row,) = [one for one in json.loads(lw.out)["rows"] if one["benchmark"] == name and one["commit"][:8] == "4d39c035"]
    assert row["ratio"] == pytest.approx(1.24, abs=0.02)
