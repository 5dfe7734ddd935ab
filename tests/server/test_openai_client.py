"""The official client against a real server, held against the engine in this process."""

import http.client
import json
import socket
from pathlib import Path
from urllib.parse import urlsplit

import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from served import serve

from longwatch import LLM, SamplingParams

# The client has deprecated /v1/completions, which load generators still use.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
KEY, MODEL = "sk-a-key-for-these-tests", "acme/tiny"
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüß dich 👋"}]
GREEDY = {"model": MODEL, "temperature": 0}


@pytest.fixture(scope="module")
def server():
    flags = f"--served_model_name {MODEL} --max_model_len 256 --kv-cache-dtype fp8 --max-body-bytes 500000"
    with serve(flags, environment={"LONGWATCH_API_KEY": KEY}) as running:
        yield running
        log = running.log.read_text()
    assert KEY not in log and "Traceback" not in log


@pytest.fixture(scope="module")
def client(server):
    http_client = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0, http_client=http_client) as opened:
        yield opened


@pytest.fixture(scope="module")
def llm():
    return LLM("builtin:tiny", max_model_len=256, kv_cache_dtype="fp8", verbose=False)


def alone(llm, prompt, **settings):
    return llm.generate(prompt, SamplingParams(**{"temperature": 0, **settings}))[0].outputs[0]


def send(server, body, path="/v1/completions", method="POST", **headers):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=120)
    connection.request(method, path, body, {"Authorization": f"Bearer {KEY}", "Connection": "close", **headers})
    with connection.getresponse() as response:
        return response.status, response.read()


