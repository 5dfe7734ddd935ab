"""What each setting buys: the cards below Scaling's charts."""

from collections.abc import Iterable, Mapping, Sequence

from longwatch.dashboard.figures.curves import describe_place
from longwatch.dashboard.figures.style import format_difference
from longwatch.dashboard.table import Column, Entry, Row, Table
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node, blocks, tables
from longwatch.dashboard.widgets.cells import places
from longwatch.results.params import differences
from longwatch.results.records import Series
from longwatch.results.sweeps.curves import Effect
from longwatch.results.sweeps.scaling import Sweep
from longwatch.results.wording import describe, joined, metric_title, param_phrases, size, title

_MAX_CARDS = 4


def effects_section(sweep: Sweep, metrics: Sequence[str], view: View | None) -> list[Node]:
    found = sweep.effects(metrics)
    shown = found if view and view.get("effects") == "all" else found[:_MAX_CARDS]
    note, more = "The change in each metric when a setting is switched and all else stays equal.", None
    if len(shown) < len(found):
        note += f" These are {len(shown)} of {len(found)} such comparisons."
        more = blocks.link_button(f"Show all {len(found)}", view.changed(effects="all")) if view else None
    cards = [_card(sweep, by_metric) for by_metric in shown]
    return [blocks.section("What each setting buys", note, more), blocks.columns(cards)] if cards else []


def _card(sweep: Sweep, by_metric: Mapping[str, Effect]) -> Node:
    name, first = next(iter(by_metric.items()))
    positions = sorted({x for effect in by_metric.values() for x in (*effect.pairs, *effect.failed_at)})
    columns = [Column("metric", title(first.curve.axis)), *(Column(str(x), size(x), numeric=True) for x in positions)]
    rows = [_row(sweep.metrics[one], effect) for one, effect in by_metric.items()]
    shared = describe(differences(first.reference.settings, sweep.base))
    remarks = [f"Both with {shared}."] if shared else []
    if sweep.has_crossover(name, first):
        remarks += [_crossover(sweep.metrics[name], first), *_limits(first)]
    pair = " against ".join(_sides(first))
    return blocks.card(
        tables.plain_table(Table(columns, rows)),
        title=pair if pair.startswith("fp8") or "=" in pair.split()[0] else pair[0].upper() + pair[1:],
        note=" ".join(remarks),
    )


def _sides(effect: Effect) -> tuple[str, str]:
    own, other = effect.curve.settings, effect.reference.settings
    switched = {name: own[name] for name in effect.switched}
    only_own = {name: value for name, value in own.items() if name not in (*other, *switched, "pattern")}
    reference = param_phrases({name: other[name] for name in switched if name in other})
    return joined(" and ".join(param_phrases(switched)), describe(only_own)), " and ".join(reference) or "the default"


def _row(metric: Series, effect: Effect) -> Row:
    changes = {str(x): Entry(None, format_difference(*pair, metric.unit)) for x, pair in effect.pairs.items()}
    failures = {str(x): tables.value_entry(None, metric.unit) for x in effect.failed_at}
    return {"metric": Entry(metric_title(metric)), **changes, **failures}


def _crossover(metric: Series, effect: Effect) -> str:
    axis, by = effect.curve.axis, metric_title(metric).lower()
    if effect.crossover:
        start = size(effect.crossover if effect.crossover in effect.ratios else float(f"{effect.crossover:.2g}"))
        end = describe_place(axis, max(effect.ratios))
        return f"Crossover: faster from about {start} up to {end}, by {by}."
    if effect.clear_wins:
        return f"No crossover can be placed. It is clearly faster at {places(axis, effect.clear_wins)}, by {by}."
    return "No crossover: it is not clearly faster at any length at which both have a result."


def _limits(effect: Effect) -> Iterable[str]:
    """Where nothing can be said of which is faster."""
    curves, axis = (effect.curve, effect.reference), effect.curve.axis
    for side, curve, other in zip(_sides(effect), curves, reversed(curves), strict=True):
        if curve.failures:
            yield f"With {side}, it failed at {places(axis, curve.failures)}."
        if missing := sorted(other.values.keys() - curve.values.keys() - curve.failures.keys()):
            yield f"With {side}, it was not measured at {places(axis, missing)}."
