"""How cost grows with context length and batch size, and what sparsity and fp8 buy."""

from collections.abc import Mapping, Sequence

from dash import html

from longwatch.dashboard.pages.page import Page
from longwatch.dashboard.pages.scaling_charts import (
    Subject,
    Sweep,
    cells_table,
    charts,
    choose_sweep,
    find_subjects,
    read_sweep,
)
from longwatch.dashboard.peers import peer_curves
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import Table
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import blocks, controls
from longwatch.dashboard.widgets.blocks import Node
from longwatch.dashboard.widgets.grid import grid
from longwatch.dashboard.wording import describe, metric_title, param_phrases, param_value, percent, size, title
from longwatch.results.records import Kind, Series, canonical_json
from longwatch.results.store.revisions import resolve
from longwatch.results.sweeps.curves import FEATURES, Effect, departures, find_curves, find_effects

_MAX_CHARTS = 4
_MAX_EFFECTS = 4
_SUBJECT_LABELS = {"suite": "Benchmark", "model": "Model", "machine": "Machine"}


def draw(snapshot: Snapshot, view: View) -> Node:
    top = blocks.heading("Scaling", "How cost grows with the size of the work. Both axes are logarithmic.")
    sweep = choose_sweep(snapshot, view)
    if sweep is None:
        advice = "Scaling needs a benchmark with a numeric parameter, such as a context length or a batch size."
        history = blocks.link_button("See the histories", view.link("history"))
        return [top, blocks.empty_state("Nothing here has a size to vary", advice, history)]
    subjects, overlay = find_subjects(snapshot), None
    if view.get("versus"):
        other = resolve(snapshot.store, view.get("versus"))
        overlay = read_sweep(snapshot, sweep.subject, subjects[sweep.subject], other)
    page = [top, _toolbar(snapshot, subjects, sweep, overlay)]
    if not sweep.readings or not sweep.axes:
        newest = blocks.link_button("Show the newest results", view.changed(commit=None))
        advice = f"This benchmark was not measured over several sizes at {sweep.commit.short}."
        return [*page, blocks.empty_state("No curves at this commit", advice, newest)]
    if overlay and not overlay.readings:
        page.append(blocks.notice(f"This benchmark was not measured at {overlay.commit.short}; overlay another."))
    axis = view.choice("axis", sweep.axes, sweep.axes[0])
    axes = {name: title(name) for name in sweep.axes}
    note = "In the legends, nᵏ is the fitted growth: n¹ is linear, n² quadratic. Click a point for its history."
    if peers := peer_curves(snapshot.store, subjects[sweep.subject][0]):
        note += " Other engines, in grey, are as “make peers” last measured them on this hardware."
    switch = controls.segments("axis", "Axis", axes, axis) if len(axes) > 1 else None
    return [
        *page,
        blocks.section(f"Against {title(axis).lower()}", note, switch),
        blocks.columns(charts(sweep, view, axis, list(sweep.metrics)[:_MAX_CHARTS], overlay, peers)),
        *effects(sweep),
        blocks.section("All cells", None, [controls.search(view, "Search cells"), controls.download(view)]),
        grid(view, cells_table(sweep, view)),
    ]


def table(snapshot: Snapshot, view: View) -> Table:
    sweep = choose_sweep(snapshot, view)
    return cells_table(sweep, view) if sweep else Table((), ())


def effects(sweep: Sweep) -> list[Node]:
    """Sparse against dense, fp8 against unquantised, and the other settings that were varied alone."""
    found: dict[str, dict[str, Effect]] = {}
    for name, readings in list(sweep.readings.items())[:_MAX_CHARTS]:
        for effect in find_effects(find_curves(readings, sweep.axes[0]), sweep.base):
            found.setdefault(canonical_json([effect.switched, effect.curve.settings]), {})[name] = effect

    def rank(by_metric: Mapping[str, Effect]) -> tuple[bool, int, tuple[str, ...]]:
        effect = next(iter(by_metric.values()))
        return (
            effect.switched[0] not in FEATURES,
            len(departures(effect.reference.settings, sweep.base)),
            effect.switched,
        )

    cards = [_effect_card(sweep, one) for one in sorted(found.values(), key=rank)[:_MAX_EFFECTS]]
    note = "The change in each metric when a setting is switched and all else stays equal."
    return [blocks.section("What each setting buys", note), blocks.columns(cards)] if cards else []


def _effect_card(sweep: Sweep, by_metric: Mapping[str, Effect]) -> Node:
    first = next(iter(by_metric.values()))
    sides = [
        " and ".join(param_phrases({name: curve.settings[name] for name in first.switched}))
        for curve in (first.curve, first.reference)
    ]
    pair = " against ".join(sides)
    positions = sorted({x for effect in by_metric.values() for x in effect.ratios})[-5:]
    header = html.Tr([html.Th(title(first.curve.axis)), *(html.Th(size(x)) for x in positions)])
    rows = [
        html.Tr([html.Th(metric_title(sweep.metrics[name])), *_changes(effect, positions)])
        for name, effect in by_metric.items()
    ]
    name = next(iter(by_metric))
    shared = describe(departures(first.reference.settings, sweep.base))
    remarks = [f"Both with {shared}." if shared else "", _crossover(sweep.metrics[name], first)]
    return blocks.card(
        html.Div(html.Table([html.Thead(header), html.Tbody(rows)], className="numbers"), className="scrolls"),
        title=pair if pair.startswith("fp8") else pair[0].upper() + pair[1:],
        note=" ".join(filter(None, remarks)),
    )


def _changes(effect: Effect, positions: Sequence[float]) -> list[Node]:
    ratios = effect.ratios
    return [html.Td(percent(ratios[x]) if x in ratios else "–") for x in positions]


def _crossover(metric: Series, effect: Effect) -> str:
    if metric.kind is not Kind.LATENCY or "attn_type" not in effect.switched:
        return ""
    if effect.crossover:
        rounded = describe({effect.curve.axis: float(f"{effect.crossover:.2g}")})
        return f"Crossover: faster from about {rounded} on, by {metric_title(metric).lower()}."
    if effect.wins_clearly:
        return "No crossover: it is faster wherever both were measured."
    return "No crossover yet: it is not clearly faster where both were measured."


def _toolbar(snapshot: Snapshot, subjects: Mapping[Subject, object], sweep: Sweep, overlay: Sweep | None) -> Node:
    selects = []
    for depth, (name, label) in enumerate(_SUBJECT_LABELS.items()):
        values = [one[depth] for one in subjects if one[:depth] == sweep.subject[:depth] and one[depth]]
        if len(options := {value: param_value(name, value) for value in values}) > 1 or (values and name != "machine"):
            selects.append(controls.select(name, label, options, sweep.subject[depth], resets="commit sort q"))
    commits = snapshot.store.commits
    return controls.toolbar(
        *selects,
        controls.commit_select("commit", "Commit", commits, sweep.commit),
        controls.commit_select(
            "versus", "Overlay", commits, overlay.commit if overlay else None, blank="A second commit"
        )
        if len(commits) > 1
        else None,
    )


PAGE = Page("scaling", "Scaling", draw, table)
