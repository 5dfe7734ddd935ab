"""`longwatch load` as a user runs it. On the real clock only lower bounds are asserted."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
from aiohttp import web
from load_commands import SMALL, compared, load
from mock_endpoint import Mock

from longwatch.cli import main
from longwatch.measure.load.address import Endpoint
from longwatch.measure.load.errors import EndpointError
from longwatch.measure.load.flags import check_combinations
from longwatch.measure.load.memory import ServerMemory
from longwatch.measure.machine import server_machine
from longwatch.results.records import RunStatus, Status
from longwatch.results.store import Store


def test_a_bare_url_prints_a_short_sweep_and_stores_nothing(capsys, tmp_path):
    mock = Mock(token_gap_s=0)
    assert load(mock, "") == 0
    printed = capsys.readouterr()
    assert [line.split()[0] for line in printed.out.splitlines()[2:]] == ["128", "512"]
    assert len(mock.measured) == 20 and "Nothing was stored" in printed.err
    assert not list(tmp_path.iterdir())


def test_jobs_slice_the_lengths_and_each_is_swept_over_concurrency_and_rate(capsys):
    flags = "--context-length 1K,40 --context-length 60 --jobs 1-3 --concurrency 2 --request-rate 200 --repeats 1"
    assert load(Mock(first_token_s=0.02), f"{flags} --requests 2 --output-tokens 3 --format json") == 0
    cells = json.loads(capsys.readouterr().out)["cells"]
    names = ("context_length", "concurrency", "request_rate")
    expected = [(60, 2, None), (60, None, 200), (1024, 2, None), (1024, None, 200)]
    assert [tuple(map(cell["params"].get, names)) for cell in cells] == expected
    for cell in cells:
        assert cell["metrics"]["time_to_first_token_p50"]["value"] >= 0.019
        assert [one["prompt_tokens"] for one in cell["repeats"][0]["requests"]] == [
            cell["params"]["context_length"]
        ] * 2


def test_versions_on_different_ports_are_one_series_with_a_sample_for_each_repeat(capsys):
    assert load(Mock(), SMALL, "--project", "mine", "--commit", "0.10.0") == 0
    assert load(Mock(), SMALL, "--commit", "0.9.1") == 0
    row = compared(capsys, "HEAD~1")[1]["time_to_first_token_p50"]
    assert row["basis"] == "samples" and row["ratio"] > 0
    store = Store.open()
    assert [commit.hash for commit in store.commits] == ["0.10.0", "0.9.1"]
    assert len(store.series) == 14 and len(store.observations()[0].samples) == 5


@pytest.mark.parametrize("fault", ["short", "429"])
def test_a_server_that_truncates_or_sheds_load_is_a_failure_and_never_a_gain(capsys, fault):
    flags = f"{SMALL} --concurrency 2 --repeats 2 --project mine --commit"
    assert load(Mock(first_token_s=0.1), flags, "v1") == 0
    assert load(Mock(fault=fault, fault_every=2), flags, "v2") == 1
    assert "FAILED" in capsys.readouterr().out
    code, rows = compared(capsys, "v1", "v2")
    assert code == 1 and "improved" not in {row["verdict"] for row in rows.values()}
    assert rows["end_to_end_time_p50"]["verdict"] == rows["output_throughput"]["verdict"] == "failed"
    assert main(["regressions"]) == 1


def test_a_length_that_the_server_refuses_costs_only_its_own_cell(capsys):
    assert load(Mock(max_length=100, has_tokenize=False), f"{SMALL} --context-length 500 --project p --commit 1") == 1
    assert "the limit is 100 tokens" in capsys.readouterr().out
    store = Store.open()
    assert [one.status for one in store.cell_outcomes(store.runs()[0])] == [Status.OK, Status.FAILED]


def test_in_the_servers_repository_a_project_alone_files_under_head(tmp_path):
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-qm", "Serve faster", "--allow-empty"], check=True)
    assert load(Mock(), SMALL, "--project", "another") == 2
    assert load(Mock(), SMALL, "--project", tmp_path.name) == 0
    (commit,) = Store.open().commits
    assert (len(commit.hash), commit.subject) == (40, "Serve faster")


def test_a_remote_server_is_never_given_the_clients_hardware():
    def machine(url, name=None):
        return server_machine(name, is_local=Endpoint.parse(url, {}).is_local)

    assert machine("localhost:1") == machine("http://127.0.0.1:2") and machine("[::1]:3").hardware["cores"]
    assert machine("https://a.example") == machine("http://b.example:9")
    assert load(Mock(), f"{SMALL} --project p --commit 1 --remote") == 0
    assert Store.open().runs()[0].machine == machine("https://a.example")
    assert machine("https://a.example", "h100").hardware == {}
    assert machine("https://a.example", "h100").fingerprint != machine("https://a.example", "a100").fingerprint


def test_an_echoed_key_and_a_servers_markup_reach_neither_the_terminal_nor_the_database(capsys, monkeypatch, tmp_path):
    async def echo(request):
        if request.path == "/v1/completions" and (await request.json())["max_tokens"] > 2:
            return web.json_response({"error": f"{request.headers['Authorization']} \x1b[2J <b>|"}, status=500)
        return None

    monkeypatch.setenv("OPENAI_API_KEY", "sk-top-secret")
    assert load(Mock(override=echo, models=("\x1b[31m<i>",)), f"{SMALL} --project p --commit 1 --format markdown") == 1
    printed = "".join(capsys.readouterr())
    assert "Bearer" in printed and not any(part in printed for part in ("top-secret", "\x1b", "<b>"))
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert b"Bearer ***" in stored and b"top-secret" not in stored and b"127.0.0.1" not in stored


async def web_page(request):
    return web.Response(text="<html>Welcome</html>", content_type="text/html")


async def short_context(request):
    listing = {"data": [{"id": "mock", "max_model_len": 256}]}
    return web.json_response(listing) if request.path == "/v1/models" else None


async def strict(request):
    refusal = {"error": {"message": "Unrecognized request argument supplied: ignore_eos"}}
    return web.json_response(refusal, status=400) if request.method == "POST" else None


@pytest.mark.parametrize(
    ("flags", "override", "message"),
    [
        ("", web_page, "OpenAI-compatible"),
        ("", short_context, "needs 544 tokens with its answer, and the server takes 256"),
        ("", strict, "pass --no-ignore-eos"),
        ("--context-length 3", None, "the shortest prompt has 5 tokens"),
        ("--context-length 1,000", None, "and not '000'"),
        ("--request-rate inf", None, "use --concurrency"),
        ("--concurrency 0", None, "--concurrency takes whole numbers"),
        ("--concurrency 8 --requests 2", None, "cannot keep 8 clients busy"),
        ("--max-concurrency 2", None, "limits a --request-rate"),
        ("--jobs 2-3", None, "0-2 is all of them"),
        ("--shared-prefix 128", None, "must be less than"),
        ("--timeout nan", None, "--timeout needs"),
        ("--extra-body [1]", None, "takes a JSON object"),
        ('--extra-body {"stream":false}', None, "cannot set stream"),
        ("--pid 99999999", None, "no process"),
        ("--commit=", None, "is a variable empty"),
        ("--commit HEAD", None, "cannot find the commit"),
        ("--commit 1..2", None, "a range"),
        ("--goodput ttfb:200", None, "and not 'ttfb:200'"),
        ("--goodput ttft:0", None, "limits in milliseconds"),
        ("--goodput ttft:1,ttft:2", None, "two limits for ttft"),
        ("--goodput ttft:200 tpot:50", None, "between commas"),
        ("--param fp8", None, "needs NAME=VALUE"),
        ("--param concurrency=2", None, "cannot set concurrency"),
        ("--param a=1 --param a=2", None, "more values than there are servers"),
        ("--time-scale 2", None, "applies only with --trace"),
        ("--trace t --time-scale 0", None, "factors above 0"),
        ("--trace t --length-scale nan", None, "needs a factor"),
        ("--trace t --context-length 64", None, "cannot be combined with --context-length"),
        ("--dataset absent.jsonl", None, "cannot read absent.jsonl (No such file"),
        ("--dataset .", None, "cannot read . (Is a directory"),
    ],
)
def test_bad_input_or_an_unusable_server_is_one_line_and_stores_nothing(capsys, tmp_path, flags, override, message):
    assert load(Mock(override=override), f"--project p --commit 1 {flags}") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())


@pytest.mark.parametrize("stray", ["4", "0.5", "8K", "2,4", ",4", "auto", "ranks=2"])
def test_a_value_after_a_space_is_not_taken_for_a_second_server(stray):
    with pytest.raises(EndpointError, match="commas and no spaces"):
        check_combinations(lambda _: False, stray)
    for url in ("127.0.0.1", "localhost", "4k:8000", "localhost?key=1"):
        check_combinations(lambda _: False, url)


def test_memory_is_the_peak_of_the_process_and_its_children():
    child = "block = b'x' * 2**26; print(flush=True); input(); del block; print(flush=True); input()"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-S', '-c', {child!r}])"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-S", "-c", parent], **pipes) as server:
        server.stdout.readline()
        memory = ServerMemory(server.pid)
        with memory.sampled() as totals:
            server.stdin.write(b"\n")
            server.stdout.readline()
        server.stdin.write(b"\n")
    assert max(totals) - totals[-1] == pytest.approx(2**26, rel=0.05)
    assert not memory.is_running


def test_ctrl_c_keeps_the_finished_cells_and_torch_is_never_imported():
    program = (
        "import signal, sys; from longwatch.cli import main; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "code = main(); print('heavy', {'torch', 'transformers', 'numba'} & set(sys.modules)); sys.exit(code)"
    )
    mock = Mock(fault="stall", fault_after=2)
    flags = f"{SMALL} --context-length 50 --repeats 1 --project p --commit 1 --pid {os.getpid()}"
    with mock.in_thread() as url:
        command = [sys.executable, "-c", program, "load", url, *flags.split()]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            while len(mock.measured) < 3 and process.poll() is None:
                time.sleep(0.05)
            process.send_signal(signal.SIGINT)
            output, messages = process.communicate(timeout=120)
    assert process.returncode == 130 and "after 1 of 2 cells" in messages and "Traceback" not in messages
    assert "MiB" in output or "GiB" in output
    assert output.endswith("heavy set()\n")
    store = Store.open()
    (run,) = store.runs()
    assert run.status is RunStatus.INCOMPLETE
    assert [one.status for one in store.cell_outcomes(run)] == [Status.OK, None]


def test_a_param_keeps_two_configurations_of_one_version_apart():
    for flags in ("", "--param kv_cache_dtype=fp8 --param ranks=2"):
        assert load(Mock(), f"{SMALL} --repeats 1 --project p --commit 1 {flags}") == 0
    first_token = [one.params for one in Store.open().series.values() if one.name == "time_to_first_token_p50"]
    assert first_token[1] == first_token[0] | {"kv_cache_dtype": "fp8", "ranks": 2}


def test_an_overloaded_server_is_marked_as_saturated(capsys):
    flags = "--context-length 40 --output-tokens 3 --request-rate 400 --requests 12 --repeats 1 --format json"
    with Mock(first_token_s=0.04, slots=1).beside_command() as url:
        assert main(["load", url, *flags.split()]) == 0
    (cell,) = json.loads(capsys.readouterr().out)["cells"]
    assert cell["status"] == "saturated" and "a queue built up" in cell["reason"]


def test_other_goals_start_new_goodput_series_and_keep_the_latencies(capsys):
    for commit, goals in (("1", "e2el:60000,TTFT=60s"), ("2", "ttft:60000.0,e2el:60000"), ("3", "ttft:0.001")):
        assert load(Mock(), f"{SMALL} --repeats 1 --project p --commit {commit} --goodput {goals}") == 0
    assert "meet the goals" in capsys.readouterr().out
    same = compared(capsys, "1", "2")[1]["goal_attainment"]
    assert (same["verdict"], same["head"], same["params"]["goals"]) == ("unchanged", 100, "ttft:60000,e2el:60000")
    rows = compared(capsys, "2", "3")[1]
    assert rows["goal_attainment"]["verdict"] in ("added", "removed") and rows["end_to_end_time_p50"]["ratio"]
