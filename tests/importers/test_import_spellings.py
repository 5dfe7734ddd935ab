"""However a unit or a parameter is spelled, and wherever a date is missing, a row lands in its series and its place."""

import json
import random
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from import_helpers import A, B, longwatch_in_an_empty_folder, pick  # noqa: F401

from longwatch.results.records import Metric
from longwatch.results.store import Store

HEADER = "commit,benchmark,value,unit\n"


def jsonl(commit, value, unit, **fields):
    return json.dumps({"commit": commit, "benchmark": "x", "value": value, "unit": unit, **fields}) + "\n"


@pytest.mark.parametrize(
    ("first", "value", "second", "same"),
    [
        ("ns/iter", 1.602, "us/iter", 1602),
        ("ns/iter", 1.6, "\u00b5s/iter", 1600),
        ("ns/op", 1.6, "\u03bcs / op", 1600),
        ("ms/token", 1.5, "s/tok", 1500),
        ("ms per token", 1500, "ms/ktok", 1.5),
        ("MB/s", 1.2, "GB/s", 1200),
        ("MiB/s", 2, "GiB/sec", 2048),
        ("Mbps", 2, "Gb/s", 2000),
        ("tokens/s", 1.1, "ktok/s", 1100),
        ("t/s", 120, "tokens/min", 2),
        ("ops", 3, "Mops", 3e6),
        ("items/s", 3, "M items/s", 3e6),
        ("GFLOPS", 1.5, "TFLOP/s", 1500),
        ("mJ/token", 2, "J/token", 2000),
        ("B/op", 2, "kB/op", 2000),
        ("MHz", 2, "GHz", 2000),
    ],
)
def test_multiples_of_a_unit_are_one_series_in_the_first_one(lw, first, value, second, same):
    lw.load(lw.write("a.csv", HEADER + f"v1,x,1,{first}\nv2,x,{value},{second}\n"))
    rows = lw.load(lw.write("b.jsonl", jsonl("v3", value, second, samples=[value, value])), "a.csv", "b.jsonl")
    assert pick(rows, "value", "unit", "samples") == [(1, first, []), (same, first, []), (same, first, [same, same])]
    is_rate = first in ("MB/s", "MiB/s", "Mbps", "tokens/s", "t/s", "ops", "items/s", "GFLOPS", "MHz")
    assert lw.verdicts("v1", "v2") == {"x": "improved" if is_rate else "regressed"}


@pytest.mark.parametrize(
    ("first", "second"),
    [("ms/token", "ms/request"), ("ms/token", "tokens/ms"), ("Gb/s", "GB/s"), ("misses", "isses"), ("m/s", "k/s")],
)
def test_other_units_are_not_joined(lw, first, second):
    rows = lw.load(lw.write("a.csv", HEADER + f"v1,x,1,{first}\nv2,x,1,{second}\n"))
    assert pick(rows, "value", "unit") == [(1, first), (1, second)]


def asv_folder(lw, unit, results, params=()):
    lw.write("results/benchmarks.json", {"track_x": {"unit": unit}})
    lw.write("results/box/machine.json", {})
    for commit, values in results.items():
        content = {"result_columns": ["result", "params"], "results": {"track_x": [values, list(params)]}}
        lw.write(f"results/box/{commit}.json", content | {"version": 2, "commit_hash": commit})
    return "results"


def test_an_asv_folder_that_changes_its_unit_keeps_the_first_and_its_older_values(lw):
    lw.load(asv_folder(lw, "ms", {A: [800.0]}))
    assert pick(lw.load(asv_folder(lw, "s", {B: [1.6]})), "value", "unit") == [(800, "ms"), (1600, "ms")]


def test_cells_that_asv_ran_side_by_side_stay_apart(lw):
    rows = lw.load(asv_folder(lw, "ms", {A: [1.0, 2.0, 3.0, 4.0]}, [["1", "'1'", "True", "'true'"]]))
    assert [repr(row["params"]["param1"]) for row in rows] == ["1", "'1'", "True", "'true'"]


