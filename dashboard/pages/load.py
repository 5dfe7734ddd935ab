"""A server's latency against request rate or concurrency, with its goals and the highest rate that meets them."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from dash import html

from longwatch.dashboard.figures.curves import Line, RateMarks, describe_place, load_figure
from longwatch.dashboard.pages.selection import Grouping, Selection
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import Column, Entry, Table
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node, blocks, cells, controls, tables
from longwatch.results.compare.explain import SATURATION, SERVER_FIGURES
from longwatch.results.goals import ATTAINMENT, BAND, GOALS, HOLDING_PERCENT
from longwatch.results.params import told_apart
from longwatch.results.records import canonical_json
from longwatch.results.settings import Budget
from longwatch.results.sweeps.curves import CurvePoint
from longwatch.results.sweeps.groups import machine_labels
from longwatch.results.sweeps.load import (
    CONCURRENCY,
    RATE,
    RateSweep,
    axis_of,
    find_workloads,
    off_both_axes,
    read_sweep,
    workload_params,
)
from longwatch.results.text import counted
from longwatch.results.units import format_value
from longwatch.results.wording import describe, joined, percent, shorten, size

_LATENCY_TITLES = {
    "time_to_first_token": "First token",
    "end_to_end_time": "End to end",
    "inter_token_time": "Between tokens",
    "time_per_output_token": "Per output token",
}
_NO_GOALS = "none"
_ALWAYS_NAMED = ("model", "context_length", "dataset", "trace", BAND)


@dataclass(frozen=True)
class Chart:
    """`lines` has each line's label and metric. `latency` is the one that a goal may limit."""

    title: str
    unit: str
    lines: Mapping[str, str]
    latency: str = ""


_CHARTS = (
    *(
        Chart(title, "seconds", {"p50": f"{name}_p50", "p99": f"{name}_p99"}, name)
        for name, title in _LATENCY_TITLES.items()
    ),
    Chart("Meeting the goals", "%", {"share": ATTAINMENT}),
    Chart("Goodput", "requests/s", {"good requests": "request_goodput"}),
    Chart("Output throughput", "tokens/s", {"tokens": "output_throughput"}),
    Chart("Peak memory", "bytes", {"resident": "peak_memory"}),
    Chart("Peak GPU memory", "bytes", {"all GPUs": "peak_gpu_memory"}),
    *(
        Chart(figure.words[0].upper() + figure.words[1:], figure.unit, {"reported": name})
        for name, figure in SERVER_FIGURES.items()
        if name != SATURATION
    ),
)
_WORKLOADS = Grouping("load test", {"workload": "Workload"}, find_workloads, "goals")


def draw(snapshot: Snapshot, view: View) -> Node:
    about = "A server's latency against request rate or concurrency, counted from each request's arrival."
    top = blocks.heading("Load", about)
    if (chosen := _WORKLOADS.choose(snapshot, view)) is None:
        flags = {"request-rate": "1,2,4", "project": "my-server", "commit": "1.0"}
        step = snapshot.commands.step("With a server on port 8000", "load", "http://127.0.0.1:8000", **flags)
        advice = "Sweep the rate or the concurrency against any OpenAI-compatible server, and its curves appear here."
        empty = blocks.empty_state("No load curves in this project", advice, controls.command(step))
        return [top, *_WORKLOADS.elsewhere(snapshot, view), *_off_both_axes(snapshot, view), empty]
    sweep, overlay = _read(chosen, view)
    view, pinned = chosen.pin(view, goals=(sweep.goals or _NO_GOALS) if sweep.all_goals else "")
    page = [top, _toolbar(chosen, sweep), pinned]
    if not (sweep.curves or sweep.knee):
        return [*page, chosen.unmeasured(view, "No curves at this commit")]
    if tiles := list(_tiles(chosen, view, sweep, overlay)):
        page.append(blocks.tiles(*tiles))
    page += [*_notices(sweep), *chosen.notices(view), *_off_both_axes(snapshot, view)]
    if chosen.versus and not (overlay.curves or overlay.knee):
        page.append(chosen.no_overlay())
    if not sweep.curves:
        return page
    return [
        *page,
        blocks.columns(_cards(chosen, view, sweep, overlay)),
        blocks.section("All rates" if sweep.axis == RATE else "All concurrencies", None, controls.download(view)),
        tables.grid(view, _table(chosen, view, sweep, overlay)),
    ]