def test_a_completion_is_the_engines_answer_streamed_or_not(client, llm):
    expected = alone(llm, "Once upon a time", max_tokens=40)
    whole = client.completions.create(prompt="Once upon a time", max_tokens=40, **GREEDY)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (expected.text, expected.finish_reason)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (16, len(expected.token_ids))
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.completions.create(prompt="Once upon a time", max_tokens=40, **GREEDY, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text
    reasons = [chunk.choices[0].finish_reason for chunk in chunks]
    assert reasons == [None] * (len(expected.token_ids) - 1) + [expected.finish_reason]
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens


def test_a_chat_is_the_engines_answer_streamed_or_not(client, llm):
    (expected,) = llm.chat(MESSAGES, SamplingParams(temperature=0, max_tokens=24))
    whole = client.chat.completions.create(messages=MESSAGES, max_completion_tokens=24, **GREEDY)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    with client.chat.completions.stream(messages=MESSAGES, max_tokens=24, **GREEDY) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    for message in (whole.choices[0].message, streamed.choices[0].message):
        assert (message.role, message.content) == ("assistant", expected.outputs[0].text)
    assert whole.usage.prompt_tokens == len(expected.prompt_token_ids)


def test_an_answer_can_be_sent_back_whole_and_its_history_hits_the_cache(client):
    first = client.chat.completions.create(messages=MESSAGES, max_tokens=4, **GREEDY)
    history = [*MESSAGES, first.choices[0].message.model_dump(), {"role": "user", "content": "More."}]
    second = client.chat.completions.create(messages=history, max_tokens=4, **GREEDY)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens // 16 * 16 > 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_answer_and_is_never_shown(client, llm, stream):
    text = alone(llm, "Stop", max_tokens=60, ignore_eos=True).text
    stop = next(text[n : n + 2] for n in range(5, len(text)) if text[n : n + 2].isascii())
    settings = {"max_tokens": 60, "stop": ["never", stop], "extra_body": {"ignore_eos": True}}
    result = client.completions.create(prompt="Stop", stream=stream, **settings, **GREEDY)
    choices = [chunk.choices[0] for chunk in result] if stream else result.choices
    assert "".join(choice.text for choice in choices) == text[: text.index(stop)]
    assert choices[-1].finish_reason == "stop"


def test_ignore_eos_goes_on_past_the_end_token(client, llm):
    outputs = llm.generate(["End"] * 32, [SamplingParams(seed=seed, max_tokens=30) for seed in range(32)])
    seed = next(seed for seed, output in enumerate(outputs) if output.outputs[0].finish_reason == "stop")
    ended, whole = (
        client.completions.create(model=MODEL, prompt="End", seed=seed, max_tokens=40, extra_body={"ignore_eos": flag})
        for flag in (False, True)
    )
    assert (ended.choices[0].finish_reason, ended.choices[0].text) == ("stop", outputs[seed].outputs[0].text)
    assert (whole.choices[0].finish_reason, whole.usage.completion_tokens) == ("length", 40)


def test_each_prompt_of_a_list_gets_n_seeded_choices(client, llm):
    prompts, settings = [[1, 2, 3], [200, 7]], {"temperature": 0.9, "top_p": 0.9, "max_tokens": 8}
    result = client.completions.create(model=MODEL, prompt=prompts, n=2, seed=5, **settings)
    expected = [alone(llm, {"prompt_token_ids": ids}, seed=seed, **settings) for ids in prompts for seed in (5, 6)]
    assert [(choice.index, choice.text) for choice in result.choices] == list(enumerate(e.text for e in expected))
    assert len({answer.text for answer in expected}) == 4 and result.usage.prompt_tokens == 5


def test_log_probabilities_are_the_engines(client, llm):
    expected = alone(llm, "Odds", max_tokens=5, logprobs=3)
    result = client.completions.create(prompt="Odds", max_tokens=5, logprobs=3, **GREEDY).choices[0].logprobs
    chosen = [entries[token] for entries, token in zip(expected.logprobs, expected.token_ids, strict=True)]
    assert result.token_logprobs == pytest.approx([entry.logprob for entry in chosen], abs=1e-4)
    assert result.tokens == [entry.decoded_token for entry in chosen] and "".join(result.tokens) == expected.text
    assert result.text_offset == [len("".join(result.tokens[:count])) for count in range(5)]
    assert [max(best.values()) for best in result.top_logprobs] == result.token_logprobs

    expected = llm.chat(MESSAGES, SamplingParams(temperature=2, seed=1, max_tokens=5, logprobs=2))[0].outputs[0]
    settings = {"temperature": 2, "seed": 1, "max_tokens": 5, "logprobs": True, "top_logprobs": 2}
    content = client.chat.completions.create(model=MODEL, messages=MESSAGES, **settings).choices[0].logprobs.content
    for item, entries, token in zip(content, expected.logprobs, expected.token_ids, strict=True):
        best = [entry.logprob for rank in (1, 2) for entry in entries.values() if entry.rank == rank]
        assert [item.logprob, *(top.logprob for top in item.top_logprobs)] == pytest.approx(
            [entries[token].logprob, *best], abs=1e-4
        )
        assert item.token == entries[token].decoded_token
        assert item.bytes == (None if "\ufffd" in item.token else list(item.token.encode()))


def test_the_model_is_listed_and_another_is_not_found(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [(MODEL, 256)]
    assert client.models.retrieve(MODEL).id == MODEL
    with pytest.raises(openai.NotFoundError, match=f"'gpt-4' is not served here: ask for '{MODEL}'"):
        client.chat.completions.create(model="gpt-4", messages=MESSAGES)


@pytest.mark.parametrize("stream", [False, True])
def test_too_long_a_history_is_refused_with_both_lengths(client, stream):
    with pytest.raises(openai.BadRequestError, match="length is 256 tokens, but the request has 200019 tokens") as info:
        client.chat.completions.create(
            model=MODEL, messages=[{"role": "user", "content": "x" * 200_000}], stream=stream
        )
    assert info.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match=r"256 tokens.* 250 tokens and asks for 7 more"):
        client.completions.create(model=MODEL, prompt="x" * 250, max_tokens=7, stream=stream)


@pytest.mark.parametrize("max_tokens", [6, None])
def test_an_answer_may_fill_the_context_exactly(client, max_tokens):
    settings = {"max_tokens": max_tokens, "extra_body": {"ignore_eos": True}}
    assert client.completions.create(prompt="x" * 250, **settings, **GREEDY).usage.total_tokens == 256


def test_the_key_guards_the_api_but_not_health_or_metrics(server, client):
    stranger = client.with_options(api_key=KEY[:-1])
    for call in (stranger.models.list, lambda: stranger.completions.create(model=MODEL, prompt="x")):
        with pytest.raises(openai.AuthenticationError):
            call()
    assert send(server, None, f"/v1/models/{MODEL}", "GET", Authorization="Bearer ü")[0] == 401
    assert [send(server, None, path, "GET", Authorization="")[0] for path in ("/health", "/metrics")] == [200, 200]


@pytest.mark.parametrize(
    ("body", "options", "status", "words"),
    [
        (b'{"prompt": ', {}, 400, "JSON"),
        (b'{"prompt": [1, 258]}', {}, 400, "outside the model's vocabulary"),
        (b'{"prompt": [1, 99999999999999999999999]}', {}, 400, "prompt"),
        (b'{"prompt": ["fine", ""]}', {}, 400, "empty"),
        (b" " * 4_000_000, {}, 413, "500000 bytes"),
        ([b" " * 100_000] * 40, {}, 413, "500000 bytes"),
        (b"{}", {"path": "/v1/embeddings"}, 404, "/v1/completions"),
        (None, {"method": "GET"}, 405, "POST"),
        (b'{"prompt": "x"}', {"Origin": "null", "Content-Type": "text/plain"}, 415, "application/json"),
    ],
    ids=["json", "token", "huge token", "empty", "large", "large and chunked", "route", "method", "form"],
)
def test_a_bad_request_gets_an_error_in_openais_shape(server, body, options, status, words):
    actual, content = send(server, body, **options)
    error = json.loads(content)["error"]
    assert actual == status and words in error["message"] and error.keys() == {"message", "type", "param", "code"}


def test_a_client_that_leaves_in_mid_upload_disturbs_nothing(server):
    address = urlsplit(server.url)
    with socket.create_connection((address.hostname, address.port)) as connection:
        head = (
            f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: 99\r\n\r\n{{"
        )
        connection.sendall(head.encode())
    assert send(server, b'{"prompt": "x", "max_tokens": 1}')[0] == 200


def test_the_metrics_count_what_was_served(server, client):
    def read():
        families = text_string_to_metric_families(server.get("/metrics"))
        samples = (sample for family in families for sample in family.samples)
        return {sample.name + sample.labels.get("finished_reason", ""): sample.value for sample in samples}

    before = read()
    for _ in range(2):
        client.completions.create(prompt="m" * 40, max_tokens=5, extra_body={"ignore_eos": True}, **GREEDY)
    after = read()
    expected = {
        "prompt_tokens_total": 80,
        "prefix_cache_hits_total": 32,
        "generation_tokens_total": 10,
        "request_generation_tokens_sum": 10,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "request_success_totallength": 2,
        "request_success_totalabort": 0,
    }
    assert {name: after[f"longwatch_{name}"] - before[f"longwatch_{name}"] for name in expected} == expected


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
def test_the_api_process_binds_loopback_and_leaves_torch_to_the_worker(server):
    def has_torch(process):
        return "libtorch" in Path(f"/proc/{process.pid}/maps").read_text()

    assert server.url.startswith("http://127.0.0.1:")
    assert has_torch(server.worker()) and not has_torch(psutil.Process(server.process.pid))
