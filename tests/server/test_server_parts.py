"""What can be tested without an engine: request parsing, the watchdog, the queue and the command's refusals."""

import asyncio
import inspect
import itertools
import json
import os
import socket

import pytest

import longwatch
from longwatch.cli import main
from longwatch.engine.models.builtin.byte_tokenizer import ByteTokenizer
from longwatch.server.errors import ApiError
from longwatch.server.input_processor import InputProcessor
from longwatch.server.launcher import Launcher
from longwatch.server.listener import listen
from longwatch.server.messages import Accepted, StartFailed, StepOutput, TokenOutput, frame
from longwatch.server.parsing import parse_request
from longwatch.server.responses import _event
from longwatch.server.settings import ServerSettings
from longwatch.server.supervisor import MAX_UNREAD_TOKENS, Supervisor
from longwatch.server.watchdog import TICK_S, Watchdog

SETTINGS = ServerSettings("m", 4, 2**20, hang_timeout_s=5, step_timeout_s=60, client_timeout_s=60, drain_timeout_s=60)
HELLO = [{"role": "user", "content": "Hello"}]


def read(**fields):
    return parse_request(json.dumps(fields).encode(), "messages" in fields, SETTINGS)


def test_nulls_labels_and_neutral_values_ask_for_nothing():
    neutral = {"n": 1, "best_of": 1, "frequency_penalty": 0.0, "presence_penalty": 0, "repetition_penalty": 1.0}
    neutral |= {"logit_bias": {}, "tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "user": "u"}
    nulls = dict.fromkeys(["model", "stop", "seed", "temperature", "max_tokens", "stream", "stream_options", "audio"])
    assert read(messages=HELLO, **neutral, **nulls).params == read(messages=HELLO).params


def test_the_default_length_is_16_for_a_completion_and_open_for_a_chat():
    assert (read(prompt="x").params.max_tokens, read(messages=HELLO).params.max_tokens) == (16, None)
    assert read(messages=HELLO, max_tokens=3, max_completion_tokens=5).params.max_tokens == 5
    assert read(prompt="x", max_tokens=9, min_tokens=9, ignore_eos=True).params.max_tokens == 9


def test_a_byte_order_mark_and_a_whole_number_with_a_point_are_read():
    assert parse_request(b'\xef\xbb\xbf{"prompt": "x", "max_tokens": 3.0}', False, SETTINGS).params.max_tokens == 3


def test_content_parts_and_the_developer_role_reach_the_template_as_plain_messages():
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    messages = [{"role": "developer", "content": parts}, {"role": "assistant", "content": None, "tool_calls": []}]
    expected = [{"role": "system", "content": "One\nTwo"}, {"role": "assistant", "content": ""}]
    assert read(messages=messages).prompts == [expected]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": ["a", 1]}, "prompt"),
        ({"prompt": [1, True]}, "prompt"),
        ({"prompt": [1.5]}, "prompt"),
        ({"prompt": ["x"] * 5}, "prompt"),
        ({"prompt": "x", "n": 5}, "n"),
        ({"prompt": "x", "max_tokens": 0}, "max_tokens"),
        ({"prompt": "x", "max_tokens": "5"}, "max_tokens"),
        ({"prompt": "x", "temperature": -1}, "temperature"),
        ({"prompt": "x", "temperature": 10**400}, "temperature"),
        ({"prompt": "x", "top_p": -0.1}, "top_p"),
        ({"prompt": "x", "seed": 2**64}, "seed"),
        ({"prompt": "x", "stop": [""]}, "stop"),
        ({"prompt": "x", "logprobs": 21}, "logprobs"),
        ({"prompt": "x", "stream": "yes"}, "stream"),
        ({"prompt": "x", "stream_options": {"fast": True}}, "stream_options"),
        ({"messages": HELLO, "echo": True}, "echo"),
        ({"prompt": "x", "presence_penalty": 2.5}, "presence_penalty"),
        ({"prompt": "x", "repetition_penalty": 0}, "repetition_penalty"),
        ({"prompt": "x", "logit_bias": {"the": 1}}, "logit_bias"),
        ({"prompt": "x", "logit_bias": {"-1": 1}}, "logit_bias"),
        ({"prompt": "x", "logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias"),
        ({"prompt": "x", "chat_template_kwargs": {"a": 1}}, "chat_template_kwargs"),
        ({"messages": [{"role": "user", "content": "x", "type": "image"}]}, "messages[0].type"),
        ({"prompt": "x", "max_tokens": 9, "min_tokens": 5}, "min_tokens"),
        ({"prompt": "x", "temprature": 0}, "temprature"),
        ({"messages": []}, "messages"),
        ({"messages": "Hello"}, "messages"),
        ({"messages": [{"role": ["user"], "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        ({"messages": [*HELLO, {"role": "assistant", "tool_calls": [{}]}]}, "messages[1].tool_calls"),
        ({"messages": HELLO, "tools": [{"type": "function"}]}, "tools"),
        ({"messages": HELLO, "response_format": {"type": "json_object"}}, "response_format"),
        ({"messages": HELLO, "top_logprobs": 2}, "top_logprobs"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, param):
    with pytest.raises(ApiError) as info:
        read(**fields)
    assert (info.value.status, info.value.param) == (400, param)


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b'{"prompt": "\\ud83d"}', b'{"prompt": "\xff"}', b'{"top_p": NaN}', b'{"prompt":' + b"[" * 100_000],
    ids=["empty", "list", "lone surrogate", "not UTF-8", "NaN", "deep"],
)
def test_malformed_json_is_a_400(body):
    with pytest.raises(ApiError) as info:
        parse_request(body, False, SETTINGS)
    assert (info.value.status, info.value.code) == (400, "invalid_json")


def test_a_huge_text_is_encoded_whole_only_if_it_may_fit():
    class Recording(ByteTokenizer):
        longest = 0

        def encode(self, text, add_special_tokens=True):
            self.longest = max(self.longest, len(text))
            return super().encode(text)

    tokenizer, request = Recording(), read(prompt="x" * 1_100_000)
    with pytest.raises(ApiError, match=r"is 4096 tokens \(all that its KV pool holds\).* about 1100000 tokens"):
        InputProcessor(tokenizer, 258, 2**21, 4096).encode(request)
    assert tokenizer.longest < 100_000
    assert InputProcessor(tokenizer, 258, 2**21, 1_100_001).encode(request) == [[ord("x")] * 1_100_000]
    with pytest.raises(ApiError, match="separate requests"):
        InputProcessor(tokenizer, 258, 2**21, 2**21).encode(read(prompt="x" * 600_000, n=4))


def test_an_event_is_one_line_however_a_client_splits_lines():
    content = {"text": "é\n\r\x0b\x1c\x85\u2028\u2029"}
    line, blank = _event(content).decode().splitlines()
    assert json.loads(line.removeprefix("data: ")) == content and not blank


def seconds_until_fault(watchdog):
    return next((tick * TICK_S, fault) for tick in itertools.count(1) if (fault := watchdog.tick()))


def test_silence_without_work_is_a_hang_soon_and_with_work_only_late():
    seconds, fault = seconds_until_fault(Watchdog(5, 60, lambda: 7.0))
    assert seconds == 5 + TICK_S and "--hang-timeout" in fault
    starved = (0.002 * tick for tick in itertools.count())  # under 1% of a core
    seconds, fault = seconds_until_fault(Watchdog(5, 60, lambda: next(starved)))
    assert seconds == 60 + TICK_S and "--step-timeout" in fault


def test_steps_that_grow_with_a_long_prompt_are_never_a_hang():
    watchdog = Watchdog(5, 60, itertools.count().__next__)
    for step_s in (20, 100, 500):
        assert not any(watchdog.tick() for _ in range(int(step_s / TICK_S)))
        watchdog.heard()
    assert seconds_until_fault(watchdog)[0] == 5000 + TICK_S


def test_a_reader_that_falls_behind_costs_bounded_memory_and_gets_an_error():
    async def fall_behind():
        supervisor, request = Supervisor(SETTINGS, launcher=None), read(prompt="x")
        state = supervisor.submit(request, 0)
        tokens = [TokenOutput(request.id, 0, 1, "a", None, None, None, 0, 0.0)] * 3 * MAX_UNREAD_TOKENS
        supervisor.apply(StepOutput([Accepted(request.id, [1]), *tokens], 1, 0.5, 0))
        assert state.num_unread <= MAX_UNREAD_TOKENS + 2 and supervisor.num_unfinished == 0
        while True:
            await state.next()

    with pytest.raises(ApiError, match="tokens behind"):
        asyncio.run(fall_behind())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["builtin:nothing"], "Unknown model"),
        (["builtin:tiny", "--api-key", ""], "key is empty"),
        (["builtin:tiny", "--sparse_config", "mass=1"], "must be JSON"),
        (["builtin:tiny", "--max_queue", "0"], "--max-queue"),
    ],
)
def test_bad_flags_are_refused_in_one_line(capsys, arguments, words):
    assert main(["serve", *arguments, "--port", "0"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_a_port_in_use_is_refused(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "builtin:tiny", "--port", str(taken.getsockname()[1])]) == 2
    assert "in use" in capsys.readouterr().err


def test_a_first_worker_that_cannot_start_ends_the_server_with_its_reason(capsys, monkeypatch):
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(frame(StartFailed("The weights do not fit.")))
    monkeypatch.setattr(Launcher, "start_fork_server", lambda _: None)
    monkeypatch.setattr(Launcher, "start_worker", lambda _: ours)
    monkeypatch.setattr(Launcher, "pid", os.getpid())
    assert main(["serve", "builtin:tiny", "--port", "0"]) == 2
    assert capsys.readouterr().err == "longwatch: The weights do not fit.\n"


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="needs Linux's socket options")
@pytest.mark.parametrize(("client_timeout_s", "gap_s"), [(1, 1), (60, 30), (86_400, 3600)])
def test_a_quiet_connection_is_probed_within_the_client_timeout(client_timeout_s, gap_s):
    with listen("127.0.0.1", 0, client_timeout_s) as listener, socket.create_connection(listener.getsockname()):
        connection, _ = listener.accept()
        with connection:
            assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
                assert connection.getsockopt(socket.IPPROTO_TCP, option) == gap_s


def test_every_engine_flag_reaches_the_engine_under_its_name_and_no_other_does(monkeypatch):
    calls = []
    monkeypatch.setattr("longwatch.server.main.serve", lambda *arguments: calls.append(arguments))
    flags = ["--max_num_seqs", "3", "--no-enable-prefix-caching", "--sparse-config", '{"mass": 0.5}', "--threads", "1"]
    assert main(["serve", "builtin:tiny", "--api-key", "k", "--served-model-name", "m", *flags]) == 0
    ((*_, engine),) = calls
    inspect.signature(longwatch.LLM).bind(engine.model, **engine.arguments)
    chosen = {"max_num_seqs": 3, "enable_prefix_caching": False, "sparse_config": {"mass": 0.5}}
    assert {name: engine.arguments[name] for name in chosen} == chosen and "block_size" not in engine.arguments
