import csv
import json
from datetime import UTC, datetime

import pytest
from import_helpers import A, B, longwatch_in_an_empty_folder, pick  # noqa: F401

from longwatch.results.records import Cell, Commit, Kind, Machine, Measurement, Metric, Run, Status
from longwatch.results.store.database import Database
from longwatch.results.store.writer import Writer

PLAIN = "commit,benchmark,value,unit\nv1,café,1.5,s\nv2,café,1234.25,s\n"
EUROPEAN = PLAIN.replace(",", ";").replace(".", ",")
HEADER = "commit,benchmark,value,unit\n"


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", ", "),
        PLAIN.replace("\n", ",,\n"),
        PLAIN.replace(HEADER, " Commit,BENCHMARK,Value ,Unit\n"),
        PLAIN.replace("1234.25", '"1,234.25"'),
        PLAIN.replace("v2", f",,,\n\n# a remark\n{HEADER}v2"),
        '[Nightly results, "final",,\n\n' + PLAIN,
        PLAIN.replace("é", "e\u0301").replace(",s", ",\xa0Sec."),
        EUROPEAN,
        "sep=;\n" + EUROPEAN.replace("1234", "1.234"),
        EUROPEAN.replace("1234", "1\u202f234"),
        'unit,value,benchmark,commit\ns,"1,5",café,v1\ns,"1234,25",café,v2',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(lw, content):
    assert pick(lw.load(lw.write("r.csv", content)), "commit", "benchmark", "value", "unit") == [
        ("v1", "café", 1.5, "seconds"),
        ("v2", "café", 1234.25, "seconds"),
    ]


def test_another_encoding_is_named_with_its_line_and_its_fix(lw):
    assert lw.run("import", lw.write("r.csv", PLAIN.encode("cp1252"))) == 2
    assert lw.err.startswith("r.csv:2: this is not utf-8 text")
    assert lw.load("r.csv", "--encoding", "cp1252")[0]["benchmark"] == "café"


def test_naming_utf_8_does_not_turn_a_byte_order_mark_into_text(lw):
    assert len(lw.load(lw.write("r.csv", PLAIN.encode("utf-8-sig")), "--encoding", "UTF8")) == 2


@pytest.mark.parametrize(("mark", "value"), [(".", 1234), (",", 1.234)])
def test_a_number_with_two_readings_is_not_guessed(lw, mark, value):
    assert lw.run("import", lw.write("r.csv", HEADER + 'v1,x,"1,234",s\n')) == 2
    assert lw.err.startswith("r.csv:2: '1,234' may hold a decimal mark or a thousands mark; pass --decimal")
    assert lw.load("r.csv", "--decimal", mark)[0]["value"] == value


def test_a_later_number_settles_what_an_earlier_one_means(lw):
    rows = lw.load(lw.write("r.csv", "commit;benchmark;value;unit\nv1;x;1.234;s\nv2;x;0,5;s\n"))
    assert [row["value"] for row in rows] == [1234, 0.5]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("v3,x,fast,s", "`value` must be a number"),
        ('v3,x,"2,5",s', "with '.' as its decimal mark"),
        ("v3,x,2,5,s", "5 fields and the header 4"),
        ("v3,x,2", "3 fields and the header 4"),
        ('v3,"x,2,s\nv4,x,2,s', "check the quotes"),
        ("v3,,2,s", "`benchmark` must be text"),
        (",x,2,s", "no commit is named"),
        ("1.23E+45,x,2,s", "a spreadsheet has turned a commit into the number"),
    ],
)
def test_a_broken_row_is_named_and_its_file_stores_nothing(lw, row, cause):
    assert lw.run("import", lw.write("r.csv", PLAIN + row), lw.write("good.csv", HEADER + "v9,y,1,s")) == 2
    assert lw.err.startswith("r.csv:4: ")
    assert cause in lw.err
    assert pick(lw.rows(), "commit") == [("v9",)]


def test_a_missing_column_is_named(lw):
    assert lw.run("import", lw.write("r.csv", "benchmark,value,unit\nx,1,s")) == 2
    assert "no column named commit; add it, or pass --commit" in lw.err
    assert pick(lw.load("r.csv", "--commit", "v1"), "commit", "value") == [("v1", 1)]


