"""A server's latency against request rate, from `longwatch load` or an imported `vllm bench serve`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256

from longwatch.dashboard.figures.load import RateLine, RatePoint, rate_figure
from longwatch.dashboard.pages.page import Page
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import Column, Entry, Table
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import blocks, controls
from longwatch.dashboard.widgets.blocks import Node
from longwatch.dashboard.widgets.grid import grid
from longwatch.dashboard.wording import describe, shorten, size
from longwatch.results.records import Commit, Series, Status, canonical_json
from longwatch.results.reports.text import reason_summary
from longwatch.results.store import to_point
from longwatch.results.store.revisions import resolve
from longwatch.results.sweeps.curves import is_number
from longwatch.results.units import format_value

_RATE = "request_rate"
# Our name for each latency, its title, and vLLM's name.
_LATENCIES = (
    ("time_to_first_token", "First token", "ttft"),
    ("end_to_end_time", "End to end", "e2el"),
    ("inter_token_time", "Between tokens", "itl"),
    ("time_per_output_token", "Per output token", "tpot"),
)
# A chart's title, and the label and metric of each of its lines.
_CHARTS = {
    **{title: {"p50": f"{name}_p50", "p99": f"{name}_p99"} for name, title, _ in _LATENCIES},
    "Output throughput": {"tokens": "output_throughput"},
    "Peak memory": {"resident": "peak_memory"},
}
_OUR_NAMES = {
    f"{theirs}_{short}": f"{name}_{ours}"
    for name, _, short in _LATENCIES
    for theirs, ours in (("median", "p50"), ("p99", "p99"))
}


@dataclass(frozen=True)
class _Choice:
    """`workloads` holds the series that differ only in their rate, under a key that suits a URL."""

    workloads: Mapping[str, Sequence[Series]]
    key: str
    commits: Sequence[Commit]
    commit: Commit

    @property
    def series(self) -> Sequence[Series]:
        return self.workloads[self.key]

    def unit(self, name: str) -> str:
        return next((one.unit for one in self.series if _name(one) == name), "")


def draw(snapshot: Snapshot, view: View) -> Node:
    top = blocks.heading("Load", "A server's latency against request rate, counted from each request's arrival.")
    choice = _choose(snapshot, view)
    if choice is None:
        example = "load http://127.0.0.1:8000 --request-rate 1,2,4 --project my-server --commit 1.0"
        advice = "Sweep the rate against any OpenAI-compatible server, and its curves appear here."
        return [top, blocks.empty_state("No request rates were measured", advice, controls.command(*example.split()))]
    versus = resolve(snapshot.store, view.get("versus")) if view.get("versus") else None
    page = [top, _toolbar(choice, versus)]
    points = _read(snapshot, choice.series, choice.commit)
    if not points:
        newest = blocks.link_button("Show the newest results", view.changed(commit=None))
        advice = f"This workload was not measured at {choice.commit.short}."
        return [*page, blocks.empty_state("No curves at this commit", advice, newest)]
    overlay = _read(snapshot, choice.series, versus) if versus else {}
    if versus and not overlay:
        page.append(blocks.notice(f"This workload was not measured at {versus.short}; overlay another."))
    if failed := _failures(points):
        rate, reason = next(iter(failed.items()))
        warning = f"At {size(rate)} requests a second: {shorten(reason, 200)}. A cross shows only the whole answers."
        page.append(blocks.notice(warning, "broken"))
    return [
        *page,
        blocks.columns(_cards(choice, view, points, overlay, versus.short if versus else "")),
        blocks.section("All rates", None, controls.download(view)),
        grid(view, _table(choice, view, points)),
    ]


def table(snapshot: Snapshot, view: View) -> Table:
    choice = _choose(snapshot, view)
    return _table(choice, view, _read(snapshot, choice.series, choice.commit)) if choice else Table((), ())


def _choose(snapshot: Snapshot, view: View) -> _Choice | None:
    store, workloads = snapshot.store, snapshot.remember("load workloads", lambda: _find_workloads(snapshot))
    if not workloads:
        return None
    key = view.choice("workload", workloads, next(iter(workloads)))
    commits = snapshot.remember(("load commits", key), lambda: _commits(snapshot, workloads[key]))
    if not commits:
        return None
    on_line = [commit for commit in commits if commit.hash in store.line_position] or commits
    return _Choice(workloads, key, commits, resolve(store, view.get("commit")) if view.get("commit") else on_line[-1])


def _find_workloads(snapshot: Snapshot) -> dict[str, list[Series]]:
    """Those with the most cells at the newest commit come first."""
    drawn, workloads = {name for lines in _CHARTS.values() for name in lines.values()}, defaultdict(list)
    for one in snapshot.store.series.values():
        if is_number(one.params.get(_RATE)) and _name(one) in {*drawn, "failed_requests"}:
            identity = [one.suite, {**one.params, _RATE: None}, one.machine.fingerprint, one.environment]
            workloads[sha256(canonical_json(identity).encode()).hexdigest()[:8]].append(one)
    latest = snapshot.points_at(snapshot.measured[-1].hash) if snapshot.measured and workloads else {}
    return dict(sorted(workloads.items(), key=lambda item: -sum(one.id in latest for one in item[1])))


def _commits(snapshot: Snapshot, series: Sequence[Series]) -> list[Commit]:
    store, one_a_cell = snapshot.store, {(one.cell, one.version): one.id for one in reversed(series)}
    run_ids = {one.run_id for one in store.observations(series_ids=one_a_cell.values())}
    return [commit for commit in store.commits if not run_ids.isdisjoint(store.run_ids[commit.hash])]


def _read(snapshot: Snapshot, series: Sequence[Series], commit: Commit) -> dict[str, list[RatePoint]]:
    """By metric. One failed metric marks its whole cell: an imported one keeps the survivors' figures as values."""
    by_series = defaultdict(list)
    for observation in snapshot.store.observations_at(commit.hash, [one.id for one in series]):
        by_series[observation.series_id].append(observation)
    values, failures = {}, {}
    for one in (one for one in series if one.id in by_series):
        point, rate = to_point(commit, by_series[one.id]), one.params[_RATE]
        if point.status is Status.FAILED:
            failures[rate] = reason_summary(point.reason)
            partial = (by_series[one.id][-1].details or {}).get("of_completed")
            values[_name(one), rate] = partial if is_number(partial) else None, one.id
        elif point.status is Status.OK:
            values[_name(one), rate] = point.value, one.id
    points = defaultdict(list)
    for (name, rate), (value, series_id) in sorted(values.items()):
        points[name].append(RatePoint(rate, value, series_id, failures.get(rate, "")))
    return dict(points)


