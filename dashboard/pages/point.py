"""One point of a history: its samples, its environment and its error text."""

from collections.abc import Sequence

from dash import html

from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node, blocks, controls
from longwatch.results.records import Commit, Observation, Point, Run, Series, cpu_wait_of, ratio_of
from longwatch.results.reports.proofs import proof_facts
from longwatch.results.reports.regressions import describe_decision
from longwatch.results.text import counted
from longwatch.results.units import format_params, format_value
from longwatch.results.wording import day, minute, percent, shorten

_MAX_SAMPLES = 40
_MAX_EXECUTIONS = 6
_MAX_ERROR_LENGTH = 20_000


def point_panel(snapshot: Snapshot, view: View, series: Series, point: Point) -> Node:
    points, commit = snapshot.history(series.id), point.commit
    index = points.index(point)
    earlier = next((one for one in reversed(points[:index]) if one.value is not None), None)
    observations = snapshot.store.observations_at(commit.hash, [series.id])
    run = snapshot.store.runs([observations[-1].run_id])[0]
    steps = [
        html.A(text, href=view.changed(point=points[at].commit.short), className="button", id=f"point-{text.lower()}")
        for text, at in (("Older", index - 1), ("Newer", index + 1), ("Newest", max(len(points) - 1, index + 2)))
        if 0 <= at < len(points)
    ]
    if earlier:
        href = view.link("compare", base=earlier.commit.short, head=commit.short, series=series.id)
        steps.append(html.A(f"Compare with {earlier.commit.short}", href=href, className="button primary"))
    about = [blocks.commit_link(commit), f" · {day(commit.date)}" if commit.date else None]
    return html.Div(
        [
            blocks.section(commit.subject or f"Commit {commit.short}", about, steps),
            _alert(snapshot, series, commit),
            blocks.columns(
                [
                    blocks.card(*_measurement(series, point, earlier, observations), title="Measurement"),
                    blocks.card(_environment(view, run), title="Environment"),
                ]
            ),
        ],
        className="stack",
    )


def _measurement(series: Series, point: Point, earlier: Point | None, observations: Sequence[Observation]) -> Node:
    value = blocks.tag(point.status) if point.value is None else format_value(point.value, series.unit)
    change = None
    if point.value is not None and earlier and earlier.value is not None:
        was = format_value(earlier.value, series.unit)
        change = html.Span(f"{percent(ratio_of(earlier.value, point.value))} against {was} before", className="muted")
    parts = [html.P([html.Strong(value), change], className="figure")]
    if len(observations) > _MAX_EXECUTIONS:
        parts.append(
            html.P(f"The newest {_MAX_EXECUTIONS} of {len(observations)} executions:", className="muted small")
        )
    for one in observations[-_MAX_EXECUTIONS:]:
        if one.value is None:
            parts.append(html.Pre(shorten(one.reason, _MAX_ERROR_LENGTH) or "No reason was recorded.", tabIndex=0))
        elif one.samples or len(observations) > 1:
            samples = one.samples or (one.value,)
            shown = [html.Span(format_value(sample, series.unit)) for sample in samples[:_MAX_SAMPLES]]
            rest = [f"and {len(samples) - _MAX_SAMPLES:,} more"] if len(samples) > _MAX_SAMPLES else []
            parts.append(html.P([html.B(counted(len(samples), "sample")), *shown, *rest], className="samples"))
        else:
            parts.append(html.P("Only the value was stored, without samples.", className="muted small"))
        parts.append(_disturbance(one))
    return parts


def _disturbance(observation: Observation) -> Node:
    dropped = (observation.details or {}).get("dropped_samples")
    retaken = f" {counted(dropped, 'disturbed sample')} had to be dropped." if isinstance(dropped, int) else ""
    if not observation.is_disturbed:
        return html.P(retaken, className="muted small") if retaken else None
    wait = f"Disturbed: threads waited {cpu_wait_of(observation.details):.2f} s a second for a core"
    return blocks.notice(f"{wait}, so this time neither blames nor clears the commit.{retaken}", "warning")


def _environment(view: View, run: Run) -> Node:
    return blocks.facts(
        [
            ("Run", html.A(minute(run.started_at) or f"Run {run.id}", href=view.link("runs", run=run.id))),
            ("Machine", run.machine.name),
            ("Hardware", format_params({name: value for name, value in run.machine.hardware.items() if value})),
            ("Environment", run.environment),
            ("Packages", ", ".join(f"{name} {version}".strip() for name, version in run.packages.items())),
            ("Checkout", "had uncommitted edits" if run.dirty else None),
        ]
    )


def _alert(snapshot: Snapshot, series: Series, commit: Commit) -> Node:
    """The cause, where this point raised an alert."""
    for alert in snapshot.regressions.alerts:
        own = [shift for shift in alert.shifts if shift.series.id == series.id]
        if shifts := [one for one in own if snapshot.shown_at(series.id, one.commit) == commit]:
            bad = shifts[0].commit
            explanation = str(snapshot.explanations(alert).get(series.id) or "")
            pairs = [
                ("State", blocks.tag(shifts[0].state)),
                *proof_facts(alert),
                ("Why", explanation),
                ("Packages", "; ".join(alert.package_changes)),
                (
                    "Unmeasured",
                    ", ".join(one.short for one in alert.unmeasured[:12]) + ", …" * (len(alert.unmeasured) > 12),
                ),
                *map(describe_decision, alert.decisions),
            ]
            steps = [controls.command(step) for step in snapshot.summaries.steps(alert, shifts)[:1]]
            where = "this commit" if bad == commit else f"{bad.short}, from a branch that this commit contains"
            return blocks.card(blocks.facts(pairs), *steps, title=f"Alert at {where}")
    return None
