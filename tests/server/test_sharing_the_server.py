"""No one request may starve the others or take the server's memory. The model has a tokenizer like Llama 2's."""

import asyncio
import json
import socket
from contextlib import ExitStack
from itertools import accumulate
from urllib.parse import urlsplit

import openai
import pytest
from engine_cases import TURN, write_piece_model
from served import serve, wait_for

from longwatch.server import supervisor
from longwatch.server.errors import ApiError
from longwatch.server.messages import Accepted, StepOutput, TokenOutput
from longwatch.server.parsing import parse_request
from longwatch.server.settings import ServerSettings
from longwatch.server.worker.admission import Admission, Choice

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
MAX_BODY = 300_000
SETTINGS = ServerSettings(
    "m", 512, MAX_BODY, hang_timeout_s=5, step_timeout_s=60, client_timeout_s=60, drain_timeout_s=6
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pieces")


@pytest.fixture(scope="module")
def tokenizer(folder):
    return write_piece_model(folder)


@pytest.fixture(scope="module")
def server(folder, tokenizer):
    (folder / "generation_config.json").write_text('{"top_k": 1}')
    flags = f"--served-model-name m --max-body-bytes {MAX_BODY} --max-model-len 200000 --extend-context"
    with serve(f"{flags} --max-num-batched-tokens 256 --max-num-seqs 16", str(folder)) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    http_client = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=http_client) as opened:
        yield opened


def complete(client, prompt=(1, 264), **settings):
    extra = {"top_k": 0, "return_token_ids": True, "skip_special_tokens": False} | settings.pop("extra_body", {})
    settings = {"max_tokens": 30, "seed": 1, "temperature": 2} | settings
    return client.completions.create(model="m", prompt=list(prompt), extra_body=extra, **settings)


def test_tokens_join_to_the_text_whole_and_streamed(client, tokenizer):
    (choice,) = complete(client, logprobs=9).choices
    assert tokenizer.decode([1, 264]) + choice.text == tokenizer.decode([1, 264, *choice.token_ids])
    assert "".join(choice.logprobs.tokens) == choice.text
    assert choice.logprobs.text_offset == [0, *accumulate(map(len, choice.logprobs.tokens))][:-1]
    assert {" red", "red"} <= choice.logprobs.top_logprobs[0].keys()
    chunks = [chunk.choices[0] for chunk in complete(client, logprobs=9, stream=True)]
    assert [one.text for one in chunks] == [one.logprobs.tokens[0] for one in chunks] == choice.logprobs.tokens


def test_a_chats_tokens_join_to_its_content_and_a_special_token_stops_it(client):
    settings = {"model": "m", "messages": [{"role": "user", "content": "a"}], "seed": 1, "temperature": 2}
    (choice,) = client.chat.completions.create(**settings, stop=TURN, logprobs=True, extra_body={"top_k": 0}).choices
    *shown, last = choice.logprobs.content
    assert (last.token, choice.finish_reason) == (TURN, "stop") and shown
    assert b"".join(bytes(item.bytes or item.token.encode()) for item in shown).decode() == choice.message.content


def test_the_models_defaults_fill_only_what_a_request_leaves_out(client, server):
    greedy = complete(client, temperature=0).choices[0].token_ids
    assert complete(client, extra_body={"top_k": None}).choices[0].token_ids == greedy
    assert complete(client).choices[0].token_ids != greedy
    assert "top_k=1" in server.log.read_text()


@pytest.mark.parametrize("greedy", [{"n": 512}, {"prompt": [1] * 90_000}], ids=["many choices", "long prompt"])
def test_a_short_request_ends_while_a_large_one_has_hardly_begun(client, server, greedy):
    before = server.metric("request_success_total", "length")
    with complete(client, max_tokens=50_000, stream=True, **greedy):
        wait_for(lambda: server.metric("num_requests_running"))
        assert complete(client, max_tokens=2).usage.completion_tokens == 2
        assert server.metric("request_success_total", "length") == before + 1
        if "prompt" in greedy:
            assert server.metric("prompt_tokens_total") < 90_000
    wait_for(server.is_idle)


