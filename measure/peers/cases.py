"""What is compared, and the target of each case. Nothing here imports torch."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from longwatch.engine.errors import EngineError

OURS, TRANSFORMERS, LLAMA_CPP, OPENVINO = "longwatch", "transformers", "llama.cpp", "openvino"
PEERS = (TRANSFORMERS, LLAMA_CPP, OPENVINO)
# What a case may be held against besides the peers: OpenVINO's sparse prefill, and our engine without the case's twist.
OPENVINO_SPARSE, UNQUANTISED, ALONE = "openvino's sparse", "our 16-bit weights", "our time alone"
FASTEST_PEER = "the fastest peer"
PREFILL, DECODE, MEMORY, START = "time_to_first_token", "time_per_output_token", "peak_memory", "start_to_first_token"
SMOLLM2, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"
FLOAT32, BFLOAT16, INT4 = "float32", "bfloat16", "int4"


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
    targets: tuple[TargetRatio, ...] = ()
    target_share: float | None = None  # of the machine's limit
    sparse_fp8: bool = False  # Longwatch's settings. Decode is dense either way.
    precision: str = FLOAT32  # of every engine
    beside_busy_process: bool = False
    peers: tuple[str, ...] = PEERS
    kl_of: tuple[str, ...] = ()  # whose distance from dense float32 is measured
    repeats: int = 5


def _fastest(factor: float) -> tuple[TargetRatio]:
    return (TargetRatio(FASTEST_PEER, factor),)


def _in_bf16(case: Case, *targets: TargetRatio) -> Case:
    return replace(case, name=f"bf16-{case.name}", title=f"bf16: {case.title}", precision=BFLOAT16, targets=targets)


def _in_int4(case: Case, *targets: TargetRatio) -> Case:
    named = replace(case, name=f"int4-{case.name}", title=f"int4: {case.title}", target_share=None)
    return replace(named, precision=INT4, targets=targets, peers=(LLAMA_CPP, UNQUANTISED))


_SHORT, _MIDDLE, _LONG = (Load(SMOLLM2, length) for length in (512, 2048, 8000))
_PREFILL_512 = Case("prefill-512", "Dense prefill, 512 tokens", PREFILL, _SHORT, _fastest(0.95), target_share=0.9)
_SPARSE = Case(
    "sparse-8000",
    "Sparse fp8 prefill, 8,000 tokens",
    PREFILL,
    _LONG,
    (*_fastest(1.8), TargetRatio(OPENVINO_SPARSE, 1.3)),
    sparse_fp8=True,
    peers=(*PEERS, OPENVINO_SPARSE),
    kl_of=(OURS, OPENVINO_SPARSE),
)
_DECODE_512 = Case("decode-512", "Decode at 512 tokens", DECODE, _SHORT, _fastest(1.3))
_DECODE_8000 = Case("decode-8000", "fp8 decode at 8,000 tokens", DECODE, _LONG, _fastest(2.2), 0.55, sparse_fp8=True)
_BATCH = Case("batch-16", "Decode of 16 sequences at 128 tokens", DECODE, Load(SMOLLM2, 128, 16), _fastest(1.3))
TABLE = (
    _PREFILL_512,
    Case("prefill-2048", "Dense prefill, 2,048 tokens", PREFILL, _MIDDLE, _fastest(1.1)),
    Case("prefill-8000", "Dense prefill, 8,000 tokens", PREFILL, _LONG, _fastest(1.1)),
    _SPARSE,
    _DECODE_512,
    Case("decode-2048", "Decode at 2,048 tokens", DECODE, _MIDDLE),
    _DECODE_8000,
    _BATCH,
    Case(
        "decode-busy",
        "Decode at 512 tokens, beside a busy process",
        DECODE,
        _SHORT,
        (TargetRatio(ALONE, 1 / 2.5),),
        beside_busy_process=True,
        peers=(ALONE,),
    ),
    replace(
        _in_bf16(_PREFILL_512, TargetRatio(TRANSFORMERS, 1.3), TargetRatio(OPENVINO, 1)),
        target_share=None,
        kl_of=(OURS, TRANSFORMERS, OPENVINO),
    ),
    _in_bf16(_SPARSE, *_fastest(1.8)),
    *(replace(_in_bf16(case), target_share=None) for case in (_DECODE_512, _DECODE_8000, _BATCH)),
    _in_int4(_PREFILL_512, TargetRatio(UNQUANTISED, 0.9)),
    _in_int4(_DECODE_512, TargetRatio(UNQUANTISED, 1.5), TargetRatio(LLAMA_CPP, 0.9)),
    Case(
        "memory-8000",
        "Peak memory at 8,000 tokens, fp8",
        MEMORY,
        _LONG,
        (TargetRatio(TRANSFORMERS, 0.6),),
        sparse_fp8=True,
    ),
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


def engine_of(entry: str) -> str:
    """The engine that runs an entry of `Case.peers`."""
    return {OPENVINO_SPARSE: OPENVINO, UNQUANTISED: OURS, ALONE: OURS}.get(entry, entry)


def choose_cases(names: str, peers: str, repeats: int | None = None, model: str | None = None) -> list[Case]:
    """`names` and `peers` are lists with commas. "table" stands for all cases but granite's, and "all" for all."""
    known = {case.name: (case,) for case in CASES} | {"table": TABLE, "all": CASES}
    chosen = dict.fromkeys(case for name in _words(names, "case", list(known)) for case in known[name])
    wanted = [OURS, *_words(peers, "peer", list(PEERS))]
    return [
        replace(
            case,
            load=case.load._replace(model=model or case.load.model),
            peers=tuple(peer for peer in case.peers if engine_of(peer) in wanted),
            repeats=repeats or case.repeats,
        )
        for case in chosen
    ]


def _words(text: str, noun: str, known: list[str]) -> list[str]:
    words = [word.strip() for word in text.split(",")]
    if unknown := [word for word in words if word not in known]:
        raise EngineError(f"Unknown {noun} {unknown[0]!r}: choose from {', '.join(known)}.")
    return words
