"""Judges results against their targets, and words them as a Markdown table."""

from collections.abc import Sequence

from longwatch.measure.peers.cases import FASTER_PEER, MEMORY, OURS, PEERS, TargetRatio
from longwatch.measure.peers.runner import CaseResult, EngineResult
from longwatch.results.units import format_params, format_value


def ratio(result: CaseResult, peer: str) -> float | None:
    """Our speed-up over the peer or, for memory, our share of the peer's. None if that peer did not run."""
    names = PEERS if peer == FASTER_PEER else (peer,)
    if not result.entries.keys() >= set(names):
        return None
    theirs, ours = min(result.entries[name].value for name in names), result.entries[OURS].value
    return ours / theirs if result.case.metric == MEMORY else theirs / ours


def table(results: Sequence[CaseResult]) -> str:
    header = ["Case", "Longwatch", *PEERS, "Ratio to each", "Target", "Share of the limit", "Runs"]
    rows = [header, ["---"] * len(header), *map(_row, results)]
    matmul = max(result.limits.flops_per_s for result in results) / 1e9
    memory = max(result.limits.bytes_per_s for result in results) / 1e9
    return "\n".join(
        [
            *(f"| {' | '.join(row)} |" for row in rows),
            "",
            f"Limits, at best: matmul {matmul:.0f} GFLOP/s, memory {memory:.1f} GB/s.",
            "",
            *(f"- {one.case.name}: {notes}" for one in results if (notes := _notes(one))),
        ]
    )


def _row(result: CaseResult) -> list[str]:
    case, ours = result.case, result.entries[OURS]
    return [
        case.title,
        *(_value(result.entries.get(engine), case.metric) for engine in (OURS, *PEERS)),
        ", ".join("–" if (found := ratio(result, peer)) is None else f"{found:.2f}×" for peer in PEERS),
        "; ".join(_verdict(result, target) for target in case.targets) or "–",
        f"{result.least_time_s / ours.value:.0%}" if result.least_time_s else "–",
        str(len(ours.samples)),
    ]


def _value(entry: EngineResult | None, metric: str) -> str:
    return format_value(entry.value, "bytes" if metric == MEMORY else "seconds") if entry else "–"


def _verdict(result: CaseResult, target: TargetRatio) -> str:
    found, wording = ratio(result, target.peer), f"{target.factor:g}× {target.peer}"
    if found is None:
        return f"{wording}: not run"
    is_met = found <= target.factor if result.case.metric == MEMORY else found >= target.factor
    return f"{wording}: {'met' if is_met else 'MISSED'}"


def _notes(result: CaseResult) -> str:
    notes = [f"density {result.density:.2f}"] if result.density < 1 else []
    for engine, entry in result.entries.items():
        if entry.logprob_error is not None:
            notes.append(f"{engine} with {format_params(entry.settings)} (off by {entry.logprob_error:.2g} nats)")
    return "; ".join(notes)