def test_databases_with_different_first_units_exchange_results_and_decisions_once(lw):
    values = [random.Random(index).uniform(1, 1.01) * (1 + (index > 7)) for index in range(16)]
    lw.load(lw.write("a.jsonl", "".join(jsonl(f"v{n}", value, "GiB/op") for n, value in enumerate(values))))
    assert lw.run("accept", "v8", "--note", "meant") == 0
    lw.run("import", lw.write("b.jsonl", jsonl("start", 1075, "MB/op")), "--db", "b.db")
    assert lw.run("import", "longwatch.db", "--db", "b.db") == 0
    lw.run("regressions", "--all", "--format", "json", "--db", "b.db")
    assert pick(json.loads(lw.out)["rows"], "commit", "state") == [("v8", "accepted")]
    lw.run("export", "--db", "b.db")
    assert len(lw.load(lw.write("b.jsonl", lw.out))) == 17


def test_series_that_format_0001_split_are_joined_and_their_file_adds_nothing(lw):
    header = HEADER.replace("\n", ",param:n\n")
    lw.load(lw.write("a.csv", header + "".join(f"v{n},x,{800 + 800 * (n > 5)},ns/iter,8000\n" for n in range(12))))
    # What the release made of the same history, where the last six rows are spelled as below.
    later = Metric("x", {"n": "8,000"}, "us/iter")
    with closing(sqlite3.connect("longwatch.db")) as new, closing(sqlite3.connect("old.db")) as old:
        old.executescript((Path(__file__).parents[1] / "results/formats/0001.sql").read_text(encoding="utf-8"))
        for table in ("cache", "triage", "measurements", "series", "runs", "machines", "commits", "projects"):
            columns = [name for _, name, *_ in old.execute(f"PRAGMA table_info({table})")]
            old.execute(f"DELETE FROM {table}")
            rows = new.execute(f"SELECT {', '.join(columns)} FROM {table}")
            old.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(columns))})", rows)
        old.executescript(f"""
            CREATE TEMP TABLE later AS SELECT * FROM series;
            UPDATE later SET id = 2, key = '{later.key}', unit = 'us/iter', params = '{json.dumps(later.params)}';
            INSERT INTO series SELECT * FROM later;
            UPDATE measurements SET series_id = 2, value = 1.6 WHERE value = 1600;
        """)
    rows = [f'v{n},x,1.6,us/iter,"8,000"\n' if n > 5 else f"v{n},x,800,ns/iter,8000\n" for n in range(12)]
    assert lw.run("import", lw.write("b.csv", header + "".join(rows)), "--db", "old.db") == 0
    assert lw.out.startswith("Imported 0 new")
    assert lw.rows("--db", "old.db") == lw.rows()


@pytest.mark.parametrize(
    ("stored", "spellings"),
    [
        (8000, ["8,000", "8000", "8 000", "8\u202f000", "8'000", "8_000", "8000.0", "8000.00", "8e3", "8.00E+03"]),
        (32768, ["32,768", "32768"]),
        (1500, ["1500", "1,500"]),
        (10**6, ["1.000.000", "1,000,000", "1e6"]),
        ("true", ["true", "TRUE", "True"]),
        ("FALSE", ["FALSE", "false"]),
        ("0.001", ["0.001", "0,001", "1e-3", "1.00E-03"]),
    ],
)
def test_spellings_of_a_parameter_are_one_series(lw, stored, spellings):
    rows = "".join(f'v1,x,1,s,"{text}"\n' for text in spellings)
    lw.load(lw.write("a.csv", HEADER.replace("\n", ",param:n\n") + rows))
    rows = lw.load(lw.write("b.jsonl", jsonl("v2", 1, "s")), "--param", f"n={spellings[-1]}")
    assert pick(rows, "params") == [({"n": stored},)] * (len(spellings) + 1)


