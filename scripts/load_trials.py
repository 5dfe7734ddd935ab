"""Holds `longwatch load` against what is known: a mock's own records, a simulated queue, another tool and llama.cpp.

The mock runs in this process and the command in another. Each trial exits 1 if it misses its target.
"""

import argparse
import asyncio
import heapq
import json
import os
import random
import resource
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from command import longwatch

sys.path.append(str(Path(__file__).parents[1] / "tests"))
mocks: Any = import_module("mock_endpoint")

_BLOCK_TOKENS = 512


def load(url: str, flags: str, *more: str | Path) -> dict[str, Any]:
    (cell,) = json.loads(longwatch("load", url, *flags.split(), *more, "--format=json").output)["cells"]
    if cell["status"] == "failed":
        sys.exit(cell["reason"])
    return cell


def values(cell: dict[str, Any]) -> dict[str, float]:
    return {name: figure["value"] for name, figure in cell["metrics"].items()}


def trace(options: argparse.Namespace) -> bool:
    """The first 500 requests of a Mooncake trace, as the mock saw them."""
    records = [json.loads(line) for line in options.file.read_text().splitlines()[:500]]
    seen = []

    async def note(request: Any) -> None:
        body = await request.read()
        if len(body) > 2000:  # not one of the probes
            seen.append((asyncio.get_running_loop().time(), body))
            await asyncio.sleep(0.2)  # Counting tokens would hold up the rest of a burst.

    with mocks.Mock(token_gap_s=0.005, tokens_per_message=4, override=note).in_thread() as url:
        load(url, f"--requests 500 --time-scale {options.time_scale} --trace", options.file)
    bodies = [(at, json.loads(body)) for at, body in seen]
    left = [(at, body["max_tokens"], np.array(list(map(hash, mocks.tokenize(body["prompt"]))))) for at, body in bodies]
    prompts, lateness, errors = [], [], []
    for record in records:
        # Those of one burst may overtake each other, so each is taken to be the earliest with the nearest lengths.
        distances = [
            abs(out - record["output_length"]) + abs(len(text) - record["input_length"]) for _, out, text in left
        ]
        at, _, prompt = left.pop(distances.index(min(distances)))
        prompts.append(prompt)
        errors.append(abs(len(prompts[-1]) / record["input_length"] - 1))
        lateness.append(at - record["timestamp"] / 1000 * options.time_scale)
    late_s = np.array(lateness) - min(lateness)
    wrong = sum(
        not 0 <= _common(prompts[i], prompts[j]) - _shared_tokens(records[i], records[j]) <= 3
        for i in range(len(records))
        for j in range(i)
    )
    print(f"{len(seen)} requests; largest error of a length {max(errors):.2%}; {wrong} pairs share a wrong prefix")
    print(f"{np.mean(late_s <= 0.05):.1%} within 50 ms; p50, p99 and worst (ms):", *_ms(late_s, 50, 99, 100))
    return max(errors) <= 0.02 and not wrong and np.mean(late_s <= 0.05) >= 0.99


def _common(first: Any, second: Any) -> int:
    size = min(len(first), len(second))
    return int(np.append(np.asarray(first[:size]) != np.asarray(second[:size]), True).argmax())


def _shared_tokens(first: dict[str, Any], second: dict[str, Any]) -> int:
    blocks = _common(first["hash_ids"], second["hash_ids"])
    return int(min(blocks * _BLOCK_TOKENS, first["input_length"], second["input_length"]))


def _ms(seconds: Any, *percents: int) -> list[str]:
    return [f"{1000 * one:.1f}" for one in np.percentile(seconds, percents)]


def search(options: argparse.Namespace) -> bool:
    """`--request-rate auto` on a mock whose answers take 50 ms to start and 200 ms in all."""
    with mocks.Mock(first_token_s=0.05, token_gap_s=0.05, slots=options.slots).in_thread() as url:
        cell = load(url, f"--context-length 64 --output-tokens 4 --request-rate auto --goodput ttft:{options.ttft}")
    found, simulated = values(cell)["max_request_rate"], _capacity(options.slots, 0.2, options.ttft / 1000 - 0.05)
    print(f"found {found:g} requests/s; simulated {simulated:.3g} ({found / simulated - 1:+.1%})")
    return abs(found / simulated - 1) <= 0.15


def _capacity(slots: int, service_s: float, wait_s: float) -> float:
    """The rate at which 1% of 200,000 Poisson arrivals wait longer."""
    generator = random.Random(1)
    times = list(accumulate(generator.expovariate(1) for _ in range(200_000)))
    low, high = 0.0, slots / service_s
    for _ in range(10):
        rate, free, late = (low + high) / 2, [0.0] * slots, 0
        for arrival in (time / rate for time in times):
            late += free[0] - arrival > wait_s
            heapq.heapreplace(free, max(arrival, free[0]) + service_s)
        low, high = (rate, high) if late <= len(times) / 100 else (low, rate)
    return low


def streams(_: argparse.Namespace) -> bool:
    """256 streams of 30 tokens a second."""
    with mocks.Mock(first_token_s=0.1, token_gap_s=1 / 30).in_thread() as url:
        found = values(load(url, "--context-length 128 --output-tokens 300 --concurrency 256 --repeats 1"))
    share = found["output_throughput"] / (256 * 300 / (0.1 + 299 / 30))
    cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    print(f"{found['output_throughput']:,.0f} tokens/s, {share:.1%} of the mock's; {cpu_s:.1f} s of CPU in all")
    print(*(f"{name} {1000 * value:.1f} ms" for name, value in found.items() if "time" in name), sep="\n")
    return share >= 0.95 and abs(30 * found["time_per_output_token_p99"] - 1) <= 0.05


