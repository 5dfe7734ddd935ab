"""What `gpu_check.py` runs, the most telling first. It needs only what a GPU host usually has."""

import gc
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch
from xml.etree import ElementTree

import torch

from longwatch import LLM, SamplingParams
from longwatch.benchmarks.suite import Bench, Unsupported, WrongOutput
from longwatch.benchmarks.suites import SUITES
from longwatch.benchmarks.workloads import kernel_attention
from longwatch.benchmarks.workloads.device import clock_s
from longwatch.benchmarks.workloads.llama_shape import LLAMA_3_8B, model_folder
from longwatch.engine.errors import EngineError
from longwatch.kernels.triton import decode, prefill
from longwatch.kernels.triton.plan import Tiling

Samples = Mapping[str, Sequence[float]]
OutOfMemoryError = torch.OutOfMemoryError

_ROOT = Path(__file__).resolve().parents[1]
TESTS = [str(_ROOT / "tests" / name) for name in ("triton_backend", "kernels/test_expert_kernels.py")]
REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if REHEARSAL else "cuda")
ONE_SEQUENCE: dict[str, Any] = {"batch_size": 1, "enforce_eager": False, "quantization": "none"}
_TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
_MODEL = LLAMA_3_8B | _TINY if REHEARSAL else LLAMA_3_8B
# Dummy weights attend evenly, so `sparse` finds nothing to skip. A fixed budget costs the same with any weights.
_BUDGET = {"columns": 4, "diagonals": 2, "tile": 16, "window": 16, "sinks": 2, "min_length": 16, "spans": 1}
_BUDGET = _BUDGET if REHEARSAL else {"columns": 1024, "diagonals": 164}
_NUM_SAMPLES, _DECODE_STEPS = (1, 2) if REHEARSAL else (3, 32)
_WARM_UP_TOKENS = 16 if REHEARSAL else 2**14  # reach every kernel
_ONE_SAMPLE_FROM = 2**17
_TILINGS = {
    "kernel_prefill": [Tiling(128, 128, 8, 1), Tiling(64, 64, 4, 2), Tiling(128, 64, 8, 1)],
    "kernel_decode": [Tiling(16, 128, 4, 2), Tiling(16, 64, 2, 2), Tiling(16, 128, 8, 1)],
}


@dataclass(frozen=True)
class Row:
    name: str
    params: Mapping[str, Any]
    units: Mapping[str, str]  # of each metric
    run: Callable[[], Samples]
    limit_s: float = 90

    @property
    def label(self) -> str:
        return f"{self.name}({', '.join(f'{name}={value}' for name, value in self.params.items())})"


@dataclass(frozen=True)
class Host:
    name: str
    packages: Mapping[str, str]


def describe_host() -> Host | None:
    if not REHEARSAL and not torch.cuda.is_available():
        return None
    packages = {name: metadata.version(name) for name in ("torch", "triton", "transformers") if find_spec(name)}
    return Host("Triton's interpreter" if REHEARSAL else torch.cuda.get_device_name(), packages)


