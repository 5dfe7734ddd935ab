"""Which engines take part in a case, and at which settings."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from longwatch.measure.peers.cases import BFLOAT16, DECODE, FLOAT32, INT4, OURS, PREFILL, Case, engine_of
from longwatch.measure.peers.setup import Settings
from longwatch.results.units import format_params

_SPARSE_FP8 = {"attn_type": "sparse", "kv_cache_dtype": "fp8"}
PRECISION_SETTINGS: dict[str, dict[str, str]] = {
    FLOAT32: {},
    BFLOAT16: {"dtype": BFLOAT16},
    INT4: {"quantization": INT4},
}


class Variant(NamedTuple):
    """An engine at some settings, and so one process."""

    engine: str
    settings: tuple[tuple[str, Any], ...] = ()
    beside_busy_process: bool = False

    def __str__(self) -> str:
        return f"{self.engine} {format_params(dict(self.settings))}".strip()


def variants_of(case: Case, tune: Callable[[str, str], Mapping[str, Settings]]) -> dict[str, Variant]:
    """By entry, ours first. `tune(peer, precision)` gives a peer's best settings for PREFILL and for DECODE."""
    ours = (_SPARSE_FP8 if case.sparse_fp8 else {}) | PRECISION_SETTINGS[case.precision]
    variants = {OURS: Variant(OURS, tuple(ours.items()), case.beside_busy_process)}
    for peer in case.peers:
        engine = engine_of(peer)
        best = {} if engine == OURS else tune(peer, case.precision)[DECODE if case.metric == DECODE else PREFILL]
        variants[peer] = Variant(engine, tuple(best.items()))
    return variants
