import copy
import gzip
import json
import os
import subprocess
import threading
from pathlib import Path

import pytest
from import_helpers import SAMPLES, A, longwatch_in_an_empty_folder, pick, sglang, trtllm  # noqa: F401

from longwatch.results.importers import context, files

HEADER = "commit,benchmark,value,unit\n"
ROW = {"commit": A, "benchmark": "x", "value": 1.0, "unit": "seconds"}


def git(*arguments):
    command = ["git", "-C", "clone", "-c", "user.name=t", "-c", "user.email=t@example.com", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def test_importing_again_adds_only_what_is_new(lw):
    text = HEADER + "v1,x,1,s\nv1,x,1,s\n"
    assert len(lw.load(lw.write("a.csv", text), lw.write("copy.csv", text))) == 2
    assert len(lw.load(lw.write("a.csv", text + "v1,x,1,s\nv2,x,1,s\n"))) == 4
    assert lw.out == "Imported 2 new measurements from 1 file into imported; 2 already stored.\n"


def test_a_file_too_large_to_hold_still_goes_in_whole_or_not_at_all(lw, monkeypatch):
    monkeypatch.setattr(files, "_MAX_HELD", 10)
    monkeypatch.setattr(context, "_ROWS_PER_BATCH", 7)
    text = HEADER + "".join(f"v{commit},b{series},1,s\n" for series in range(10) for commit in range(5))
    assert lw.run("import", lw.write("small.csv", HEADER + "v0,y,1,s"), lw.write("big.csv", text + "v1,x,?,s")) == 2
    assert lw.err.startswith("big.csv:52: ")
    assert len(lw.rows()) == 1
    assert len(lw.load(lw.write("big.csv", text))) == len(lw.load("big.csv")) == 51


def test_a_folder_is_searched_in_natural_order_and_strangers_are_left_out(lw):
    for night in (10, 9):
        lw.write(f"all/.hidden/night-{night}.csv", HEADER + f"n{night},x,1,s")
    lw.write("all/package.json", {"name": "x"})
    lw.write("all/env/pyvenv.cfg", "")
    lw.write("all/env/broken.json", "{")
    assert pick(lw.load("all"), "commit") == [("n9",), ("n10",)]
    assert lw.err == "all/package.json: left out, as it holds no benchmark results in a known format\n"


def test_a_pipe_can_be_imported(lw):
    os.mkfifo("pipe")
    threading.Thread(target=lw.write, args=("pipe", HEADER + "v1,x,1,s"), daemon=True).start()
    assert len(lw.load("pipe")) == 1


def test_a_repository_resolves_and_orders_the_commits(lw):
    os.mkdir("clone")
    git("init")
    for subject in ("first", "second", "third"):
        git("commit", "--allow-empty", "-m", subject)
    git("tag", "v1", "HEAD~2")
    third, second, first = git("rev-list", "HEAD").split()
    lw.write("r.csv", HEADER + f"{third[:8].upper()},x,3,s\nv1,x,1,s\n,x,2,s")
    rows = lw.load("r.csv", "--repo", "clone", "--commit", "HEAD~1")
    assert pick(rows, "project", "commit", "value") == [("clone", first, 1), ("clone", second, 2), ("clone", third, 3)]
    assert rows[0]["run_info"]["subject"] == "first"
    # Without the repository, a short hash is matched to the stored one.
    assert lw.load(lw.write("again.csv", HEADER + f"{third[:7]},x,3,s")) == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\nloading model\n[]", "f.json:2: not valid JSON: it begins with 'loading model"),
        ("", "f.json:1: the file is empty"),
        ('{\n"a": 1,\n"b": [1, 2\n', "f.json:3: not valid JSON: the file is cut short"),
        ('{\n"a": 1\n"b": 2}', "f.json:3: not valid JSON: expecting ',' delimiter"),
        (f"{json.dumps(ROW)}\n\n{json.dumps(ROW)[:20]}", "f.json:3: not valid JSON: the file is cut short"),
        (f"{json.dumps(ROW)}\n[1]", "f.json:2: expected a JSON object"),
        ("[" * 100_000, "f.json:1: values are nested deeper than the limit of 32"),
        (
            json.dumps(ROW)[:-1] + ', "params": {"a": ' + "[" * 40 + "]" * 40 + "}}",
            "f.json:1: `params`: values are nested",
        ),
        ('{"value": ' + "9" * 5000 + "}", "f.json:1: a number has thousands of digits"),
        (b"\x28\xb5\x2f\xfd\xff\xfe", "f.json:1: this is not utf-8 text"),
        ("version https://git-lfs.github.com/spec/v1\n", "f.json:1: this is a Git LFS pointer"),
        ('{"name": "x"}', "f.json:1: not a format that can be imported"),
    ],
    ids=range(12),
)
def test_a_broken_file_gets_one_line_and_makes_no_database(lw, content, message):
    assert lw.run("import", lw.write("f.json", content)) == 2
    assert lw.err.startswith(message)
    assert lw.err.count("\n") == 1
    assert not os.path.exists("longwatch.db")