def table(snapshot: Snapshot, view: View) -> Table:
    chosen = _WORKLOADS.choose(snapshot, view)
    return _table(chosen, view, *_read(chosen, view)) if chosen else Table((), ())


def _read(chosen: Selection[str], view: View) -> tuple[RateSweep, RateSweep]:
    """The second is the overlay, and empty without one."""
    store, goals = chosen.snapshot.store, "" if view.get("goals") == _NO_GOALS else view.get("goals") or None
    sweep = read_sweep(store, chosen.series, chosen.commit, goals)
    if chosen.versus is None:
        return sweep, RateSweep(sweep.axis, {})
    return sweep, read_sweep(store, chosen.series, chosen.versus, sweep.goals, or_newest=False)


def _off_both_axes(snapshot: Snapshot, view: View) -> list[Node]:
    if not (series := snapshot.remember("off both axes", lambda: off_both_axes(snapshot.store))):
        return []
    text = f"No chart here holds {counted(len(series), 'series')} of load tests without a rate or a concurrency. "
    return [blocks.notice([text, html.A("See their history", href=view.link("history", series=series[-1].id)), "."])]


def _tiles(chosen: Selection[str], view: View, sweep: RateSweep, overlay: RateSweep) -> Iterable[Node]:
    if knee := sweep.knee:
        meaning = f"{HOLDING_PERCENT}% meet the goals, and no queue builds up" if sweep.goals else "No queue builds up"
        if knee.rate and chosen.versus and overlay.knee and (earlier := overlay.knee.rate):
            meaning = f"{percent(knee.rate / earlier)} from {size(earlier)} at {chosen.versus.short}"
        href = view.link("history", series=knee.series_id, point=chosen.commit.short)
        value = f"{size(knee.rate)} requests/s" if knee.rate else "Failed" if knee.failure else "None"
        yield blocks.tile("Knee: the highest rate that holds", value, meaning if knee.rate else None, href)
    for name, limit_s in sweep.limits_s.items():
        yield blocks.tile(
            f"Goal: {_LATENCY_TITLES[name].lower()}", format_value(limit_s, "seconds"), "At most, for each request"
        )


def _notices(sweep: RateSweep) -> Iterable[Node]:
    if sweep.knee and sweep.knee.failure:
        yield blocks.notice(f"The search failed: {shorten(sweep.knee.failure, 200)}.", "broken")
    failures = ((describe_place(sweep.axis, x), reason) for x, reason in sweep.failures.items())
    remark = "A cross stands at the figure of the requests that were answered in full, or at the top without one."
    yield from cells.failure_notices(failures, remark)
    if saturated := sweep.saturated_rates:
        rates = cells.places(sweep.axis, saturated)
        warning = f"Saturated at {rates}, in grey: a queue built up, so times grow with the run's length."
        yield blocks.notice(warning, "warning")


def _cards(chosen: Selection[str], view: View, sweep: RateSweep, overlay: RateSweep) -> Iterable[Node]:
    snapshot, versus = chosen.snapshot, chosen.versus.short if chosen.versus else ""
    searches = {one.knee.series_id for one in (sweep, overlay) if one.knee}

    def budget_of(series_id: int) -> Budget:
        """A search's trials lead to its series, whose budget is a rate."""
        return Budget() if series_id in searches else snapshot.budget(series_id)

    def link(series_id: int, overlay_commit: str) -> str:
        return view.link("history", series=series_id, point=overlay_commit or chosen.commit.short)

    for chart in _CHARTS:
        looks = snapshot.palette.looks({"percentile": label} for label in chart.lines)
        lines = [
            Line(label, look, curves[name], commit)
            for curves, commit in ((sweep.curves, ""), (overlay.curves, versus))
            for (label, name), look in zip(chart.lines.items(), looks, strict=True)
            if name in curves
        ]
        if lines:
            goal = HOLDING_PERCENT if ATTAINMENT in chart.lines.values() else sweep.limits_s.get(chart.latency)
            marks = RateMarks(goal, sweep.knee.rate if sweep.knee else None, sweep.saturated_rates)
            figure = load_figure(lines, chart.unit, link, budget_of, marks)
            description = f"{chart.title} against {sweep.axis.replace('_', ' ')}"
            yield blocks.card(blocks.chart(f"load {chart.title}", figure, description), title=chart.title)


