"""Judges results against their targets, and words them as a Markdown table."""

from collections.abc import Sequence
from dataclasses import astuple

from longwatch.measure.peers.cases import FASTEST_PEER, MEMORY, OURS, PEERS, TargetRatio
from longwatch.measure.peers.runner import CaseResult, EngineResult
from longwatch.results.units import format_params, format_value


def ratio(result: CaseResult, peer: str) -> float | None:
    """Our speed-up over the peer or, for memory, our share of the peer's. None if that peer did not run."""
    names = PEERS if peer == FASTEST_PEER else (peer,)
    if not result.entries.keys() >= set(names):
        return None
    theirs, ours = min(result.entries[name].value for name in names), result.entries[OURS].value
    return ours / theirs if result.case.metric == MEMORY else theirs / ours


def table(results: Sequence[CaseResult]) -> str:
    header = ["Case", "Longwatch", *PEERS, "Ratio to each", "Target", "Share of the limit", "Runs"]
    rows = [header, ["---"] * len(header), *map(_row, results)]
    matmul, memory, bf16 = (max(rates) / 1e9 for rates in zip(*(astuple(one.limits) for one in results), strict=True))
    in_bf16 = f"bf16 {bf16:.0f} GFLOP/s, " if bf16 else ""
    return "\n".join(
        [
            *(f"| {' | '.join(row)} |" for row in rows),
            "",
            f"Limits, at best: float32 {matmul:.0f} GFLOP/s, {in_bf16}memory {memory:.1f} GB/s.",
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
        _share(result),
        str(len(ours.samples)),
    ]


def _share(result: CaseResult) -> str:
    if not result.least_time_s:
        return "–"
    share, target = result.least_time_s / result.entries[OURS].value, result.case.target_share
    return f"{share:.0%} ({target:.0%}: {_met(share >= target)})" if target else f"{share:.0%}"


def _value(entry: EngineResult | None, metric: str) -> str:
    return format_value(entry.value, "bytes" if metric == MEMORY else "seconds") if entry else "–"


def _verdict(result: CaseResult, target: TargetRatio) -> str:
    found, wording = ratio(result, target.peer), f"{target.factor:g}× {target.peer}"
    if found is None:
        return f"{wording}: not run"
    is_met = found <= target.factor if result.case.metric == MEMORY else found >= target.factor
    return f"{wording}: {_met(is_met)}, at {found:.2f}×"


def _met(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def _notes(result: CaseResult) -> str:
    notes = [f"density {result.density:.2f}"] if result.density < 1 else []
    for name, entry in result.entries.items():
        facts = [] if name in (OURS, *PEERS) else [_value(entry, result.case.metric)]
        facts += [] if entry.logprob_error is None else [f"off by {entry.logprob_error:.2g} nats"]
        facts += [] if entry.kl is None else [f"KL {entry.kl:.2g}"]
        if facts:
            settings = f" with {format_params(entry.settings)}" if entry.settings else ""
            notes.append(f"{name}{settings} ({', '.join(facts)})")
    return "; ".join(notes)
