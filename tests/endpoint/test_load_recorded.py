"""Datasets and traces: how they are read, and what reaches the server."""

import asyncio
import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from aiohttp import web
from load_commands import load
from mock_endpoint import Mock, prompt_tokens, tokenize
from virtual_load import measure, values

from longwatch.measure.load.plan import LoadCell
from longwatch.measure.load.recorded import file
from longwatch.measure.load.recorded.dataset import Dataset
from longwatch.measure.load.recorded.trace import Trace
from longwatch.results.store import Store

IN_TURN, REPLAY = LoadCell(None, concurrency=1), LoadCell(None, time_scale=1)
TRACE = [
    {"timestamp": 5000, "input_length": 1300, "output_length": 40, "hash_ids": [0, 1, 2]},
    {"timestamp": 5400, "input_length": 2000, "output_length": 24, "hash_ids": [0, 1, 3, 4]},
    {"timestamp": 6000, "input_length": 600, "output_length": 32, "hash_ids": [0, 5]},
    {"timestamp": 9000, "input_length": 200, "output_length": 16, "hash_ids": [6]},
]
PRODUCTION_TRACE = Path(__file__).resolve().parents[3] / "shared/data/traces/conversation.jsonl"


def lines(records):
    return "".join(f"{json.dumps(record, ensure_ascii=False)}\n" for record in records)


def saved(content, name="requests.jsonl"):
    content = lines(content) if isinstance(content, list) else content
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(name)


def sent(mock, recorded, cell=IN_TURN, **settings):
    return measure(mock, cell, recorded=recorded, **{"num_requests": None, "num_repeats": 1} | settings)


def untagged(text):
    return text.partition("\n")[2]


def user(text):
    return {"role": "user", "content": text}


