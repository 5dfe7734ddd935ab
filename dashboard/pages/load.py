"""A server's latency against request rate, with its goals and the highest rate that meets them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from longwatch.dashboard.figures.curves import Line, RateMarks, rate_figure
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import Column, Entry, Table
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node, blocks, controls, tables
from longwatch.results.compare.explain import SATURATION, SERVER_FIGURES
from longwatch.results.goals import ATTAINMENT, BAND, HOLDING_PERCENT
from longwatch.results.records import Commit, Series, canonical_json
from longwatch.results.settings import Budget
from longwatch.results.sweeps.load import RATE, RateSweep, find_workloads, read_sweep, workload_commits, workload_params
from longwatch.results.units import format_value
from longwatch.results.wording import describe, joined, percent, shorten, size

_LATENCY_TITLES = {
    "time_to_first_token": "First token",
    "end_to_end_time": "End to end",
    "inter_token_time": "Between tokens",
    "time_per_output_token": "Per output token",
}
_NO_GOALS = "none"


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


@dataclass(frozen=True)
class Selection:
    workloads: Mapping[str, Sequence[Series]]
    key: str
    commits: Sequence[Commit]
    commit: Commit
    sweep: RateSweep


def draw(snapshot: Snapshot, view: View) -> Node:
    top = blocks.heading("Load", "A server's latency against request rate, counted from each request's arrival.")
    chosen = _choose(snapshot, view)
    if chosen is None:
        flags = {"request-rate": "1,2,4", "project": "my-server", "commit": "1.0"}
        step = snapshot.commands.step("With a server on port 8000", "load", "http://127.0.0.1:8000", **flags)
        advice = "Sweep the rate against any OpenAI-compatible server, and its curves appear here."
        return [top, blocks.empty_state("No request rates were measured", advice, controls.command(step))]
    sweep, versus = chosen.sweep, snapshot.commit(view.get("versus"))
    page = [top, _toolbar(chosen, versus)]
    if not (sweep.curves or sweep.knee):
        newest = blocks.link_button("Show the newest results", view.changed(commit=None))
        advice = f"This workload was not measured at {chosen.commit.short}."
        return [*page, blocks.empty_state("No curves at this commit", advice, newest)]
    overlay, versus_name = RateSweep({}), versus.short if versus else ""
    if versus:
        overlay = read_sweep(snapshot.store, chosen.workloads[chosen.key], versus, sweep.goals, or_newest=False)
        if not (overlay.curves or overlay.knee):
            page.append(blocks.notice(f"This workload was not measured at {versus.short}; overlay another."))
    if tiles := list(_tiles(chosen, view, overlay, versus_name)):
        page.append(blocks.tiles(*tiles))
    page += _notices(sweep)
    if not sweep.curves:
        return page
    return [
        *page,
        blocks.columns(_cards(snapshot, sweep, view, overlay, versus_name)),
        blocks.section("All rates", None, controls.download(view)),
        tables.grid(view, _table(chosen, view)),
    ]


def table(snapshot: Snapshot, view: View) -> Table:
    chosen = _choose(snapshot, view)
    return _table(chosen, view) if chosen else Table((), ())


def _choose(snapshot: Snapshot, view: View) -> Selection | None:
    store = snapshot.store
    if not (workloads := snapshot.remember("load workloads", lambda: find_workloads(store, snapshot.latest))):
        return None
    key = view.choice("workload", workloads)
    if not (commits := snapshot.remember(("load commits", key), lambda: workload_commits(store, workloads[key]))):
        return None
    on_line = [commit for commit in commits if commit.hash in store.line_position] or commits
    commit = snapshot.commit(view.get("commit")) or on_line[-1]
    goals = "" if view.get("goals") == _NO_GOALS else view.get("goals") or None
    return Selection(workloads, key, commits, commit, read_sweep(store, workloads[key], commit, goals))


def _tiles(chosen: Selection, view: View, overlay: RateSweep, overlay_commit: str) -> Iterable[Node]:
    sweep = chosen.sweep
    if knee := sweep.knee:
        meaning = f"{HOLDING_PERCENT}% meet the goals, and no queue builds up" if sweep.goals else "No queue builds up"
        if knee.rate and overlay.knee and (earlier := overlay.knee.rate):
            meaning = f"{percent(knee.rate / earlier)} from {size(earlier)} at {overlay_commit}"
        href = view.link("history", series=knee.series_id, point=chosen.commit.short)
        value = f"{size(knee.rate)} requests/s" if knee.rate else "None"
        yield blocks.tile("Knee: the highest rate that holds", value, meaning if knee.rate else None, href)
    for name, limit_s in sweep.limits_s.items():
        yield blocks.tile(
            f"Goal: {_LATENCY_TITLES[name].lower()}", format_value(limit_s, "seconds"), "At most, for each request"
        )


def _notices(sweep: RateSweep) -> Iterable[Node]:
    if sweep.knee and sweep.knee.failure:
        yield blocks.notice(f"The search failed: {shorten(sweep.knee.failure, 200)}.", "broken")
    if failed := sweep.failed_rates:
        rate, reason = next(iter(failed.items()))
        warning = f"At {size(rate)} requests a second: {shorten(reason, 200)}. A cross shows only the whole answers."
        yield blocks.notice(warning, "broken")
    if saturated := sweep.saturated_rates:
        rates = ", ".join(map(size, saturated))
        warning = (
            f"Saturated at {rates} requests a second, in grey: a queue built up, so times grow with the run's length."
        )
        yield blocks.notice(warning, "warning")


def _cards(snapshot: Snapshot, sweep: RateSweep, view: View, overlay: RateSweep, overlay_commit: str) -> Iterable[Node]:
    searches = {one.knee.series_id for one in (sweep, overlay) if one.knee}

    def budget_of(series_id: int) -> Budget:
        """A search's trials lead to its series, whose budget is a rate."""
        return Budget() if series_id in searches else snapshot.budget(series_id)

    for chart in _CHARTS:
        lines = [
            Line(label, index, curves[name], commit)
            for curves, commit in ((sweep.curves, ""), (overlay.curves, overlay_commit))
            for index, (label, name) in enumerate(chart.lines.items())
            if name in curves
        ]
        if lines:
            goal = HOLDING_PERCENT if ATTAINMENT in chart.lines.values() else sweep.limits_s.get(chart.latency)
            marks = RateMarks(goal, sweep.knee.rate if sweep.knee else None, sweep.saturated_rates)
            figure = rate_figure(lines, chart.unit, lambda one: view.link("history", series=one), budget_of, marks)
            drawing = blocks.chart(f"load {chart.title}", figure, f"{chart.title} against request rate")
            yield blocks.card(drawing, title=chart.title)