def test_large_uploads_share_one_budget_and_small_requests_still_pass(client, server):
    address, head = (
        urlsplit(server.url),
        f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {MAX_BODY}\r\n\r\n",
    )
    before = server.metric("http_errors_total", "429")
    with ExitStack() as connections:
        for _ in range(24):
            connection = connections.enter_context(socket.create_connection((address.hostname, address.port)))
            connection.sendall(head.encode() + b" " * (MAX_BODY - 1))
        wait_for(lambda: server.metric("http_errors_total", "429") >= before + 8)
        assert complete(client, max_tokens=2).usage.completion_tokens == 2
    wait_for(
        lambda: server.metric("http_errors_total", "499") + server.metric("http_errors_total", "429") >= before + 24
    )
    assert complete(client, max_tokens=2, user="x" * (MAX_BODY - 1000)).usage.completion_tokens == 2


def read(**fields):
    return parse_request(json.dumps(fields).encode(), "messages" in fields, SETTINGS)


def test_an_answer_too_large_to_hold_is_refused_at_once_and_an_open_one_is_bounded():
    chat = {"messages": [{"role": "user", "content": "x"}], "n": 512, "logprobs": True, "top_logprobs": 20}
    with pytest.raises(ApiError, match="256 MiB, which allows 48 tokens") as info:
        read(**chat, max_tokens=100_000)
    assert (info.value.status, info.value.code) == (400, "answer_too_large")
    assert read(**chat).most_tokens == 48 and read(**chat, max_tokens=100_000, stream=True).most_tokens > 100_000


def test_when_all_answers_together_pass_the_limit_only_the_largest_ends(monkeypatch):
    monkeypatch.setattr(supervisor, "MAX_ANSWERS_BYTES", 64 * 100)

    async def grow():
        boss = supervisor.Supervisor(SETTINGS, launcher=None)
        states = [boss.submit(read(prompt="x"), 0) for _ in range(2)]
        for state, count in zip(states, (70, 40), strict=True):
            tokens = [TokenOutput(state.request.id, 0, 1, "a", None, None, None, 0, 0.0)] * count
            boss.apply(StepOutput([Accepted(state.request.id, [1]), *tokens], 1, 0.5, 0))
        boss.release(states[0])
        boss.apply(StepOutput([], 1, 0.5, 0))
        return [state.num_unfinished for state in states]

    assert asyncio.run(grow()) == [0, 1]


def choices(request_id, count, length=10, max_tokens=10, distinct=False):
    return [Choice(request_id, index, index * distinct, length, max_tokens, max_tokens) for index in range(count)]


def started(admission):
    return [choice.request_id for choice in admission.take()]


def test_a_request_leaves_seats_and_blocks_for_the_others():
    admission = Admission(max_num_seqs=16, step_tokens=1000, pool_tokens=10_000)
    admission.add(choices("many", 256))
    assert started(admission) == ["many"] * 8
    admission.add(choices("long answers", 8, max_tokens=2000))
    admission.add(choices("one", 1))
    assert started(admission) == ["long answers", "one", "long answers"]


def test_long_prompts_wait_outside_the_engine_so_that_a_short_one_can_pass():
    admission = Admission(max_num_seqs=16, step_tokens=100, pool_tokens=10**6)
    admission.add(choices("long", 3, length=5000, distinct=True))
    admission.add(choices("also long", 1, length=4000))
    admission.add(choices("short", 1))
    assert started(admission) == ["long", "short"]
    admission.note_token("long", 0, is_last=False)
    assert started(admission) == ["also long"]


def test_every_choice_starts_in_the_end_even_with_one_seat():
    admission, order = Admission(max_num_seqs=1, step_tokens=4, pool_tokens=20), []
    admission.add(choices("a", 3))
    admission.add(choices("b", 2))
    while taken := list(admission.take()):
        order += [choice.request_id for choice in taken]
        admission.note_token(taken[0].request_id, taken[0].index, is_last=True)
    assert order == list("ababa")
