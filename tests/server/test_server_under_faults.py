"""Overload, lost workers, lost clients and signals. Each server's last test is the one that ends it."""

import asyncio
import json
import random
import signal
import socket
from collections import Counter
from contextlib import suppress
from statistics import median
from urllib.parse import urlsplit

import aiohttp
import openai
import psutil
import pytest
import traffic
from engine_cases import write_checkpoint
from safetensors.torch import load_file, save_file
from served import ask, connect, serve, wait_for

from longwatch import LLM, SamplingParams

# The client has deprecated /v1/completions, which load generators still use.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
POISON = 95
QUEUE = 32
ENDLESS = {"prompt": [1, 2, 3], "max_tokens": 500_000, "temperature": 0, "ignore_eos": True}


def answer(server, body):
    async def run():
        async with connect(server) as session:
            return await ask(session, body)

    return asyncio.run(run())


def open_connection(server, body):
    """Sends a request and reads nothing."""
    address, content, connection = urlsplit(server.url), json.dumps(body), socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect((address.hostname, address.port))
    connection.sendall(f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(content)}\r\n\r\n".encode())
    connection.sendall(content.encode())
    return connection


def official_client(server):
    http_client = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=http_client)


def have_ended(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


class TestWithATightPool:
    @pytest.fixture(scope="class")
    @staticmethod
    def server():
        # The pool holds about five of the requests, and a prompt takes several steps.
        pool = "--num-kv-blocks 64 --max-num-batched-tokens 64 --kv-cache-dtype fp8"
        with serve(f"{pool} --max-queue {QUEUE} --hang-timeout 3") as running:
            yield running

    def test_overload_changes_no_answer_and_only_adds_429s(self, server):
        requests = traffic.bodies(60, seed=0)
        replies = asyncio.run(traffic.poisson(server, 10_000, requests))
        outcomes = Counter(reply.outcome for reply in replies)
        assert outcomes.keys() == {"whole", "queue_full"} and outcomes["whole"] >= QUEUE
        assert server.metric("num_preemptions_total") > 0
        llm = LLM("builtin:tiny", kv_cache_dtype="fp8", enable_prefix_caching=False, max_num_seqs=1, verbose=False)
        for body, reply in zip(requests, replies, strict=True):
            if reply.outcome == "whole":
                settings = {name: body[name] for name in ("max_tokens", "ignore_eos", "temperature", "seed")}
                expected = llm.generate(body["prompt"], SamplingParams(**settings))[0].outputs[0]
                assert (reply.text, reply.token_ids) == (expected.text, expected.token_ids)

    def test_growing_chats_are_refused_in_the_end_and_leave_no_block_behind(self, server):
        async def chats():
            rng, histories = random.Random(0), [[], []]
            async with connect(server) as session:
                return {await traffic.chat_turn(session, history, rng) for _ in range(10) for history in histories}

        assert asyncio.run(chats()) == {"whole", "left", "context_length_exceeded"}
        wait_for(server.is_idle)

    @pytest.mark.parametrize(("num_kills", "num_requests"), [(2, 4), pytest.param(20, 32, marks=pytest.mark.slow)])
    def test_killed_workers_cause_errors_but_no_hang_or_false_success(self, server, num_kills, num_requests):
        replies, recovery_s = asyncio.run(traffic.kill_workers(server, num_kills, traffic.bodies(num_requests, seed=2)))
        outcomes = Counter(reply.outcome for reply, _ in replies)
        print(f"{dict(outcomes)}; service returned after {median(recovery_s):.1f} s, {max(recovery_s):.1f} s at most")
        assert outcomes.keys() == {"whole", "worker_lost"}
        assert [reply for reply, alone in replies if reply.outcome == "whole" and reply != alone] == []
        assert "ended on signal 9" in server.log.read_text()

    def test_a_worker_that_hangs_is_replaced(self, server):
        (worker := server.worker()).suspend()
        assert answer(server, {"prompt": "Anyone there?", "stream": True}).outcome == "worker_lost"
        assert answer(server, {"prompt": "And now?"}).outcome == "whole"
        assert have_ended([worker]) and "--hang-timeout" in server.log.read_text()

    def test_a_server_killed_outright_leaves_no_process_behind(self, server):
        server.worker().suspend()  # so that it cannot leave by itself
        descendants = psutil.Process(server.process.pid).children(recursive=True)
        server.process.kill()
        assert len(descendants) == 2 and wait_for(lambda: have_ended(descendants))


class TestWithEndlessAnswers:
    @pytest.fixture(scope="class")
    @staticmethod
    def folder(tmp_path_factory):
        """A model without a tokenizer. One token, which it never chooses itself, makes its logits NaN."""
        path = write_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=2**20)
        tensors = {name: tensor.clone() for name, tensor in load_file(path / "model.safetensors").items()}
        tensors["model.embed_tokens.weight"][POISON] = float("nan")
        tensors["lm_head.weight"][POISON] = 0
        save_file(tensors, path / "model.safetensors")
        return path

    @pytest.fixture(scope="class")
    @staticmethod
    def server(folder):
        flags = "--served-model-name m --num-kv-blocks 32768 --max-queue 4 --client-timeout 2"
        with serve(flags, str(folder)) as running:
            yield running

    @pytest.mark.parametrize("stream", [False, True])
    def test_a_client_that_disconnects_frees_its_blocks_and_its_places(self, server, stream):
        with open_connection(server, ENDLESS | {"stream": stream, "n": 4}):
            wait_for(lambda: server.metric("kv_cache_usage_perc") > 0)
            if not stream:  # an unread stream would soon be dropped
                with pytest.raises(openai.RateLimitError, match="queue is full") as info:
                    official_client(server).completions.create(model="m", prompt=[1])
                assert info.value.response.headers["Retry-After"] == "1"
        wait_for(server.is_idle)
        assert answer(server, {"prompt": [1], "n": 1, "temperature": 0}).outcome == "whole"

    def test_a_client_that_stops_reading_is_dropped(self, server):
        before = server.metric("request_success_total", "abort")
        with open_connection(server, ENDLESS | {"stream": True, "logprobs": 20}):
            wait_for(lambda: server.metric("request_success_total", "abort") == before + 1)
            wait_for(server.is_idle)

    def test_a_fault_in_the_engine_is_an_error_for_that_request_alone(self, server):
        client, worker = official_client(server), server.worker()
        with pytest.raises(openai.InternalServerError, match="not finite"):
            client.completions.create(model="m", prompt=[[1, 2], [POISON]], temperature=0, max_tokens=100_000)
        with pytest.raises(openai.BadRequestError, match="no tokenizer"):
            client.completions.create(model="m", prompt="text")
        assert client.completions.create(model="m", prompt=[1, 2], temperature=0).usage.completion_tokens == 16
        assert wait_for(server.is_idle) and server.worker() == worker

    def test_a_stream_whose_worker_dies_raises_and_service_returns_once_a_worker_can_start(self, server, folder):
        stream = official_client(server).completions.create(model="m", prompt=[1], stream=True, extra_body=ENDLESS)
        next(stream)
        (folder / "config.json").rename(folder / "moved")
        server.worker().kill()
        with pytest.raises(openai.APIError, match="worker died"):
            list(stream)
        with pytest.raises(openai.InternalServerError, match=r"config\.json"):
            official_client(server).completions.create(model="m", prompt=[1])
        with pytest.raises(OSError, match="503"):
            server.get("/health")
        (folder / "moved").rename(folder / "config.json")
        server.worker()
        assert answer(server, {"prompt": [1], "temperature": 0}).outcome == "whole"

    def test_a_stream_whose_worker_dies_gets_the_error_and_then_loses_its_connection(self, server):
        async def interrupted():
            body = ENDLESS | {"stream": True}
            async with connect(server) as session, session.post("/v1/completions", json=body) as response:
                worker.kill()
                while b"worker_lost" not in (line := await response.content.readline()):
                    assert line and b"[DONE]" not in line
                with pytest.raises(aiohttp.ClientPayloadError):
                    await response.read()

        worker = server.worker()
        asyncio.run(interrupted())
        assert "ASGI" not in server.log.read_text()

    def test_sigterm_lets_requests_finish_and_a_second_signal_ends_them_with_an_error(self, server):
        worker, address = server.worker(), urlsplit(server.url)
        everyone = [psutil.Process(server.process.pid), worker.parent(), worker]

        def is_closed():
            with socket.socket() as probe:
                return probe.connect_ex((address.hostname, address.port)) != 0

        async def drain():
            worker.suspend()  # so that both requests are unfinished at the signal
            async with connect(server) as session:
                short = asyncio.create_task(ask(session, ENDLESS | {"max_tokens": 50}))
                endless = asyncio.create_task(ask(session, ENDLESS | {"stream": True}))
                await asyncio.to_thread(wait_for, lambda: server.metric("num_requests_waiting") == 2)
                for process in everyone:  # as a service manager does
                    process.terminate()
                await asyncio.to_thread(wait_for, is_closed)
                worker.resume()
                await short
                server.process.send_signal(signal.SIGINT)
                return await short, await endless

        short, endless = asyncio.run(drain())
        assert (short.outcome, len(short.token_ids), endless.outcome) == ("whole", 50, "shutting_down")
        assert endless.is_aborted and not short.is_aborted
        assert server.process.wait(120) == 0 and wait_for(lambda: have_ended(everyone))
        assert "Traceback" not in server.log.read_text()