def _table(chosen: Selection, view: View) -> Table:
    curves, failures = chosen.sweep.curves, chosen.sweep.failed_rates
    remarks = {rate: f"Saturated: {share:.0f}% was not served" for rate, share in chosen.sweep.saturated_rates.items()}
    columns = [Column(RATE, "Requests/s", numeric=True)]
    rates = sorted({point.params[RATE] for curve in curves.values() for point in curve.points})
    rows = {
        rate: {RATE: Entry(rate, size(rate)), "failure": Entry(joined(failures.get(rate), remarks.get(rate)) or None)}
        for rate in rates
    }
    for chart in _CHARTS:
        for label, name in ((label, name) for label, name in chart.lines.items() if name in curves):
            heading = f"{chart.title} {label}" if len(chart.lines) > 1 else chart.title
            columns.append(Column(f"{name} ({chart.unit})", heading, numeric=True))
            for params, value, series_id, failure in curves[name].points:
                href = view.link("history", series=series_id, point=chosen.commit.short)
                rows[params[RATE]][columns[-1].name] = tables.value_entry(None if failure else value, chart.unit, href)
    return Table([*columns, Column("failure", "Failure")], list(rows.values()))


def _toolbar(chosen: Selection, versus: Commit | None) -> Node:
    traits = {key: _traits(series[0]) for key, series in chosen.workloads.items()}
    counts = Counter(canonical_json(pair) for found in traits.values() for pair in found.items())

    def is_telling(name: str, value: object) -> bool:
        return name in ("model", "context_length", "dataset", "trace", BAND) or counts[
            canonical_json([name, value])
        ] < len(traits)

    labels = {
        key: describe({name: value for name, value in found.items() if is_telling(name, value)}) or str(found["suite"])
        for key, found in traits.items()
    }
    goals = {one or _NO_GOALS: one or "None" for one in chosen.sweep.all_goals}
    return controls.toolbar(
        controls.select("workload", "Workload", labels, chosen.key, resets="commit versus goals sort", grow=2),
        *([controls.select("goals", "Goals", goals, chosen.sweep.goals or _NO_GOALS)] if len(goals) > 1 else []),
        *controls.commit_selects(chosen.commits, chosen.commit, versus),
    )


def _traits(series: Series) -> dict[str, object]:
    place = {"suite": series.suite, "machine": " ".join(filter(None, [series.machine.name, series.environment]))}
    return workload_params(series) | place
