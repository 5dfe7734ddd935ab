"""Judges outcomes against their targets, and words them as a Markdown table."""

from collections.abc import Sequence

from longwatch.measure.peers.cases import FASTER_PEER, MEMORY, OURS, PEERS, Target
from longwatch.measure.peers.race import Entry, Outcome


def ratio(outcome: Outcome, peer: str) -> float | None:
    """Our speed-up over the peer or, for memory, our share of the peer's. None if that peer did not run."""
    names = PEERS if peer == FASTER_PEER else (peer,)
    if not outcome.entries.keys() >= set(names):
        return None
    theirs, ours = min(outcome.entries[name].value for name in names), outcome.entries[OURS].value
    return ours / theirs if outcome.case.metric == MEMORY else theirs / ours


def table(outcomes: Sequence[Outcome]) -> str:
    header = ["Case", "Longwatch", *PEERS, "Ratio to each", "Target", "Share of the limit", "Runs"]
    rows = [header, ["---"] * len(header), *map(_row, outcomes)]
    matmul = max(outcome.limits.flops_per_s for outcome in outcomes) / 1e9
    memory = max(outcome.limits.bytes_per_s for outcome in outcomes) / 1e9
    return "\n".join(
        [
            *(f"| {' | '.join(row)} |" for row in rows),
            "",
            f"Limits, at best: matmul {matmul:.0f} GFLOP/s, memory {memory:.1f} GB/s.",
            "",
            *(f"- {one.case.name}: {notes}" for one in outcomes if (notes := _notes(one))),
        ]
    )


def _row(outcome: Outcome) -> list[str]:
    case, ours = outcome.case, outcome.entries[OURS]
    return [
        case.title,
        *(_value(outcome.entries.get(engine), case.metric) for engine in (OURS, *PEERS)),
        ", ".join("–" if (found := ratio(outcome, peer)) is None else f"{found:.2f}×" for peer in PEERS),
        "; ".join(_verdict(outcome, target) for target in case.targets) or "–",
        f"{outcome.least_time_s / ours.value:.0%}" if outcome.least_time_s else "–",
        str(len(ours.samples)),
    ]


def _value(entry: Entry | None, metric: str) -> str:
    if entry is None:
        return "–"
    if metric == MEMORY:
        return f"{entry.value / 2**20:,.0f} MiB"
    return f"{entry.value * 1000:.1f} ms" if entry.value < 1 else f"{entry.value:,.2f} s"


def _verdict(outcome: Outcome, target: Target) -> str:
    found, wording = ratio(outcome, target.peer), f"{target.factor:g}× {target.peer}"
    if found is None:
        return f"{wording}: not run"
    is_met = found <= target.factor if outcome.case.metric == MEMORY else found >= target.factor
    return f"{wording}: {'met' if is_met else 'MISSED'}"


def _notes(outcome: Outcome) -> str:
    notes = [f"density {outcome.density:.2f}"] if outcome.density < 1 else []
    for engine, entry in outcome.entries.items():
        if entry.logprob_error is not None:
            settings = ", ".join(f"{name}={value}" for name, value in entry.settings.items())
            notes.append(f"{engine} with {settings} (off by {entry.logprob_error:.2g} nats)")
    return "; ".join(notes)