def all_rows() -> Iterator[Row]:
    def row(run: Callable[..., Samples], units: Mapping[str, str], limit_s: float = 90, **params: Any) -> Row:
        return Row(run.__name__.removeprefix("time_"), params, units, partial(run, **params), limit_s)

    def kernel_row(suite: str, tiling: Tiling | None = None, **params: Any) -> Row:
        units, run = {one.name: one.unit for one in SUITES[suite].metrics}, partial(time_kernel, suite, params, tiling)
        return Row(f"{suite}_tiling", params | vars(tiling), units, run) if tiling else Row(suite, params, units, run)

    first_token, each_token = {"time_to_first_token": "seconds"}, {"time_per_output_token": "seconds"}
    ours = partial(row, time_prefill, first_token | {"density": "fraction"})
    dense: dict[str, Any] = {"attn_type": "dense", "kv_cache_dtype": "auto", "quantization": "none", "offload": False}
    int4: dict[str, Any] = dense | {"quantization": "int4"}
    sparse: dict[str, Any] = dense | {"attn_type": "minference", "kv_cache_dtype": "fp8"}

    yield row(tests, {"passed": "count"}, 360 if REHEARSAL else 150)
    yield row(memory, {"byte_rate": "bytes/s"})
    for power in (15, 17, 13, 11):
        yield kernel_row("kernel_prefill", context_length=_length(power))
    batch_size = 2 if REHEARSAL else 16
    for power, size in ((15, batch_size), (15, 1), (10, batch_size)):
        yield kernel_row("kernel_decode", context_length=_length(power), batch_size=size)
    for change in ({}, {"enforce_eager": True}, {"quantization": "int4"}, {"batch_size": batch_size}):
        yield row(time_decode, each_token, context_length=_length(11), **ONE_SEQUENCE | change)
    for size in (1, batch_size):
        yield row(time_transformers_decode, each_token, context_length=_length(11), batch_size=size)
    for power in (13, 15, 17):
        yield from (ours(context_length=_length(power), **settings) for settings in (dense, sparse))
        yield row(time_transformers_prefill, first_token, context_length=_length(power))
    yield ours(context_length=_length(13), **int4)
    yield ours(180, context_length=_length(20), **sparse | {"offload": True})
    for tiling in _TILINGS["kernel_prefill"]:
        yield kernel_row("kernel_prefill", tiling, context_length=_length(15))
    for tiling in _TILINGS["kernel_decode"]:
        yield kernel_row("kernel_decode", tiling, context_length=_length(15), batch_size=batch_size)


def _length(power: int) -> int:
    return 8 * (power - 9) if REHEARSAL else 2**power


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def tests() -> Samples:
    """On a card, most of their time goes into compiling, so they run side by side."""
    options = ["-m", "not gpu and not slow", "-k", "[cpu or [triton"] if REHEARSAL else ["-m", "gpu"]
    if find_spec("xdist") and not REHEARSAL:
        options += ["--numprocesses", str(min(len(os.sched_getaffinity(0)), 12))]
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pytest", "-q", "-rfE", "--tb=short", "-p", "no:cacheprovider", *options]
        report = Path(folder, "report.xml")
        code = subprocess.call([*command, f"--junitxml={report}", *TESTS], cwd=_ROOT)
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    failed = [case.attrib["name"] for case in cases if {"failure", "error"} & {part.tag for part in case}]
    num_passed = sum(case.find("skipped") is None for case in cases) - len(failed)
    if code or not num_passed:
        raise WrongOutput(f"pytest exited with {code}; {num_passed} passed, and {len(failed)} failed: {failed}")
    return {"passed": [num_passed]}


def memory() -> Samples:
    return {"byte_rate": [kernel_attention.memory_bytes_per_s(DEVICE)]}


def time_kernel(suite: str, params: Mapping[str, Any], tiling: Tiling | None) -> Samples:
    from triton.runtime.errors import OutOfResources

    measure, module, name = {
        "kernel_prefill": (kernel_attention.measure_prefill, prefill, "prefill_tiling"),
        "kernel_decode": (kernel_attention.measure_decode, decode, "group_tiling"),
    }[suite]
    with patch.object(module, name, (lambda *_: tiling) if tiling else getattr(module, name)):
        try:
            readings = measure({**params, "kv_cache_dtype": "fp8", "backend": "triton"}, Bench(_NUM_SAMPLES))
        except OutOfResources as error:
            if tiling:
                raise Unsupported(str(error)) from None
            raise
    return {metric: reading.samples for metric, reading in readings.items()}


