"""What `regressions --confirm` measured, as a sentence and as JSON."""

from typing import Any

from longwatch.results.alerts.shifts import Alert
from longwatch.results.proof import Proof
from longwatch.results.records import Commit
from longwatch.results.text import reason_summary
from longwatch.results.units import format_change, format_ratio
from longwatch.results.wording import metric_title


def proof_facts(alert: Alert) -> list[tuple[str, str]]:
    """Each a heading and the rest of its sentence."""
    if (shift := alert.measured_again) is None or (proof := shift.proof) is None:
        return []
    base, head = Commit(proof.base).short, Commit(proof.head).short
    where = "at this commit" if head == alert.commit.short else f"at {head}"
    if proof.is_failure or proof.base_value is None or proof.head_value is None:
        outcome = "it runs" if proof.refutes else "it fails" if proof.confirms else "no verdict"
        text = f"{outcome} {where}" + f", and runs at {base}" * proof.confirms
    else:
        values = format_change(proof.base_value, proof.head_value, shift.series.unit)
        interval = f", 95% interval {proof.interval[0]:.2f} – {proof.interval[1]:.2f}" if proof.interval else ""
        size = format_ratio(proof.ratio) if proof.interval else values  # a count, or a value near zero
        verdict = "" if proof.confirms else ", so no regression" if proof.refutes else ", which is inconclusive"
        text = f"{size} {where} against {base} ({metric_title(shift.series)}{interval}){verdict}"
    why = "" if proof.confirms or proof.refutes or not proof.note else f": {reason_summary(proof.note)}"
    profiled = [("Profiled", f"{'it ' * bool(hotspots.culprit)}{hotspots}")] if (hotspots := alert.hotspots) else []
    return [*profiled, ("Measured again", f"{text}{why}")]


def proof_fields(proof: Proof | None) -> dict[str, Any] | None:
    if proof is None:
        return None
    culprit = proof.hotspots.culprit if proof.hotspots else None
    return {
        "verdict": proof.verdict,
        "last_good": proof.base,
        "commit": proof.head,
        "before": proof.base_value,
        "after": proof.head_value,
        "ratio": proof.ratio,
        "interval": proof.interval,
        "note": proof.note,
        "time": proof.created_at.isoformat(),
        "function": vars(culprit) if culprit else None,
    }
