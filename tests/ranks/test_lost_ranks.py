"""Ranks that fail, die or hang, and what is left of them afterwards."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from engine_cases import alone, answer, answers, drain, engine, greedy, prompt
from rank_cases import plant
from served import ask, connect, serve, wait_for
from torch import distributed

from longwatch.engine.core import executor
from longwatch.engine.errors import EngineDeadError, EngineError


def ranks_of(llm):
    return [psutil.Process(pid) for pid in llm.stats().rank_pids]


def have_ended(processes):
    def lives(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return not any(map(lives, processes))


@pytest.mark.parametrize(("size", "words"), [(0, "at least 1"), ("2", "whole number"), (5, "the model's 4 heads")])
def test_an_impossible_number_of_ranks_is_refused(small, size, words):
    with pytest.raises(EngineError, match=f"tensor_parallel_size.*{words}"):
        engine(small, tensor_parallel_size=size)


def test_an_error_on_one_rank_costs_only_the_requests_of_its_step(ranked, small):
    llm = ranked(small, 2, max_num_seqs=1)
    llm.add_request("failed", prompt(20), greedy())
    llm.add_request("next", prompt(20), greedy())
    plant(llm, 1, "raise MemoryError('no room')")
    outputs = drain(llm)
    assert "Rank 1 failed with MemoryError: no room" in outputs["failed"].outputs[0].error
    assert [answer(outputs["next"])] == alone(small, prompt(20))


def test_ctrl_c_in_the_middle_of_a_step_leaves_the_ranks_in_step(ranked, small, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    llm = ranked(small, 2)
    plant(llm, 0, f"import os, time; os.kill({os.getpid()}, {int(signal.SIGINT)}); time.sleep(0.3)")
    with pytest.raises(KeyboardInterrupt):
        llm.generate(prompt(30, 1), greedy())
    assert answers(llm, prompt(20)) == alone(small, prompt(20))


def test_a_step_that_computes_for_long_is_no_hang(ranked, small, monkeypatch):
    llm = ranked(small, 2)
    monkeypatch.setattr(executor, "HANG_TIMEOUT_S", 0.5)
    plant(llm, 1, "import time; end = time.time() + 1.2; all(time.time() < end for _ in iter(int, 1))")
    assert answers(llm, prompt(20)) == alone(small, prompt(20))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("os.kill(os.getpid(), signal.SIGSTOP)", "A rank hung"),
        pytest.param("time.sleep(600)", "A rank hung", marks=pytest.mark.slow),
        pytest.param(
            "os.kill(os.getpid(), signal.SIGKILL)", "Rank 1 was lost: killed by SIGKILL", marks=pytest.mark.slow
        ),
    ],
)
def test_a_lost_rank_fails_every_request_and_takes_the_others_with_it(small, monkeypatch, fault, words):
    # As a notebook or a web application might: in a thread that then ends.
    with ThreadPoolExecutor(1) as pool:
        llm = pool.submit(engine, small, tensor_parallel_size=2, max_num_seqs=1).result()
    ranks = ranks_of(llm)
    addresses = {one.laddr.ip for process in ranks for one in process.net_connections()}
    assert addresses == {"127.0.0.1"} and not distributed.is_initialized()
    monkeypatch.setattr(executor, "HANG_TIMEOUT_S", 1)
    plant(llm, 1, f"import os, signal, time; {fault}")

    outputs = llm.generate([prompt(5), prompt(6)])

    assert all(words in output.outputs[0].error for output in outputs)
    assert not any(process.is_running() for process in ranks)
    with pytest.raises(EngineDeadError, match=words):
        llm.generate(prompt(5))


@pytest.mark.slow
def test_two_engines_share_a_process_and_each_takes_its_ranks_with_it(small):
    first, second = (engine(small, tensor_parallel_size=2) for _ in range(2))
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(answers, (first, second), [prompt(20)] * 2))
    assert results == [alone(small, prompt(20))] * 2
    ranks, others = ranks_of(first), ranks_of(second)
    del first
    assert not any(process.is_running() for process in ranks)
    assert answers(second, prompt(9)) == alone(small, prompt(9))
    others[0].kill()
    with pytest.raises(EngineDeadError, match="Rank 0 was lost"):
        second.step()  # with no request
    assert not any(process.is_running() for process in others)


@pytest.mark.slow
def test_a_refusal_at_the_start_leaves_no_rank_behind(small):
    gc.collect()
    before = set(psutil.Process().children()), threading.active_count()
    with pytest.raises(EngineError, match="lower num_kv_blocks") as refusal:
        engine(small, tensor_parallel_size=2, num_kv_blocks=10**12)
    assert refusal.traceback and (set(psutil.Process().children()), threading.active_count()) == before


SCRIPT = """
import os, sys
from longwatch import LLM
llm = LLM("builtin:tiny", tensor_parallel_size=2, device="cpu", backend="reference")
if os.fork() == 0:
    sys.exit()
os.wait()
print(llm.generate("Hello")[0].outputs[0].error, *llm.stats().rank_pids, flush=True)
input()
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_killed", [False, True])
def test_no_rank_outlives_a_script_without_a_main_guard(tmp_path, is_killed):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        error, *pids = parent.stdout.readline().split()
        ranks = [psutil.Process(int(pid)) for pid in pids]
        ranks[0].suspend()  # so that it cannot leave by itself
        if is_killed:
            parent.kill()
        parent.communicate("\n")
    assert (error, len(ranks), parent.returncode) == ("None", 2, -signal.SIGKILL if is_killed else 0)
    wait_for(lambda: have_ended(ranks))


@pytest.mark.slow
def test_an_idle_server_reports_a_lost_rank_and_serves_again():
    async def answer_of(server):
        async with connect(server) as session:
            return await ask(session, {"prompt": "Hello", "temperature": 0})

    def is_unhealthy():
        try:
            server.get("/health")
        except urllib.error.HTTPError as error:
            return error.code == 503

    with serve("--tensor-parallel-size 2 --hang-timeout 3") as server:
        expected = asyncio.run(answer_of(server))
        for strike in ("kill", "suspend"):
            ranks = server.worker().children()
            held_bytes = sum(process.memory_info().rss for process in (server.worker(), *ranks))
            assert server.metric("resident_memory_bytes", "worker") == pytest.approx(held_bytes, rel=0.05)
            getattr(ranks[1], strike)()
            wait_for(is_unhealthy)
            assert expected.outcome == "whole" and asyncio.run(answer_of(server)) == expected and have_ended(ranks)
        assert "was lost: killed by SIGKILL" in server.log.read_text() and "--hang-timeout" in server.log.read_text()
        server.worker().children()[0].suspend()
        descendants = psutil.Process(server.process.pid).children(recursive=True)
    wait_for(lambda: have_ended(descendants))