def time_prefill(context_length: int, attn_type: str, offload: bool, **settings: Any) -> Samples:
    pool = {"num_kv_blocks": context_length // 16 + 1}
    if offload:  # the pool takes what the card has, and the rest overflows
        pool = {"num_kv_blocks": 2, "offload_window": 32} if REHEARSAL else {"offload_window": 2**16}
    settings |= {"attn_type": attn_type, "sparse_config": _BUDGET, "kv_cache_cpu": offload, **pool}
    llm = _engine(context_length + 1, **settings)

    def run(length: int) -> None:
        _add_requests(llm, 1, length, 1)
        while llm.has_unfinished_requests():
            _step(llm)

    run(min(context_length, _WARM_UP_TOKENS))
    before, times_s = llm.stats(), _times_s(partial(run, context_length), context_length)
    after = llm.stats()
    density = (after.attention_pairs - before.attention_pairs) / (after.causal_pairs - before.causal_pairs)
    return {"time_to_first_token": times_s, "density": [density]}


def time_decode(context_length: int, batch_size: int, **settings: Any) -> Samples:
    length = context_length + (_NUM_SAMPLES + 2) * _DECODE_STEPS + batch_size
    llm = _engine(length, num_kv_blocks=batch_size * (length // 16 + 1), **settings)
    _add_requests(llm, batch_size, context_length, length - context_length)
    while _step(llm) < batch_size:
        pass
    return _time_steps(lambda: _step(llm))


def time_transformers_prefill(context_length: int) -> Samples:
    forward = _transformers()
    forward(_tokens(1, min(context_length, _WARM_UP_TOKENS)).to(DEVICE))
    tokens = _tokens(1, context_length).to(DEVICE)
    return {"time_to_first_token": _times_s(lambda: forward(tokens), context_length)}


def time_transformers_decode(context_length: int, batch_size: int) -> Samples:
    forward = _transformers()
    state = [forward(_tokens(batch_size, context_length).to(DEVICE))]
    return _time_steps(lambda: state.append(forward(*state.pop())))


def _engine(max_length: int, quantization: str, **settings: Any) -> LLM:
    settings |= {"quantization": None if quantization == "none" else quantization, "max_model_len": max_length}
    settings |= {"enable_prefix_caching": False}
    with model_folder(_MODEL) as folder:
        try:
            return LLM(folder, device=DEVICE, backend="triton", load_format="dummy", verbose=False, **settings)
        except EngineError as error:
            if " free" in str(error):  # as each refusal for lack of memory says
                raise Unsupported(str(error)) from None
            raise


def _tokens(count: int, length: int) -> torch.Tensor:
    return torch.randint(256, (count, length), generator=torch.Generator().manual_seed(0))


def _add_requests(llm: LLM, count: int, length: int, max_tokens: int) -> None:
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    if length + max_tokens > llm.max_request_length(length):
        raise Unsupported(f"the card and the host have no room for {length:,} tokens")
    for number, tokens in enumerate(_tokens(count, length).tolist()):
        llm.add_request(str(number), {"prompt_token_ids": tokens}, params)


def _step(llm: LLM) -> int:
    """The number of requests that gained a token."""
    outputs = [output.outputs[0] for output in llm.step()]
    if errors := [output.error for output in outputs if output.error]:
        raise WrongOutput(errors[0])
    return len(outputs)


def _transformers() -> Callable[..., tuple[torch.Tensor, Any]]:
    """A greedy step as `generate` takes it by default: fused attention, a growing cache, and nothing compiled."""
    from transformers import AutoConfig, AutoModelForCausalLM

    dtype = torch.bfloat16 if REHEARSAL or torch.cuda.get_device_capability()[0] >= 8 else torch.float16
    with model_folder(_MODEL) as folder, DEVICE:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=dtype).eval()

    @torch.inference_mode()
    def forward(tokens: torch.Tensor, cache: Any = None) -> tuple[torch.Tensor, Any]:
        output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        chosen = output.logits.argmax(-1)
        chosen.tolist()  # as the engine does, to know whether to stop
        return chosen, output.past_key_values

    return forward


def _time_steps(step: Callable[[], object]) -> Samples:
    def run() -> None:
        for _ in range(_DECODE_STEPS):
            step()

    run()  # which compiles, and captures the graph
    return {"time_per_output_token": [time_s / _DECODE_STEPS for time_s in _times_s(run)]}


def _times_s(run: Callable[[], object], length: int = 0) -> list[float]:
    times_s = []
    for _ in range(1 if length >= _ONE_SAMPLE_FROM else _NUM_SAMPLES):
        started_s = clock_s(DEVICE)
        run()
        times_s.append(clock_s(DEVICE) - started_s)
    return times_s