def _cards(
    choice: _Choice,
    view: View,
    points: Mapping[str, Sequence[RatePoint]],
    overlay: Mapping[str, Sequence[RatePoint]],
    overlay_name: str,
) -> Iterable[Node]:
    for title, names in _CHARTS.items():
        lines = [
            RateLine(
                f"{label} at {overlay_name}" if source is overlay else label, index, source[name], source is overlay
            )
            for source in (points, overlay)
            for index, (label, name) in enumerate(names.items())
            if name in source
        ]
        if lines:
            unit = next(filter(None, map(choice.unit, names.values())), "")
            figure = rate_figure(lines, unit, lambda one: view.link("history", series=one), from_zero=unit != "seconds")
            yield blocks.card(blocks.chart(f"load {title}", figure, f"{title} against request rate"), title=title)


def _table(choice: _Choice, view: View, points: Mapping[str, Sequence[RatePoint]]) -> Table:
    failures, columns = _failures(points), [Column(_RATE, "Requests/s", 110, numeric=True)]
    rates = sorted({point.rate for found in points.values() for point in found})
    rows = {rate: {_RATE: Entry(rate, size(rate)), "failure": Entry(failures.get(rate))} for rate in rates}
    for title, names in _CHARTS.items():
        for label, name in ((label, name) for label, name in names.items() if name in points):
            unit, heading = choice.unit(name), f"{title} {label}" if len(names) > 1 else title
            columns.append(Column(f"{name} ({unit})", heading, 30 + 7 * len(heading), 1, numeric=True))
            for rate, value, series_id, failure in points[name]:
                href = view.link("history", series=series_id, point=choice.commit.short)
                entry = (
                    Entry(None, "Failed", href, "broken") if failure else Entry(value, format_value(value, unit), href)
                )
                rows[rate][columns[-1].name] = entry
    return Table([*columns, Column("failure", "Failure", 420, grow=3)], list(rows.values()))


def _toolbar(choice: _Choice, versus: Commit | None) -> Node:
    traits = {key: _traits(series[0]) for key, series in choice.workloads.items()}
    counts = Counter(canonical_json(pair) for found in traits.values() for pair in found.items())
    labels = {
        key: describe(
            {
                name: value
                for name, value in found.items()
                if name in ("model", "context_length") or counts[canonical_json([name, value])] < len(traits)
            }
        )
        or str(found["suite"])
        for key, found in traits.items()
    }
    return controls.toolbar(
        controls.select("workload", "Workload", labels, choice.key, resets="commit versus sort", grow=2),
        controls.commit_select("commit", "Commit", choice.commits, choice.commit),
        controls.commit_select("versus", "Overlay", choice.commits, versus, blank="A second commit")
        if len(choice.commits) > 1 or versus
        else None,
    )


def _traits(series: Series) -> dict[str, object]:
    place = {"suite": series.suite, "machine": " ".join(filter(None, [series.machine.name, series.environment]))}
    return {name: value for name, value in series.params.items() if name != _RATE} | place


def _failures(points: Mapping[str, Sequence[RatePoint]]) -> dict[float, str]:
    return dict(sorted({one.rate: one.failure for found in points.values() for one in found if one.failure}.items()))


def _name(series: Series) -> str:
    return _OUR_NAMES.get(series.name, series.name)


PAGE = Page("load", "Load", draw, table)