def memory(options: argparse.Namespace) -> bool:
    """The command's peak memory with a trace, and with one of 100,000 lines made of its copies."""
    records = [json.loads(line) for line in options.file.read_text().splitlines()]
    peaks = []
    with tempfile.TemporaryDirectory() as folder, mocks.Mock(token_gap_s=0).in_thread() as url:
        with (long := Path(folder, "long.jsonl")).open("w") as file:
            for number in range(100_000):
                print(json.dumps(records[number % len(records)] | {"timestamp": number}), file=file)
        whole = "--length-scale 0.01 --output-tokens 2 --max-concurrency 64"
        for name, path, flags in (("as it is", options.file, ""), ("read", long, ""), ("all sent", long, whole)):
            flags = flags or "--requests 20 --time-scale 0.001"
            done = longwatch("load", url, "--trace", path, *flags.split(), exit_codes=(0,))
            peaks.append(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
            print(f"{name}: {peaks[-1]:.0f} MiB, {done.elapsed_s:.1f} s")
    return peaks[1] < 1.25 * peaks[0] and peaks[2] < 256


def peer(options: argparse.Namespace) -> bool:
    """inference-perf's figures and ours, on one mock."""
    config = {
        "load": {"type": "concurrent", "num_workers": 1, "stages": [{"concurrency_level": 4, "num_requests": 48}]},
        "api": {"type": "completion", "streaming": True},
        "tokenizer": {"pretrained_model_name_or_path": options.tokenizer},
        "data": {
            "type": "random",
            **{
                f"{side}_distribution": {"min": count, "max": count, "mean": count, "std_dev": 0, "total_count": 100}
                for side, count in (("input", 128), ("output", 32))
            },
        },
        "report": {"request_lifecycle": {"use_server_output_tokens": True}},
    }
    mock = mocks.Mock(first_token_s=0.3, token_gap_s=0.025, line_end="\n")  # It finds no other end of an event.
    with tempfile.TemporaryDirectory() as folder, mock.in_thread() as url:
        config["server"] = {"type": "vllm", "model_name": "mock", "base_url": url, "ignore_eos": True}
        config["storage"] = {"local_storage": {"path": folder}}
        (path := Path(folder, "config.yaml")).write_text(json.dumps(config))
        subprocess.run([options.program, "--config_file", path], check=True, capture_output=True)
        report = json.loads(Path(folder, "stage_0_lifecycle_metrics.json").read_text())["successes"]
        ours = values(load(url, "--context-length 128 --concurrency 4 --requests 48 --repeats 1"))
    names = {"inter_token_time": "inter_token_latency", "end_to_end_time": "request_latency"}
    theirs = {
        f"{name}_{percent}": report["latency"][names.get(name, name)][statistic]
        for name in ("time_to_first_token", "time_per_output_token", *names)
        for percent, statistic in (("p50", "median"), ("p99", "p99"))
    }
    theirs["request_throughput"] = report["throughput"]["requests_per_sec"]
    theirs["output_throughput"] = report["throughput"]["output_tokens_per_sec"]
    for name, value in theirs.items():
        print(f"{name:28} ours {ours[name]:9.4f}  theirs {value:9.4f}  {ours[name] / value - 1:+.1%}")
    return all(abs(ours[name] / value - 1) <= 0.05 for name, value in theirs.items())


def llama(options: argparse.Namespace) -> bool:
    """llama-server with its prompt cache (A) and without (B), on prompts that share most of their tokens."""
    with ExitStack() as stack:
        urls, pids = [], []
        for setting in ("--cache-prompt", "--no-cache-prompt"):
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            flags = f"--host 127.0.0.1 --port {port} --threads 1 --parallel 1 --ctx-size 1024 --metrics {setting}"
            command, variables = [options.program, "--model", options.gguf, *flags.split()], {"MKL_NUM_THREADS": "1"}
            server = stack.enter_context(
                subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.DEVNULL)
            )
            stack.callback(server.terminate)
            urls.append(f"http://127.0.0.1:{port}")
            pids.append(f"--pid={server.pid}")
        flags = "--wait 60 --context-length 256 --shared-prefix 248 --output-tokens 4 --requests 1 --repeats 8"
        done = longwatch("load", *urls, *pids, *flags.split(), "--param=prompt_cache=on,off")
    print(done.messages, done.output, sep="\n")
    return any(line.startswith("regressed") and "time_to_first_token_p50" in line for line in done.output.splitlines())


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    def add(trial: Callable[[argparse.Namespace], bool], *paths: str, **defaults: Any) -> None:
        command = commands.add_parser(trial.__name__, help=trial.__doc__)
        command.set_defaults(trial=trial)
        for name in paths:
            command.add_argument(name, type=Path)
        for name, default in defaults.items():
            command.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)

    add(trace, "file", time_scale=1.0)
    add(search, slots=8, ttft=200)
    add(streams)
    add(memory, "file")
    add(peer, "program", tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct")
    add(llama, "program", "gguf")
    options = parser.parse_args(arguments)
    return 0 if options.trial(options) else 1


if __name__ == "__main__":
    sys.exit(main())
