"""`make gpu-check`, rehearsed in the interpreter, and what it may import on a GPU host."""

import json
import os
import re
import subprocess
import sys
import time
from functools import partial
from operator import itemgetter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Of what Longwatch installs, these are the packages that the usual image of a GPU host lacks.
ABSENT = ("alembic", "asv", "asv_runner", "dash", "fastapi", "memray", "msgspec", "platformdirs", "sqlalchemy", "uv")
rehearsal = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs Triton's interpreter")


@pytest.fixture
def check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    import gpu_check

    return gpu_check


def make_gpu_check(folder, only):
    (absent := folder / "absent").mkdir()
    for name in ABSENT:
        (absent / f"{name}.py").write_text(f"raise ModuleNotFoundError({name!r}, name={name!r})")
    (python := folder / "python").write_text(f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{absent}" exec {sys.executable} "$@"')
    python.chmod(0o755)
    flags = f"GPU_CHECK_FLAGS=--output {folder}/out.jsonl --commit v1 --only '{only}'"
    return subprocess.run(
        ["make", "-s", "gpu-check", f"PYTHON={python}", flags], cwd=ROOT, capture_output=True, text=True
    )


@rehearsal
@pytest.mark.slow
def test_a_rehearsal_without_our_other_dependencies_writes_a_file_that_import_reads(tmp_path):
    done = make_gpu_check(tmp_path, r"^decode.*False.*none|^transformers_decode|offload=True|decode_tiling.*warps=2")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "6 ok, 0 failed, 0 skipped" in done.stdout
    assert re.search(r"against transformers \| 2.0 \| [\d.]+, missed", done.stdout)

    def longwatch(*arguments):
        command = [sys.executable, "-c", "from longwatch.cli import main; main()", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    def results(text):
        fields = itemgetter("commit", "machine", "benchmark", "params", "value", "unit", "status")
        return {json.dumps(fields(json.loads(line)), sort_keys=True) for line in text.splitlines()}

    longwatch("import", "out.jsonl")
    stored = results(longwatch("export"))
    assert stored == results((tmp_path / "out.jsonl").read_text())
    assert len(stored) == 10 and all("Triton's interpreter" in one for one in stored)


def test_the_engine_and_both_back_ends_import_none_of_our_other_dependencies():
    modules = "longwatch.engine.llm, longwatch.kernels.cpu, longwatch.kernels.triton"
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.modules.update(dict.fromkeys({ABSENT})); import {modules}"], check=True
    )


@pytest.mark.slow
def test_a_row_that_raises_crashes_or_hangs_costs_only_itself(check):
    good = partial(dict, x=[1, 5, 2])
    runs = [(partial(int, "a"), 60), (partial(os._exit, 3), 60), (good, 60), (partial(time.sleep, 99), 0.2), (good, 60)]
    rows = [check.Row("row", {}, {"x": "seconds"}, run, limit_s) for run, limit_s in runs]
    outcomes = list(check.measure_rows(rows, 600))
    assert [one.status for one in outcomes] == ["failed", "failed", "ok", "failed", "ok"]
    assert "ValueError" in outcomes[0].reason and "status 3" in outcomes[1].reason and "0.2 s" in outcomes[3].reason
    assert [next(check.records(rows[0], one))["value"] for one in outcomes] == [None, None, 2, None, 2]


def test_rows_past_the_time_limit_are_skipped_and_not_failed(check):
    rows = [check.Row("row", {}, {"x": "seconds"}, partial(time.sleep, 99))] * 2
    assert [(one.status, one.reason) for one in check.measure_rows(rows, 0.1)] == [("skipped", "out of time")] * 2
