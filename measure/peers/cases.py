"""What is compared, and the target of each case. Nothing here imports torch."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from longwatch.engine.errors import EngineError

OURS, TRANSFORMERS, LLAMA_CPP = "longwatch", "transformers", "llama.cpp"
PEERS = (TRANSFORMERS, LLAMA_CPP)
FASTER_PEER = "the faster peer"
PREFILL, DECODE, MEMORY, START = "time_to_first_token", "time_per_output_token", "peak_memory", "start_to_first_token"
SMOLLM2, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"


class Load(NamedTuple):
    """Cases of one load share its prefills, and decode from the caches that those have filled."""

    model: str
    length: int
    batch_size: int = 1

    def __str__(self) -> str:
        return f"{self.batch_size} × {self.length:,} tokens"


class TargetRatio(NamedTuple):
    """`factor` is the least speed-up over `peer` or, for memory, the largest share of the peer's."""

    peer: str
    factor: float


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    metric: str
    load: Load
    targets: tuple[TargetRatio, ...]
    sparse_fp8: bool = False  # Longwatch's settings. Decode is dense either way.
    peers: tuple[str, ...] = PEERS
    repeats: int = 5


def _dense_prefill(length: int) -> Case:
    title = f"Dense prefill, {length:,} tokens"
    return Case(f"prefill-{length}", title, PREFILL, Load(SMOLLM2, length), (TargetRatio(FASTER_PEER, 1.2),))


_LONG = Load(SMOLLM2, 8000)
TABLE = (
    *map(_dense_prefill, (512, 2048, 8000)),
    Case("sparse-8000", "Sparse fp8 prefill, 8,000 tokens", PREFILL, _LONG, (TargetRatio(FASTER_PEER, 1.9),), True),
    Case("decode-512", "Decode at 512 tokens", DECODE, Load(SMOLLM2, 512), (TargetRatio(LLAMA_CPP, 0.9),)),
    Case("decode-2048", "Decode at 2,048 tokens", DECODE, Load(SMOLLM2, 2048), ()),
    Case("decode-8000", "fp8 decode at 8,000 tokens", DECODE, _LONG, (TargetRatio(LLAMA_CPP, 1.4),), True),
    Case(
        "batch-16",
        "Decode of 16 sequences at 128 tokens, a step",
        DECODE,
        Load(SMOLLM2, 128, 16),
        (TargetRatio(TRANSFORMERS, 3), TargetRatio(LLAMA_CPP, 1)),
    ),
    Case("memory-8000", "Peak memory at 8,000 tokens, fp8", MEMORY, _LONG, (TargetRatio(TRANSFORMERS, 0.6),), True),
    Case(
        "first-token",
        "From a warm command's start to its first token",
        START,
        Load(SMOLLM2, 0),
        (TargetRatio(TRANSFORMERS, 1),),
        peers=(TRANSFORMERS,),
    ),
)
CASES = (
    *TABLE,
    Case(
        "granite-32000",
        "Sparse fp8 prefill, 32,000 tokens of granite-4.0-350m",
        PREFILL,
        Load(GRANITE, 32000),
        (TargetRatio(TRANSFORMERS, 2.5),),
        sparse_fp8=True,
        peers=(TRANSFORMERS,),
        repeats=1,
    ),
)


def choose_cases(names: str, peers: str, repeats: int | None = None, model: str | None = None) -> list[Case]:
    """`names` and `peers` are lists with commas. "table" stands for all cases but granite's, and "all" for all."""
    known = {case.name: (case,) for case in CASES} | {"table": TABLE, "all": CASES}
    chosen = dict.fromkeys(case for name in _words(names, "case", list(known)) for case in known[name])
    wanted = _words(peers, "peer", list(PEERS))
    return [
        replace(
            case,
            load=case.load._replace(model=model or case.load.model),
            peers=tuple(peer for peer in case.peers if peer in wanted),
            repeats=repeats or case.repeats,
        )
        for case in chosen
    ]


def _words(text: str, noun: str, known: list[str]) -> list[str]:
    words = [word.strip() for word in text.split(",")]
    if unknown := [word for word in words if word not in known]:
        raise EngineError(f"Unknown {noun} {unknown[0]!r}: choose from {', '.join(known)}.")
    return words
