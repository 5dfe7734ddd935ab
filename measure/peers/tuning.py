"""Finds a peer's best settings for a load by a quick trial, on the model's first layers."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from longwatch.measure.peers.cases import (
    BFLOAT16,
    DECODE,
    FLOAT32,
    INT4,
    LLAMA_CPP,
    OPENVINO,
    OPENVINO_SPARSE,
    PREFILL,
    TRANSFORMERS,
    Load,
)
from longwatch.measure.peers.setup import Settings

TRIAL_LAYERS = 2
TRIAL_TOKENS = 4096  # at most, in all
_PASSES = 3  # a setting's best time counts, since a busy host only ever adds time
_CLEAR_GAIN = 0.98


class Option(NamedTuple):
    """The first value is the default."""

    name: str
    values: tuple[Any, ...]
    affects_decode: bool


def options(peer: str, load: Load, precision: str, head_dim: int) -> list[Option]:
    """Every peer computes the last token's logits only. Each multiplies in the case's precision or a finer one."""
    is_long, is_bf16 = load.length > 1024, precision == BFLOAT16
    # llama.cpp widens f16 weights to float32, and multiplies bf16 weights in bf16.
    weights = {FLOAT32: ("f16", "f32"), BFLOAT16: ("bf16", "f16"), INT4: ("q4_0",)}[precision]
    quantised = () if head_dim % 32 else ("flash q8_0",)  # its 8-bit cache comes in groups of 32
    openvino = [
        Option("precision", ("bf16" if is_bf16 else "f32",), True),
        Option("cache", ("u8", "bf16" if is_bf16 else "f16"), True),
    ]
    return {
        TRANSFORMERS: [
            Option("dtype", (BFLOAT16 if is_bf16 else FLOAT32,), True),
            Option("chunk", (None, 1024) if is_long else (None,), False),
        ],
        LLAMA_CPP: [
            Option("weights", weights, True),
            Option("attention", ("flash", "plain", *quantised), True),
            Option("ubatch", (512, 128), False),
            Option("unified", (False, True) if load.batch_size > 1 else (False,), True),
        ],
        OPENVINO: [*openvino, Option("chunk", (1024, 256, None) if is_long else (None,), False)],
        # The step that ends a prompt is dense, so a prompt in one step would not be sparse.
        OPENVINO_SPARSE: [*openvino, Option("chunk", (1024, 256), False), Option("sparse", (True,), False)],
    }[peer]


def best_settings(choices: list[Option], trial: Callable[[Settings], Mapping[str, float]]) -> dict[str, Settings]:
    """The settings for PREFILL and for DECODE. `trial` gives both times. Each option is varied alone."""
    default = {option.name: option.values[0] for option in choices}
    changes = [(option, value) for option in choices for value in option.values[1:]]
    candidates = [default, *(default | {option.name: value} for option, value in changes)]
    times = [dict.fromkeys((PREFILL, DECODE), math.inf) for _ in candidates]
    for _ in range(_PASSES if changes else 0):
        for settings, best in zip(candidates, times, strict=True):
            best.update({goal: min(best[goal], seconds) for goal, seconds in trial(settings).items()})

    def winners(goal: str) -> dict[str, Any]:
        ranked = sorted(zip(changes, times[1:], strict=True), key=lambda pair: -pair[1][goal])
        return default | {o.name: value for (o, value), own in ranked if own[goal] < _CLEAR_GAIN * times[0][goal]}

    prefill, decode = winners(PREFILL), winners(DECODE)
    return {PREFILL: prefill, DECODE: prefill | {o.name: decode[o.name] for o in choices if o.affects_decode}}
