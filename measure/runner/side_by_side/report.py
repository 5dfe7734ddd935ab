"""Prints what a bisection found."""

import json

from longwatch.measure.runner.side_by_side.bisection import Culprit
from longwatch.results.text import one_line
from longwatch.results.units import format_metric


def culprit_json(culprit: Culprit) -> str:
    row = culprit.row
    fields = {
        "commit": culprit.commit and culprit.commit.hash,
        "last_good": culprit.last_good and culprit.last_good.hash,
        "unmeasured": [commit.hash for commit in culprit.unmeasured],
        "benchmark": row and row.series.benchmark,
        "params": row and dict(row.series.params),
        "verdict": row and row.verdict,
        "ratio": row and row.ratio,
        "note": culprit.note,
    }
    return json.dumps(fields | culprit.summary.fields, indent=2)


def culprit_text(culprit: Culprit) -> str:
    verdict = culprit.summary.terminal("Verdict")
    if culprit.commit is None or culprit.last_good is None or culprit.row is None:
        return "\n".join(verdict)
    lines = [
        f"First bad commit: {culprit.commit.hash} {culprit.commit.subject}",
        f"Last good commit: {culprit.last_good.hash} {culprit.last_good.subject}",
        *(f"Could not run, so may be the cause: {commit.hash} {commit.subject}" for commit in culprit.unmeasured),
        f"Benchmark: {format_metric(culprit.row.series)}",
    ]
    return "\n".join([*verdict, "", *map(one_line, lines)])