@pytest.mark.parametrize("line", [" " * 2**20, " " * 2**20 + "\n"], ids=["one line", "many lines"])
def test_a_document_over_the_limit_is_refused(lw, line):
    assert lw.run("import", lw.write("f.json", "{" + line * 65 + "}")) == 2
    assert "over the limit of 64 MiB" in lw.err
    os.remove("f.json")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.csv"], "missing.csv: No such file"),
        (["empty"], "found no measurements in empty"),
        (["r.csv", "--repo", "empty"], "is not a git repository"),
        (["r.csv", "--commit", "HEAD"], "cannot find the commit 'HEAD'"),
        (["r.csv", "--encoding", "hex"], "unknown --encoding"),
        (["r.csv", "--decimal", "comma"], "--decimal must be"),
        (["r.csv", "--param", "size"], "--param needs NAME=VALUE"),
        (["r.csv", "--project", " "], "`--project` must be text"),
    ],
)
def test_a_bad_argument_is_named(lw, arguments, message):
    os.mkdir("empty")
    lw.write("r.csv", HEADER + "v1,x,1,s")
    assert lw.run("import", *arguments) == 2
    assert message in lw.err


def test_a_name_in_a_message_cannot_steer_the_terminal(lw):
    lw.load(lw.write("r.csv", "commit,benchmark,value,unit,\x1b[2J\nv1,x,1,s,1"))
    assert "ignored  [2j" in lw.err


def damaged(value):
    """Copies of a JSON value with one part replaced by something of another type."""
    yield from (None, "\ud800", -(10**400), [[]], {"a": {}})
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 4)):
            for part in damaged(value[key]):
                changed = copy.copy(value)
                changed[key] = part
                yield changed


def test_wrong_types_all_over_a_file_cause_no_traceback(lw):
    paths = sorted(SAMPLES.rglob("*.json"))
    large = [path for path in paths if path.name.startswith(("aiperf", "guidellm", "stage"))]
    documents = [json.loads(path.read_text()) for path in paths if path not in large]
    for document in documents:
        del (document if isinstance(document, list) else document.get("benchmarks", []))[1:]
    documents.append(lw.load(SAMPLES / "pytest-benchmark.json")[0])
    asv = {
        "commit_hash": A,
        "date": 1,
        "params": {"cpu": "x", "machine": "m"},
        "requirements": {"a": "1"},
        "python": "3",
    }
    columns = ["result", "params", "version", "samples"]
    documents += [
        asv | {"version": 2, "result_columns": columns, "results": {"time_a": [[1.0], [["1"]], "v", [[1.0]]]}},
        asv | {"version": 1, "benchmark_version": {"a": "v"}, "results": {"a": {"result": [1], "params": [["1"]]}}},
        {"completed": 1, "failed": 1, "request_throughput": 1, "request_rate": 1, "median_ttft_ms": 1, "errors": ["e"]}
        | {"model_id": "m", "tp": "2"},
        sglang(errors=["e"], server_info={"decode": [{"model_path": "m", "tp_size": 2}]}, goodput_slos_ms={"ttft": 1}),
        trtllm(2),
        {"avg_latency": 1, "latencies": [1], "percentiles": {"50": 1}, "date": "20260101-000000"},
    ]
    texts = [json.dumps(variant) for document in documents for variant in damaged(document)][::7]
    texts += [json.dumps(variant) for path in large for variant in list(damaged(json.loads(path.read_text())))[::61]]
    for number, text in enumerate(texts):
        lw.write(f"all/{number}.json", text)
    assert lw.run("import", "all", "--commit", A) == 2
    assert len(texts) > 150
    assert lw.run("export") == 0


def test_a_gzipped_folder_gives_what_the_plain_one_does(lw):
    for path in filter(Path.is_file, SAMPLES.rglob("*")):
        lw.write(f"zipped/{path.relative_to(SAMPLES)}.gz", gzip.compress(path.read_bytes()))
    rows = lw.load("zipped", "--commit", A)
    assert len(rows) > 100 and lw.load(SAMPLES, "--commit", A) == rows


@pytest.mark.parametrize("damage", [lambda data: data[:-30], lambda data: data[:-8] + bytes(8), lambda data: data[:12]])
def test_a_damaged_gzip_stores_nothing(lw, damage):
    data = gzip.compress((SAMPLES / "llama-bench.jsonl").read_bytes())
    assert lw.run("import", lw.write("l.jsonl.gz", damage(data))) == 2
    assert lw.err.startswith("l.jsonl.gz: the gzipped data is damaged or cut short") and lw.rows() == []