def test_units_give_scale_kind_and_direction(lw):
    units = ["ms", "µs", "MiB", "kB", "tokens/s", "GB/s", "ms/token", "accuracy", "widgets"]
    rows = lw.load(lw.write("r.csv", HEADER + "".join(f"v1,{unit},2,{unit}\n" for unit in units)))
    assert pick(rows, "value", "unit", "kind", "higher_is_better") == [
        (0.002, "seconds", "latency", False),
        (2e-6, "seconds", "latency", False),
        (2 * 2**20, "bytes", "memory", False),
        (2000, "bytes", "memory", False),
        (2, "tokens/s", "throughput", True),
        (2, "GB/s", "throughput", True),
        (2, "ms/token", "latency", False),
        (2, "accuracy", "accuracy", True),
        (2, "widgets", "other", False),
    ]


def test_a_missing_or_zero_time_is_a_failure_not_a_gain(lw):
    lw.load(lw.write("r.csv", HEADER + "v1,a,1,s\nv1,b,1,s\nv1,c,1,s\nv2,a,0,s\nv2,b,,s\nv2,c,NaN,s\n"))
    assert lw.verdicts("v1", "v2") == dict.fromkeys("abc", "failed")


def test_optional_columns_are_used_and_unknown_ones_reported(lw):
    header = "commit,benchmark,value,unit,Date,machine,param:Batch Size,Higher is better,status,reason,stddev\n"
    body = "v2,x,7,points,2026/02/01,m1,8,yes,,,1\nv1,x,,points,31.01.2026,m1,8.0,yes,Failed,crashed,1\n"
    assert pick(
        lw.load(lw.write("r.csv", header + body)), "commit", "machine", "params", "higher_is_better", "reason"
    ) == [
        ("v1", "m1", {"batch_size": 8}, True, "crashed"),
        ("v2", "m1", {"batch_size": 8}, True, ""),
    ]
    assert "ignored stddev" in lw.err


def test_a_date_with_two_readings_is_refused(lw):
    assert lw.run("import", lw.write("r.csv", "commit,benchmark,value,unit,date\nv1,x,1,s,01/02/2026")) == 2
    assert lw.err.startswith("r.csv:2: `date` must be a date with the year first")


@pytest.mark.parametrize("form", ["jsonl", "csv"])
def test_an_export_survives_the_round_trip_and_holds_no_formula(lw, form):
    texts = [
        "=cmd|' /C calc'!A0",
        "+1",
        "-x",
        "@a",
        "'quoted",
        " =padded",
        'two\r\nlines, "and" more',
        "#é;\t",
        "plain",
    ]
    metrics = [Metric(text, {text: [text, 1.5]}, text, Kind.OTHER, True, text, text, text) for text in texts]
    measurements = [Measurement(metric, -0.1, (-0.1, 2e-30), details={"note": metric.name}) for metric in metrics]
    measurements += [Measurement(metric, None, (), Status.FAILED, metric.name) for metric in metrics]
    writer, machine = Writer(Database("first.db", create=True)), Machine.from_hardware("=box", {"cpu": "x"})
    for project, commit in [
        ("=one", Commit(A, datetime(2026, 1, 1, tzinfo=UTC), "=subject")),
        ("#two", Commit(B, parents=(A,))),
    ]:
        run = writer.start_run(
            Run(project, commit, machine, "@env", packages={"a": "1"}, planned=(Cell("s", {"n": 1}),))
        )
        writer.add(run, measurements)
        writer.finish_run(run)

    lw.run("export", "--db", "first.db", "--format", form)
    if form == "csv":
        cells = [cell for row in csv.reader(lw.out.splitlines(keepends=True)) for cell in row if cell != "-0.1"]
        assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]
    assert lw.load(lw.write(f"export.{form}", lw.out)) == lw.rows("--db", "first.db")
    assert lw.run("import", f"export.{form}", "--db", "first.db") == 0
    assert lw.out.startswith("Imported 0 new measurements")


def test_an_export_needs_only_its_basic_fields(lw):
    row = {
        "project": "p",
        "commit": A,
        "machine": "m",
        "benchmark": "x",
        "params": {"n": 1},
        "value": 9,
        "unit": "ops/s",
    }
    (stored,) = lw.load(lw.write("e.jsonl", json.dumps(row)))
    assert stored | row == stored
    assert (stored["status"], stored["higher_is_better"]) == ("ok", True)


def test_an_export_cannot_bring_a_script_as_a_link(lw):
    row = {"commit": A, "benchmark": "x", "value": 1, "unit": "s", "run_info": {"url": "javascript:alert(1)"}}
    assert lw.load(lw.write("e.jsonl", json.dumps(row)))[0]["run_info"]["url"] == ""
