"""The client against mock servers, on a virtual clock."""

import asyncio
import json
import socket
from base64 import b64encode
from urllib.parse import quote

import pytest
from aiohttp import web
from mock_endpoint import Mock, on_virtual_clock, prompt_tokens

from longwatch.benchmarks.prose import prose
from longwatch.measure.load.address import Endpoint
from longwatch.measure.load.answer import Outcome, Request
from longwatch.measure.load.client import Client
from longwatch.measure.load.errors import EndpointError
from longwatch.measure.load.tokens import Method, TokenCounter

CHAT = [{"role": "user", "content": "Hello"}]
KEY = 'sk-se/cret"key'


def with_client(mock, use, environ=None, spell=str):
    async def run():
        async with mock.serving() as url, Client(Endpoint.parse(spell(url), environ or {}), timeout_s=2) as client:
            return await use(client)

    return on_virtual_clock(run())


def complete(mock, prompt="Hello", ignore_eos=True, **options):
    return with_client(mock, lambda client: client.complete(Request("mock", prompt, 8, ignore_eos)), **options)


def streaming(*pieces):
    """A mock that sends these bytes, a tenth of a second apart."""

    async def override(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for piece in pieces:
            await asyncio.sleep(0.1)
            await response.write(piece if isinstance(piece, bytes) else f"data: {json.dumps(piece)}\n\n".encode())
        return response

    return Mock(override=override)


def delta(reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": reason}]}


@pytest.mark.parametrize(
    ("text", "route"),
    [
        ("localhost:8000", "http://localhost:8000/v1/models"),
        (" http://[::1]:8000/v1/ ", "http://[::1]:8000/v1/models"),
        ("https://example.org/llm", "https://example.org/llm/v1/models"),
        ("https://example.org/v1beta/openai/", "https://example.org/v1beta/openai/models"),
        ("https://me:pw@example.org/api/chat/completions?v=2#top", "https://example.org/api/models?v=2"),
        ("http://example.org/completions", "http://example.org/models"),
    ],
)
def test_a_url_may_name_the_server_its_api_or_a_route(text, route):
    endpoint = Endpoint.parse(text, {})
    assert str(endpoint.url("models")) == route
    assert endpoint.names_chat == ("/chat/" in text)


@pytest.mark.parametrize(
    "text",
    ["", "ftp://hunter2", "file:///hunter2", "http://me:hunter2/x@host", "http://me:12/hunter2@host", "http://a..b"],
)
def test_a_bad_url_is_refused_without_being_repeated(text):
    with pytest.raises(EndpointError, match="the URL") as refusal:
        Endpoint.parse(text, {})
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("prompt", ["Hello", CHAT])
def test_a_whole_answer_has_its_text_counts_and_times(prompt):
    answer = complete(Mock(first_token_s=0.3, token_gap_s=0.02), prompt)
    assert (answer.outcome, answer.text, answer.output_tokens) == (Outcome.OK, " word" * 8, 8)
    assert [one - answer.sent_at for one in answer.token_times] == pytest.approx([0.3 + 0.02 * n for n in range(8)])


@pytest.mark.parametrize(
    ("fault", "outcome", "problem"),
    [
        ("short", Outcome.TRUNCATED, "4 of 8 tokens"),
        ("cut", Outcome.TRUNCATED, "closed in the middle"),
        ("no finish", Outcome.TRUNCATED, "without a finish reason"),
        ("abort", Outcome.TRUNCATED, "finish reason abort"),
        ("stall", Outcome.TIMED_OUT, "within 2 s"),
        ("error event", Outcome.ERROR, "the worker died"),
        ("garbage", Outcome.ERROR, "other than a JSON object: <html>"),
        ("unstreamed", Outcome.ERROR, "did not stream"),
        ("500", Outcome.ERROR, "500 (out of memory)"),
    ],
)
def test_each_fault_of_a_server_is_named(fault, outcome, problem):
    answer = complete(Mock(fault=fault))
    assert answer.outcome is outcome
    assert problem in answer.problem


def test_an_early_stop_is_whole_only_without_ignore_eos():
    assert complete(Mock(fault="short"), ignore_eos=False).ok
    assert complete(Mock(has_usage=False)).ok
    assert complete(Mock(fault="short", has_usage=False)).outcome is Outcome.TRUNCATED


@pytest.mark.parametrize(
    "message", [[], {"ok": 1}, {"choices": "x"}, {"choices": [3]}, {"choices": [{"text": 5}]}, delta(["stop"])]
)
def test_a_message_of_the_wrong_shape_is_an_error(message):
    assert complete(streaming(message)).outcome is Outcome.ERROR


def test_a_stream_without_end_is_dropped():
    assert "far more than was asked for" in complete(streaming(*[b": " + b"x" * 2**20 + b"\n"] * 6)).problem


def test_greetings_and_pings_are_no_tokens_but_reasoning_and_split_events_are():
    event = f"data:{json.dumps(delta(content='é'), ensure_ascii=False)}\n\n".encode()
    middle = event.index("é".encode()) + 1
    greetings = [delta(role="assistant"), b": ping\n\n", delta(content="")]
    mock = streaming(*greetings, delta(reasoning_content="Hm"), event[:middle], event[middle:], delta("stop"))
    answer = complete(mock, CHAT, ignore_eos=False)
    assert (answer.outcome, answer.text) == (Outcome.OK, "é")
    assert [one - answer.sent_at for one in (*answer.token_times, answer.ended_at)] == pytest.approx([0.4, 0.6, 0.7])


@pytest.mark.parametrize(
    ("messages", "count", "first_s"),
    [
        ([delta(role="assistant"), delta(content="ab"), delta("length")], 2, 0.2),
        ([delta(content=""), delta(content="abcd"), delta("length")], 4, 0.2),
        ([delta(content=""), delta(content="a"), delta("stop")], 2, 0.2),
        ([delta(content=""), delta(content=""), delta(content="a"), delta("length")], 2, 0.2),
        ([delta(role="assistant"), delta(role="assistant", content=""), delta("length", content="a")], 2, 0.2),
        ([delta(tool_calls=[{"index": 0}]), delta(content="a"), delta("tool_calls")], 0, 0.1),
        ([{"choices": [{"text": "", "token_ids": [7]}]}, delta(content="a"), delta("stop")], 0, 0.1),
        ([{"choices": [{"text": "", "logprobs": {"tokens": ["<s>"]}}]}, delta(content="a"), delta("stop")], 0, 0.1),
    ],
    ids=["role", "merged", "hidden end", "greeting and token", "role in each", "tool call", "ids", "logprobs"],
)
def test_an_empty_message_is_the_first_token_only_where_the_server_shows_that(messages, count, first_s):
    usage = [{"usage": {"completion_tokens": count}}] if count else []
    answer = complete(streaming(*messages, *usage), CHAT, ignore_eos=False)
    assert answer.token_times[0] - answer.sent_at == pytest.approx(first_s)


def test_a_redirect_is_reported_and_proxy_variables_are_ignored(monkeypatch):
    elsewhere = Mock()

    async def run():
        async with elsewhere.serving() as other_url:
            for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
                monkeypatch.setenv(name, other_url)
            for name in ("no_proxy", "NO_PROXY"):
                monkeypatch.delenv(name, raising=False)

            async def redirect(request):
                return web.Response(status=307, headers={"Location": other_url + request.path})

            async with Mock(override=redirect).serving() as url, Client(Endpoint.parse(url, {})) as client:
                return await client.complete(Request("mock", "Hello", 8))

    assert "redirects are not followed" in on_virtual_clock(run()).problem
    assert elsewhere.authorizations == []


@pytest.mark.parametrize("in_url", [False, True])
def test_credentials_are_sent_but_struck_from_whatever_the_server_echoes(in_url):
    async def echo(request):
        header = request.headers["Authorization"]
        said = f"bad {header} {json.dumps(KEY)} {quote(KEY, safe='')} \x1b[2J\n{'.' * 230}{KEY}"
        return web.Response(status=401, text=said)

    mock, pair = Mock(override=echo), b64encode(f"me:{KEY}".encode()).decode()
    if in_url:
        answer = complete(mock, spell=lambda url: url.replace("//", f"//me:{quote(KEY, safe='')}@"))
    else:
        answer = complete(mock, environ={"OPENAI_API_KEY": "other", "LONGWATCH_API_KEY": KEY + "\n"})
    assert mock.authorizations == [f"Basic {pair}" if in_url else f"Bearer {KEY}"]
    assert "LONGWATCH_API_KEY" in answer.problem and answer.problem.isprintable()
    assert not any(part in repr(answer) for part in ("sk-", "cret", pair))


def test_a_closed_port_and_a_server_of_another_protocol_are_explained():
    async def greet(reader, writer):
        await reader.readline()
        writer.write(b"SSH-2.0-mock\r\n\r\n")
        writer.close()

    async def problem(port):
        async with Client(Endpoint.parse(f"127.0.0.1:{port}", {})) as client:
            with pytest.raises(EndpointError) as refusal:
                await client.models()
        return str(refusal.value)

    async def run():
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            async with await asyncio.start_server(greet, "127.0.0.1", 0) as server:
                return [await problem(one.getsockname()[1]) for one in (closed, server.sockets[0])]

    refused, foreign = on_virtual_clock(run())
    assert "Connection refused" in refused and "server is running" in refused
    assert "does not answer in HTTP" in foreign


def test_among_several_models_one_must_be_named():
    assert with_client(Mock(models=("a", "b")), lambda client: client.choose_model("b")).name == "b"
    with pytest.raises(EndpointError, match=r"2 models \(a, b\); name one with --model"):
        with_client(Mock(models=("a", "b")), lambda client: client.choose_model())


def fit(mock, prompt, length):
    async def use(client):
        counter = await TokenCounter.open(client, Request("mock", prompt, 1))
        found = await counter.fit(lambda size: prose()[:size], length)
        return counter.method, prompt_tokens(counter.request(prose()[: found.num_characters]).body())

    return with_client(mock, use)


@pytest.mark.parametrize("prompt", ["", []])
@pytest.mark.parametrize("length", [30, 20_000])
def test_a_prompt_is_sized_in_the_servers_own_tokens(prompt, length):
    assert fit(Mock(), prompt, length) == (Method.TOKENIZE, length)
    method, num_tokens = fit(Mock(has_tokenize=False), prompt, length)
    assert method is Method.USAGE and 0.998 * length <= num_tokens <= length


def test_a_server_that_cuts_long_prompts_in_silence_is_found_out():
    with pytest.raises(EndpointError, match="no more than 100 tokens"):
        fit(Mock(has_tokenize=False, counts_up_to=100), "", 1000)
