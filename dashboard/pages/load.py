"""A server's latency against request rate, from `longwatch load` or an imported `vllm bench serve`."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from longwatch.dashboard.figures.curves import Line, rate_figure
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import Column, Entry, Table
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node, blocks, controls, tables
from longwatch.dashboard.wording import describe, shorten, size
from longwatch.results.records import Commit, Series, canonical_json
from longwatch.results.sweeps.curves import Curve
from longwatch.results.sweeps.load import RATE, failed_rates, find_workloads, metric_name, read_curves, workload_commits

# A chart's title, and the label and metric of each of its lines.
_CHARTS = {
    "First token": {"p50": "time_to_first_token_p50", "p99": "time_to_first_token_p99"},
    "End to end": {"p50": "end_to_end_time_p50", "p99": "end_to_end_time_p99"},
    "Between tokens": {"p50": "inter_token_time_p50", "p99": "inter_token_time_p99"},
    "Per output token": {"p50": "time_per_output_token_p50", "p99": "time_per_output_token_p99"},
    "Output throughput": {"tokens": "output_throughput"},
    "Peak memory": {"resident": "peak_memory"},
}


@dataclass(frozen=True)
class Selection:
    workloads: Mapping[str, Sequence[Series]]
    key: str
    commits: Sequence[Commit]
    commit: Commit
    curves: Mapping[str, Curve]

    def unit(self, name: str) -> str:
        return next((one.unit for one in self.workloads[self.key] if metric_name(one) == name), "")


def draw(snapshot: Snapshot, view: View) -> Node:
    top = blocks.heading("Load", "A server's latency against request rate, counted from each request's arrival.")
    chosen = _choose(snapshot, view)
    if chosen is None:
        example = "load http://127.0.0.1:8000 --request-rate 1,2,4 --project my-server --commit 1.0"
        advice = "Sweep the rate against any OpenAI-compatible server, and its curves appear here."
        return [top, blocks.empty_state("No request rates were measured", advice, controls.command(*example.split()))]
    versus = snapshot.commit(view.get("versus"))
    page = [top, _toolbar(chosen, versus)]
    if not chosen.curves:
        newest = blocks.link_button("Show the newest results", view.changed(commit=None))
        advice = f"This workload was not measured at {chosen.commit.short}."
        return [*page, blocks.empty_state("No curves at this commit", advice, newest)]
    overlay = read_curves(snapshot.store, chosen.workloads[chosen.key], versus) if versus else {}
    if versus and not overlay:
        page.append(blocks.notice(f"This workload was not measured at {versus.short}; overlay another."))
    if failed := failed_rates(chosen.curves):
        rate, reason = next(iter(failed.items()))
        warning = f"At {size(rate)} requests a second: {shorten(reason, 200)}. A cross shows only the whole answers."
        page.append(blocks.notice(warning, "broken"))
    return [
        *page,
        blocks.columns(_cards(snapshot, chosen, view, overlay, versus.short if versus else "")),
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
    return Selection(workloads, key, commits, commit, read_curves(store, workloads[key], commit))


def _cards(
    snapshot: Snapshot, chosen: Selection, view: View, overlay: Mapping[str, Curve], overlay_commit: str
) -> Iterable[Node]:
    for title, names in _CHARTS.items():
        lines = [
            Line(label, index, curves[name], commit)
            for curves, commit in ((chosen.curves, ""), (overlay, overlay_commit))
            for index, (label, name) in enumerate(names.items())
            if name in curves
        ]
        if lines:
            unit = next(filter(None, map(chosen.unit, names.values())), "")
            figure = rate_figure(lines, unit, lambda series_id: view.link("history", series=series_id), snapshot.budget)
            yield blocks.card(blocks.chart(f"load {title}", figure, f"{title} against request rate"), title=title)


def _table(chosen: Selection, view: View) -> Table:
    failures, columns = failed_rates(chosen.curves), [Column(RATE, "Requests/s", 110, numeric=True)]
    rates = sorted({point.params[RATE] for curve in chosen.curves.values() for point in curve.points})
    rows = {rate: {RATE: Entry(rate, size(rate)), "failure": Entry(failures.get(rate))} for rate in rates}
    for title, names in _CHARTS.items():
        for label, name in ((label, name) for label, name in names.items() if name in chosen.curves):
            unit, heading = chosen.unit(name), f"{title} {label}" if len(names) > 1 else title
            columns.append(Column(f"{name} ({unit})", heading, 30 + 7 * len(heading), 1, numeric=True))
            for params, value, series_id, failure in chosen.curves[name].points:
                href = view.link("history", series=series_id, point=chosen.commit.short)
                rows[params[RATE]][columns[-1].name] = tables.value_entry(None if failure else value, unit, href)
    return Table([*columns, Column("failure", "Failure", 420, grow=3)], list(rows.values()))


def _toolbar(chosen: Selection, versus: Commit | None) -> Node:
    traits = {key: _traits(series[0]) for key, series in chosen.workloads.items()}
    counts = Counter(canonical_json(pair) for found in traits.values() for pair in found.items())

    def is_telling(name: str, value: object) -> bool:
        return name in ("model", "context_length") or counts[canonical_json([name, value])] < len(traits)

    labels = {
        key: describe({name: value for name, value in found.items() if is_telling(name, value)}) or str(found["suite"])
        for key, found in traits.items()
    }
    return controls.toolbar(
        controls.select("workload", "Workload", labels, chosen.key, resets="commit versus sort", grow=2),
        *controls.commit_selects(chosen.commits, chosen.commit, versus),
    )


def _traits(series: Series) -> dict[str, object]:
    place = {"suite": series.suite, "machine": " ".join(filter(None, [series.machine.name, series.environment]))}
    return {name: value for name, value in series.params.items() if name != RATE} | place