def test_a_number_in_json_finds_its_series_with_or_without_its_point(lw):
    lw.load(lw.write("a.csv", HEADER.replace("\n", ",param:n,param:rate,param:on\n") + "v1,x,1,s,8000,0.5,TRUE\n"))
    rows = lw.load(lw.write("b.jsonl", jsonl("v2", 1, "s", params={"n": 8000.0, "rate": 0.5, "on": True})))
    assert [repr(row["params"]) for row in rows] == ["{'n': 8000, 'rate': '0.5', 'on': 'TRUE'}"] * 2


def test_lists_versions_and_hashes_stay_text(lw):
    texts = ["8,16", "128,256", "1 128", "1.10", "1.1", "007", "1234e56", "8.000"]
    rows = lw.load(lw.write("a.csv", HEADER.replace("\n", ",param:n\n") + "".join(f'v1,x,1,s,"{t}"\n' for t in texts)))
    assert [row["params"]["n"] for row in rows] == texts
    assert "param:n holds a number such as 8.000, which may mean 8 or 8000" in lw.err


def dated(numbers, blank=(), benchmark="x", day=lambda number: number + 1):
    rows = (f"v{n},{benchmark},1,s,{'' if n in blank else f'2099-01-{day(n):02}'}\n" for n in numbers)
    return HEADER.replace("\n", ",date\n") + "".join(rows)


def order(db="longwatch.db"):
    return [int(commit.hash[1:]) for commit in Store.open(db).commits]


@pytest.mark.parametrize("blank", [{0}, {3}, {7}, {0, 1, 4, 5, 6, 7}, {0, 1, 3, 4, 6, 7}, set(range(8))])
@pytest.mark.parametrize("day", [lambda number: number + 1, lambda number: 1], ids=["daily", "on one day"])
def test_rows_without_dates_keep_their_place_also_through_an_export_and_a_merge(lw, blank, day):
    for _ in range(2):
        lw.load(lw.write("a.csv", dated(range(8), blank, day=day)))
        assert order() == list(range(8))
    lw.run("export")
    for source in (lw.write("e.jsonl", lw.out), "longwatch.db"):
        assert lw.run("import", source, "--db", f"{source}.db") == 0
        assert order(f"{source}.db") == list(range(8))


@pytest.mark.parametrize("blank", [{0}, {3, 4}, {7}])
def test_a_file_may_have_its_newest_row_first(lw, blank):
    lw.load(lw.write("a.csv", dated(range(8)[::-1], blank)))
    assert order() == list(range(8))
    assert "with no date" in lw.err and all(f"v{number}" in lw.err for number in blank)


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize(
    "files",
    [
        [dated([0, 1]), dated([2], {2}), dated([3])],
        [dated([0, 1], {0, 1}), dated([2, 3])],
        [dated([0, 1, 2]), dated([0, 3], {3})],
        [dated([2, 3]), dated([0, 1], {1})],
        [dated([0, 1], {1}), dated([2, 3]), dated([0, 1], {1})],
        [dated([0, 2, 3]), dated([0, 1, 2], {1})],
        [dated([0, 1, 3], {1}), dated([1, 2], {1})],
        [dated([0, 2, 3]), dated([1], {1}), dated([1])],
    ],
)
def test_later_files_find_their_place_with_or_without_dates(lw, files, together):
    names = [lw.write(f"{index}.csv", content) for index, content in enumerate(files)]
    for paths in [names] if together else zip(names):
        lw.load(*paths)
    assert order() == [0, 1, 2, 3]


def test_any_row_of_a_commit_may_bring_its_date(lw):
    lw.load(lw.write("a.csv", dated([0, 3, 1], {1}) + dated([1], benchmark="y")))
    lw.load(lw.write("b.jsonl", jsonl("v2", 1, "s") + jsonl("v2", 1, "s", date="2099-01-03")))
    assert order() == [0, 1, 2, 3] and not lw.err
