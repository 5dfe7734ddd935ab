"""What every workload that runs a model shares: its engine, its prompts and its checks."""

import gc
import inspect
import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from typing import Any

import torch

from longwatch import LLM, SamplingParams
from longwatch.engine.errors import EngineError
from longwatch.kernels.ops import load_backend

from ..engine_params import engine_arguments
from ..prose import prose
from ..suite import Bench, Params, Reading, Unsupported, WrongOutput
from .device import clock_s, peak_memory_bytes
from .output_check import Shapes, output_error

_MAX_CHARACTERS_A_TOKEN = 8
_ROUTING_COUNTERS = ("expert_tokens", "expert_reads")  # 0 without experts, and absent at commits from before them
# What the commits from before each feature say.
_BEFORE_A_FEATURE = (
    "MInference's patterns and pattern files are not",
    "Unknown model 'builtin:",
    "Quantised weights (quantization_config) are not",
    "attn_type ",  # the profile has checked these two against today's engine
    "A key of sparse_config ",
)


class Rig:
    def __init__(self, params: Params, max_length: int, pool_sequences: float, **options: Any) -> None:
        """The engine takes `options`, and above them the cell's model and engine arguments.

        Its pool holds `pool_sequences` of `max_length` tokens. Left to itself, it would take most of a GPU.
        """
        block_size = params.get("block_size", inspect.signature(LLM).parameters["block_size"].default)
        pool = "num_host_blocks" if params.get("kv_cache_cpu") else "num_kv_blocks"
        options |= {"max_model_len": max_length, pool: int(math.ceil(max_length / block_size) * max(pool_sequences, 1))}
        self._new_engine = partial(new_engine, params["model"], **options | engine_arguments(params))
        self.llm = self._new_engine()
        self.device = torch.device(self.llm.config.device)
        self.on_gpu = self.device.type == "cuda"
        self.warm_up_tokens = warm_up_tokens(params["model"])
        self._num_requests = 0

    def clock_s(self) -> float:
        return clock_s(self.device)

    def sampled(self, bench: Bench, take: Callable[[], dict[str, float]]) -> dict[str, Reading]:
        """The readings of the samples that `take` returns, as `collected` wants them.

        On a GPU a whole sample goes first, since only that is sure to compile every kernel and capture every graph.
        And timing phases would slow the steps there, so another engine finds each phase's share afterwards.
        """
        if self.on_gpu:
            take()
        samples = [take() for _ in bench.samples()]
        if self.on_gpu and (phases := [key for key in samples[0] if "." in key]):
            del self.llm
            gc.collect()
            self.llm = self._new_engine(time_phases=True)
            phased = take()
            for sample, key in product(samples, phases):
                total = key.partition(".")[0]
                sample[key] = sample[total] * phased[key] / phased[total]
        return collected(samples)

    def prompts(self, count: int, length: int) -> list[list[int]]:
        """Consecutive stretches of prose. Each starts with tokens of its own, so none shares a prefix with another."""
        num_tokens = count * length
        text = prose()[: num_tokens * _MAX_CHARACTERS_A_TOKEN + 100]
        try:
            tokens = list(self.llm.get_tokenizer().encode(text))
        except EngineError:  # a checkpoint without a tokenizer
            tokens = [byte % self.llm.config.model.vocab_size for byte in text.encode()]
        tokens *= -(-num_tokens // len(tokens))
        return [
            (self.mark(number) + tokens[number * length : (number + 1) * length])[:length] for number in range(count)
        ]

    def mark(self, number: int) -> list[int]:
        """A few tokens that differ from number to number."""
        base = min(self.llm.config.model.vocab_size, 128)
        return [(32 + number // base**digit) % base for digit in range(3)]

    def submit(self, prompt: list[int], max_tokens: int) -> str:
        self._num_requests += 1
        request_id = str(self._num_requests)
        sampling = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        self.llm.add_request(request_id, {"prompt_token_ids": prompt}, sampling)
        return request_id

    def step(self) -> dict[str, Any]:
        """The outputs that advanced, by request."""
        if not self.llm.has_unfinished_requests():
            raise WrongOutput("a request was lost: the engine is idle, and its answer never came")
        advanced = {output.request_id: output for output in self.llm.step()}
        for output in advanced.values():
            if output.outputs[0].finish_reason == "error":
                raise WrongOutput(f"a request ended with an error: {output.outputs[0].error}")
        return advanced

    def finish(self, request_ids: Iterable[str], num_tokens: int) -> tuple[dict[str, Any], dict[str, float]]:
        """Step until the requests end, each with `num_tokens`. Returns their outputs, and first tokens' times."""
        pending = set(request_ids)
        outputs: dict[str, Any] = {}
        first_token_at: dict[str, float] = {}
        while pending:
            advanced = self.step()
            now = self.clock_s()
            for request_id in pending & advanced.keys():
                output = advanced[request_id]
                if num_generated(output):
                    first_token_at.setdefault(request_id, now)
                if output.finished:
                    require_length(output, num_tokens)
                    outputs[request_id] = output
                    pending.remove(request_id)
        return outputs, first_token_at

    def closing_readings(self, length: int) -> dict[str, Reading]:
        """Call it last. The peak is read before the output check, whose memory is not the engine's."""
        peak_bytes = peak_memory_bytes(self.device, self.llm.stats())
        config = self.llm.config
        backend = load_backend(config.backend)
        shapes = Shapes(
            backend,
            self.device,
            backend.activation_dtype(config.dtype),
            config.kv_dtype,
            config.model.num_heads,
            config.model.num_kv_heads,
            config.model.head_dim,
            config.block_size,
            config.sparsity,
        )
        del self.llm  # on a GPU the check needs the room
        return {"peak_memory": Reading([peak_bytes]), "output_error": Reading([output_error(shapes, length)])}


def new_engine(model: str, **options: Any) -> LLM:
    """Skips the cell on a commit that lacks one of the options."""
    if missing := [option for option in options if option not in inspect.signature(LLM).parameters]:
        raise Unsupported(f"this commit's LLM has no {missing[0]}")
    if 0 < torch.cuda.device_count() < options.get("tensor_parallel_size", 1):
        raise Unsupported(f"this machine has fewer than {options['tensor_parallel_size']} GPUs")
    try:
        return LLM(model, **options)
    except EngineError as error:
        if str(error).startswith(_BEFORE_A_FEATURE):
            raise Unsupported(f"at this commit: {error}") from None
        raise


def warm_up_tokens(model: str, on_gpu: bool = False) -> int:
    """Enough to reach every kernel, but for a real model on a CPU, which would spend as long on that as on a sample."""
    if on_gpu:
        return 40_000  # `sparse` has spans from 32,768 on
    return 4096 if model.startswith("builtin:") else 32


def num_generated(output: Any) -> int:
    return len(output.outputs[0].token_ids)


def require_length(output: Any, num_tokens: int) -> None:
    if num_generated(output) != num_tokens:
        raise WrongOutput(f"a request has {num_generated(output)} output tokens where {num_tokens} are due")


def require_cold(outputs: Iterable[Any]) -> None:
    if num_cached := sum(output.num_cached_tokens for output in outputs):
        raise WrongOutput(f"{num_cached} prompt tokens came from the prefix cache, which would flatter the time")


def collected(samples: Iterable[dict[str, float]]) -> dict[str, Reading]:
    """Readings from one dict a sample. A key such as "latency.attention" is a phase of "latency"."""
    columns: dict[str, list[float]] = {}
    for sample in samples:
        for name, value in sample.items():
            columns.setdefault(name, []).append(value)
    routing = {name: values for name in _ROUTING_COUNTERS if any(values := columns.pop(name, []))}
    return {
        name: Reading(
            values,
            {key.partition(".")[2]: part for key, part in columns.items() if key.startswith(name + ".")},
            routing if name == "steps" else {},
        )
        for name, values in columns.items()
        if "." not in name
    }


def latency(name: str, total_s: float, before: Any, after: Any, divisor: int = 1) -> dict[str, float]:
    """A time with its phases between two of the engine's `stats()`, as keys for `collected`."""
    parts = {phase: seconds - before.phase_s[phase] for phase, seconds in after.phase_s.items() if phase != "other"}
    parts["other"] = max(total_s - sum(parts.values()), 0)  # also what the engine's own clock does not see
    return {name: total_s / divisor} | {f"{name}.{phase}": seconds / divisor for phase, seconds in parts.items()}


def work_done(before: Any, after: Any) -> dict[str, float]:
    return {
        "steps": after.num_steps - before.num_steps,
        "computed_tokens": after.num_computed_tokens - before.num_computed_tokens,
        **{name: getattr(after, name, 0) - getattr(before, name, 0) for name in _ROUTING_COUNTERS},
    }
