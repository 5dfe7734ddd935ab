"""What a server says of itself, in /metrics and through NVML, and how that explains a regression."""

import json
import os
from types import SimpleNamespace

import pynvml
import pytest
from aiohttp import web
from load_commands import SMALL, compared, load
from mock_endpoint import Mock
from virtual_load import measure, values

from longwatch.cli import main
from longwatch.measure.load.plan import LoadCell
from longwatch.measure.load.server_metrics import parse_scrape
from longwatch.measure.machine import server_machine
from longwatch.measure.recording import Recorder
from longwatch.measure.target import Target
from longwatch.results.goals import Goals
from longwatch.server.metrics import Metrics

# Each is the page after n requests of 64 tokens, a quarter of them cached.
PAGES = {
    "vLLM": lambda n: (
        f"""
        # TYPE vllm:prefix_cache_hits_total counter
        vllm:prefix_cache_hits_total{{engine="0",model_name="a }} b"}} {900 + 6 * n}
        vllm:prefix_cache_hits_total{{engine="1"}} {10 * n}
        vllm:gpu_prefix_cache_hits_total {900 + 16 * n}
        vllm:prefix_cache_hits_created 1.7e9
        vllm:prefix_cache_queries_total {1000 + 64 * n}
        vllm:kv_cache_usage_perc{{engine="0"}} 0.4
        vllm:kv_cache_usage_perc{{engine="1"}} 0.3
        vllm:num_preemptions_total {7 + n}
        vllm:num_requests_waiting 3
        vllm:num_requests_waiting_by_reason{{reason="capacity"}} 3
        vllm:num_requests_waiting{{broken
        vllm:request_queue_time_seconds_sum {5 + 0.5 * n}
        vllm:request_queue_time_seconds_count {1 + n}"""
    ),
    "SGLang": lambda n: (
        f"""
        sglang:cached_tokens_total{{cache_source="device"}} {16 * n}
        sglang:prompt_tokens_total {64 * n}
        sglang:cache_hit_rate 0.0
        sglang_token_usage{{tp_rank="0"}} 0.4
        sglang:num_retracted_requests_total {n}
        sglang:num_queue_reqs{{tp_rank="0"}} 3
        sglang:num_queue_reqs{{tp_rank="1"}} 3
        sglang:queue_time_seconds_sum {0.5 * n}
        sglang:queue_time_seconds_count {n}"""
    ),
    "llama.cpp": lambda n: (
        f"""
        llamacpp:prompt_tokens_total {48 * n}
        llamacpp:prompt_tokens_cached_total {16 * n}
        llamacpp:kv_cache_usage_ratio NaN
        llamacpp:requests_deferred 3"""
    ),
}


@pytest.mark.parametrize("server", PAGES)
def test_each_servers_names_give_the_same_figures(server):
    async def page(request):
        text = "\n".join(map(str.strip, PAGES[server](len(mock.measured)).splitlines()))
        return web.Response(text=text) if request.path == "/metrics" else None

    mock = Mock(first_token_s=0.2, has_metrics=True, override=page)
    found = {name[7:]: value for name, value in values(measure(mock)).items() if name.startswith("server.")}
    more = {} if server == "llama.cpp" else {"kv_cache_usage": 40, "preemptions": 4, "queue_time": 0.5}
    assert found == pytest.approx({"cache_hit_rate": 25, "queue_length": 3, **more})


def test_our_own_server_has_every_figure():
    found = parse_scrape(Metrics("model").render(None, 2).decode())
    assert found == dict.fromkeys(("hits", "queries", "kv_usage", "preemptions", "queue_sum", "queue_count"), 0) | {
        "waiting": 2
    }


def test_a_lost_cache_explains_the_regression_and_raises_no_alarm_itself(capsys):
    recorder = Recorder(None, "load", server_machine("box", is_local=False))
    for commit, has_cache in (("1", True), ("2", False)):
        mock = Mock(prompt_token_s=0.001, has_cache=has_cache, has_metrics=True)
        result = measure(mock, LoadCell(200, concurrency=1), shared_prefix=160, goals=Goals.parse("ttft:100"))
        with recorder.recording(Target.named("p", commit, None, None)) as recording:
            recording.add(result.measurements)
    code, rows = compared(capsys, "1", "2")
    assert code == 1 and not any(name.startswith("server.") for name in rows)
    for name in ("time_to_first_token_p50", "request_goodput"):
        assert rows[name]["explanation"]["summary"] == "cache hit rate 80% → 0%"
    main(["regressions"])
    assert "cache hit rate 80% → 0%" in capsys.readouterr().out


def test_a_metrics_page_elsewhere_is_read_without_the_key_and_must_be_usable(capsys, monkeypatch):
    monkeypatch.setenv("LONGWATCH_API_KEY", "sk-secret")
    exporter, server = Mock(has_metrics=True), Mock(has_metrics=True)
    with exporter.in_thread() as url:
        assert load(Mock(), f"{SMALL} --repeats 1 --metrics-url {url}") == 0
        assert "reading its metrics" in capsys.readouterr().err and set(exporter.authorizations) == {None}
        assert load(Mock(), f"{SMALL} --metrics-url {url}/v1/models") == 2
        assert "--metrics-url cannot be used: it has no figures" in capsys.readouterr().err
    assert load(server, f"{SMALL} --repeats 1 --metrics-url none") == 0
    assert "metrics" not in capsys.readouterr().err


def test_gpu_memory_is_that_of_the_servers_processes_on_all_gpus(capsys, monkeypatch):
    users = [[(os.getpid(), 2**30), (0, 2**33)], [(os.getpid(), 2**29)], [(os.getpid(), None)]]
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", users.__len__)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", users.__getitem__)
    listing = lambda gpu: [SimpleNamespace(pid=pid, usedGpuMemory=used) for pid, used in gpu]  # noqa: E731
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", listing)
    assert load(Mock(), f"{SMALL} --repeats 1 --pid {os.getpid()} --format json") == 0
    assert json.loads(capsys.readouterr().out)["cells"][0]["metrics"]["peak_gpu_memory"]["value"] == 1.5 * 2**30