def _table(chosen: Selection[str], view: View, sweep: RateSweep, overlay: RateSweep) -> Table:
    axis, series, failures = sweep.axis, chosen.series[0], sweep.failures
    params = workload_params(series, axis) | ({GOALS: sweep.goals} if sweep.goals else {})
    remarks = {rate: f"Saturated: {share:.0f}% was not served" for rate, share in sweep.saturated_rates.items()}
    rows = {
        x: {axis: Entry(x, "Unlimited" if x == math.inf else size(x))}
        | {"failure": Entry(joined(failures.get(x), remarks.get(x)) or None)}
        | cells.origin_entries(series, params, chosen.commit, chosen.versus)
        for x in sorted({x for one in (sweep, overlay) for name in one.curves for x in _points(one, name)})
    }
    columns = [Column(RATE, "Requests/s", numeric=True), Column(CONCURRENCY, "Clients", numeric=True)]
    for chart in _CHARTS:
        for label, name in chart.lines.items():
            if name not in sweep.curves and name not in overlay.curves:
                continue
            column = f"{name} ({chart.unit})"
            heading = f"{chart.title} {label}" if len(chart.lines) > 1 else chart.title
            own, before = _points(sweep, name), _points(overlay, name)
            columns.append(Column(column, heading, numeric=True))
            for x, point in own.items():
                href = view.link("history", series=point.series_id, point=chosen.commit.short)
                rows[x][column] = tables.value_entry(point.value, chart.unit, href)
            if chosen.versus and overlay.curves:
                columns += cells.base_columns(column, f"{heading} at {chosen.versus.short}")
                for x in own.keys() | before.keys():
                    rows[x] |= cells.against(column, chart.unit, before.get(x), own.get(x))
    return Table([*columns, cells.FAILURE, *cells.origin_columns(chosen.versus)], list(rows.values()))


def _points(sweep: RateSweep, metric: str) -> dict[float, CurvePoint]:
    """Without the figures of a cell that failed, which would look better than they are."""
    points = sweep.curves[metric].points if metric in sweep.curves else ()
    return {one.params[sweep.axis]: one._replace(value=None) if one.failure else one for one in points}


def _toolbar(chosen: Selection[str], sweep: RateSweep) -> Node:
    goals = {one or _NO_GOALS: one or "None" for one in sweep.all_goals}
    return controls.toolbar(
        *chosen.group_selects(_workload_labels(chosen)),
        controls.select("goals", "Goals", goals, sweep.goals or _NO_GOALS, resets="sort") if len(goals) > 1 else None,
        *chosen.commit_selects(),
    )


def _workload_labels(chosen: Selection[str]) -> dict[str, str]:
    machines = machine_labels(chosen.snapshot.store)
    axes = {key: axis_of(series) for key, series in chosen.groups.items()}
    traits = {
        key: workload_params(first, axes[key]) | {"suite": first.suite, "machine": machines[first.id]}
        for key, (first, *_) in chosen.groups.items()
    }
    counts = Counter(canonical_json(pair) for found in traits.values() for pair in found.items())

    def label(key: str) -> str:
        telling = {
            name: value
            for name, value in traits[key].items()
            if name in _ALWAYS_NAMED or counts[canonical_json([name, value])] < len(traits)
        }
        return joined(describe(telling) or traits[key]["suite"], "by rate" if axes[key] == RATE else "by concurrency")

    return told_apart({key: label(key) for key in traits}, traits)