def test_prompts_and_chats_go_to_their_routes_with_their_own_lengths():
    system, answer = {"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "x" * 40}
    records = [
        {"prompt": "Où est la gare?", "output_tokens": 9},
        {"messages": [system, user("One"), answer, user("Two"), answer]},
        {"body": {"messages": [user("Three")], "tools": [{"type": "function"}]}},
    ]
    mock = Mock()
    assert not sent(mock, Dataset.read(saved(records), None)).failure
    first, second, third = mock.measured
    assert (untagged(first["prompt"]), first["max_tokens"]) == ("Où est la gare?", 9)
    assert (untagged(second["messages"][0]["content"]), second["max_tokens"]) == ("Be brief.", 10)
    assert second["messages"][1:] == [user("One"), answer, user("Two")]
    assert (third["max_tokens"], third["tools"], "tools" in second) == (6, [{"type": "function"}], False)


def test_sharegpts_conversations_start_and_end_with_the_user(monkeypatch):
    def conversation(*speakers):
        return {"id": "a", "conversations": [{"from": one, "value": f"{one} talks a bit \ud83d"} for one in speakers]}

    monkeypatch.setattr(file, "_CHUNK_CHARACTERS", 7)
    records = [conversation(), conversation("gpt", "human", "bing", "gpt", "human", "gpt"), conversation("gpt")]
    dataset, mock = Dataset.read(saved(json.dumps(records, indent=2), "sharegpt.json"), None), Mock()
    sent(mock, dataset, num_requests=1)
    assert (len(dataset), dataset.num_skipped) == (1, 2)
    assert [one["role"] for one in mock.measured[0]["messages"]] == ["user", "assistant", "user"]
    assert mock.measured[0]["messages"][-1]["content"] == "human talks a bit ?"


@pytest.mark.parametrize("kind", [Dataset, Trace])
def test_a_repeat_finds_in_the_cache_only_what_its_own_requests_share(kind):
    records = TRACE if kind is Trace else [{"prompt": "manual " * 400 + f"page {n} " * 200} for n in range(2)]
    mock, recorded = Mock(has_cache=True, has_metrics=True), kind.read(saved(records), None)
    # A second run, two repeats, and twice round the file in each.
    for _ in range(2):
        result = sent(mock, recorded, num_repeats=2, num_requests=2 * len(records))
        expected = 100 * (1024 + 512) / 4100 if kind is Trace else 100 * 400 / 1610
        assert result.figures()["server.cache_hit_rate"].samples == pytest.approx([expected] * 2)


@pytest.mark.parametrize(("time_scale", "length_scale", "chat"), [(1, 1, False), (2.5, 0.25, False), (0.5, 1, True)])
def test_a_trace_arrives_with_its_times_lengths_and_shared_prefixes(time_scale, length_scale, chat):
    mock = Mock(first_token_s=2)
    trace = Trace.read(saved([TRACE[1], TRACE[0], *TRACE[2:]]), None, length_scale)
    assert not sent(mock, trace, LoadCell(None, time_scale=time_scale), chat=chat).failure
    assert np.diff(mock.arrivals) == pytest.approx(np.array([0.4, 0.6, 3]) * time_scale)
    lengths = [(prompt_tokens(body), body["max_tokens"]) for body in mock.measured]
    assert lengths == [(one["input_length"] * length_scale, one["output_length"] * length_scale) for one in TRACE]
    first, *others = (tokenize(body.get("prompt") or body["messages"][0]["content"]) for body in mock.measured)
    # The first words of two blocks may agree by chance.
    shared = [[a == b for a, b in zip(first, other, strict=False)].index(False) for other in others]
    assert shared == pytest.approx([1024 * length_scale + 1, 512 * length_scale + 1, 1], abs=2)


@pytest.mark.parametrize("kind", [Dataset, Trace])
def test_a_servers_first_decode_is_not_timed(kind):
    async def compile_once(request):
        if request.path == "/v1/completions" and (await request.json())["max_tokens"] > 1 and delays_s:
            await asyncio.sleep(delays_s.pop())

    delays_s, recorded = [3], kind.read(saved(TRACE if kind is Trace else [{"prompt": "Hello"}]), None)
    result = sent(Mock(first_token_s=0.1, override=compile_once), recorded)
    assert values(result)["time_to_first_token_p99"] == pytest.approx(0.1) and not delays_s


@pytest.mark.skipif(not PRODUCTION_TRACE.exists(), reason="needs Mooncake's trace in ../shared")
def test_mooncakes_own_trace_is_read_whole():
    trace = Trace.read(PRODUCTION_TRACE, 500)
    assert (trace.num_requests, len(trace), trace.times_s[-1], trace.mean_rate(1)) == (2000, 500, 165, 3.02)


def test_a_trace_is_sized_for_a_server_whose_tokens_are_bytes(monkeypatch):
    monkeypatch.setattr("mock_endpoint.tokenize", list)
    mock = Mock()
    sent(mock, Trace.read(saved(TRACE), None), REPLAY)
    assert [len(body["prompt"]) for body in mock.measured] == pytest.approx([1300, 2000, 600, 200], abs=2)


def test_a_server_that_cuts_a_traces_prompts_in_silence_fails_the_cell():
    assert "2 truncated" in sent(Mock(counts_up_to=1024), Trace.read(saved(TRACE), None), REPLAY).failure


def test_a_dataset_that_the_server_refuses_for_its_length_gets_a_hint(capsys):
    assert load(Mock(max_length=200), f"--dataset {saved([{'prompt': 'word ' * 300}])}") == 1
    assert "--length-scale" in capsys.readouterr().out
    assert load(Mock(max_length=200), "--dataset requests.jsonl --length-scale 0.5 --repeats 1 --output-tokens 3") == 0


def test_each_band_of_context_length_has_its_own_figures():
    result = sent(Mock(first_token_s=0, prompt_token_s=0.001), Trace.read(saved(TRACE), None), REPLAY)
    first_token = {band: values(result, band)["time_to_first_token_p50"] for band in (None, *result.bands)}
    assert first_token == pytest.approx({None: 0.95, 256: 0.2, 1024: 0.6, 4096: 1.65})


@pytest.mark.parametrize("kind", [Dataset, Trace])
def test_the_content_identifies_the_traffic_however_it_is_saved(kind):
    records = TRACE if kind is Trace else [{"prompt": "é\u2028"}, {"messages": [user("Two")]}]
    text = lines(records)
    forms = {
        "windows.jsonl": text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        "powershell.jsonl": text.encode("utf-16"),
        "list.json": json.dumps(records, indent=1, sort_keys=True),
        "small.jsonl.gz": gzip.compress(text.encode()),
        "gzipped.jsonl": gzip.compress(text.encode()),
        "pandas.jsonl": text.replace("1300", "1300.0").replace("[6]", '["6"]'),
    }
    digest = kind.read(saved(text), None).digest
    assert {name: kind.read(saved(form, name), None).digest for name, form in forms.items()} == dict.fromkeys(
        forms, digest
    )
    assert kind.read(saved(text.replace("Two", "Too").replace("[6]", "[0]")), None).digest != digest


def test_stored_series_follow_the_content_and_the_scales_but_not_the_name(capsys):
    runs = [(TRACE, "a", "1"), (TRACE, "b", "1"), (TRACE[:3], "a", "1"), (TRACE, "a", "0.5")]
    for records, name, scale in runs:
        flags = f"--trace {saved(records, name)} --time-scale 0.001 --length-scale {scale} --project p --commit 1"
        assert load(Mock(token_gap_s=0), flags) == 0
    assert "1,025–4,096" in capsys.readouterr().out
    assert sum(one.name == "request_throughput" for one in Store.open().series.values()) == 3


@pytest.mark.parametrize(
    ("flag", "bad", "cause"),
    [
        ("dataset", '{"prompt": "cut', "not valid JSON"),
        ("dataset", '{"prompt": "no brace"', "not valid JSON"),
        ("dataset", "Just a prompt", "not a JSON object"),
        ("dataset", '{"question": "Why?"}', "no text to send"),
        ("dataset", '{"prompt": 5}', "`prompt`"),
        ("dataset", '{"prompt": "a", "max_tokens": 0}', "`max_tokens`"),
        ("dataset", '{"messages": [{"content": "a"}]}', "`role`"),
        ("dataset", '{"conversations": [{"from": "hooman", "value": "a"}]}', "and not 'hooman'"),
        ("dataset", '{"messages": []}', "none from the user"),
        ("dataset", '{"prompt": "caf\udce9"}', "not UTF-8"),
        ("dataset", json.dumps(TRACE[0]), "--trace"),
        ("trace", '{"prompt": "a"}', "--dataset"),
        ("trace", '{"timestamp": 0, "input_length": 5}', "`output_length`"),
        ("trace", '{"timestamp": NaN, "input_length": 5, "output_length": 1}', "`timestamp`"),
        ("trace", '{"timestamp": 0, "input_length": -5, "output_length": 1}', "`input_length`"),
        ("trace", '{"timestamp": 0, "input_length": 32, "output_length": 1, "hash_ids": [1, 2]}', "`hash_ids` has 2"),
    ],
)
def test_a_bad_line_is_named_before_anything_is_sent(capsys, flag, bad, cause):
    good = lines(TRACE[:2] if flag == "trace" else [{"prompt": "Hello"}] * 2)
    mock, path = Mock(), saved(f"{good}\n{bad}\n{good}".encode(errors="surrogateescape"))
    assert load(mock, f"--{flag} {path} --requests 1") == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert "requests.jsonl, line 4: " in message and cause in message
    assert mock.authorizations == []


@pytest.mark.parametrize(("content", "cause"), [("\n", "has no requests"), ('[{"prompt": "a"},', "cut short")])
def test_an_empty_or_cut_file_is_refused(capsys, content, cause):
    assert load(Mock(), f"--dataset {saved(content)}") == 2
    assert cause in capsys.readouterr().err


def test_a_trace_that_is_too_long_for_the_server_gets_a_scale_that_fits(capsys):
    async def listing(request):
        models = {"data": [{"id": "mock", "max_model_len": 256}]}
        return web.json_response(models) if request.path == "/v1/models" else None

    flags = f"--trace {saved(TRACE)} --time-scale 0.001"
    assert load(Mock(override=listing), flags) == 2
    advice = capsys.readouterr().err.rpartition("; pass ")[2]
    assert load(Mock(override=listing, max_length=256), f"{flags} {advice}") == 0
