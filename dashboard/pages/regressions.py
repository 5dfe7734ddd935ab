"""Home: what broke, and at which commit."""

from collections import Counter
from collections.abc import Sequence

from dash import html

from longwatch.dashboard.pages.alert_card import alert_card, searchable_texts
from longwatch.dashboard.pages.history import series_table
from longwatch.dashboard.pages.overview import is_all_well, notes, status
from longwatch.dashboard.pages.scaling import cells_table, charts, choose_sweep, describe_sweep
from longwatch.dashboard.search import Search
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import Column, Entry, Table
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node, blocks, controls, tables
from longwatch.results.alerts.shifts import Alert, Shift
from longwatch.results.reports.regressions import describe_decision, without_alerts
from longwatch.results.units import format_params

_ALERTS_A_PAGE = 6
_FEW_ALERTS = 2
_STATES = {
    "open": "",
    "accepted": "An alert comes here when someone accepts its change as intended.",
    "ended": "An alert comes here when its series are no longer measured.",
    "refuted": "An alert comes here when measuring its commits again finds no regression.",
    "fixed": "An alert comes here when a later commit undoes its change.",
}
_ORDERS = {"worst": "Worst first", "newest": "Newest first"}
_CSV_COLUMNS = (
    *("commit", "subject", "last_good", "state", "category", "benchmark", "params", "machine"),
    *("before", "after", "unit", "ratio", "confidence", "reason", "note", "environment", "series", "decisions"),
)


def draw(snapshot: Snapshot, view: View) -> Node:
    alerts = snapshot.regressions.alerts
    page = [blocks.heading("Regressions", f"What got worse in {snapshot.store.project}, and at which commit.")]
    page += [*status(snapshot, view), *notes(snapshot)]
    if alerts:
        page.append(_toolbar(alerts, view))
    if _state(view) == "open" and not any(alert.state.is_open for alert in alerts):
        # There is no search field here, so a search from another tab must not hide any result.
        return [*page, all_clear(snapshot), *_latest_results(snapshot, View(view.page, {**view.query, "q": ""}))]
    if _state(view) not in map(_state_of, alerts):
        back = blocks.link_button("Show the open alerts", view.link(""))
        return [*page, blocks.empty_state(f"No {_state(view)} alerts", _STATES[_state(view)], back)]
    if not (found := _filtered(snapshot, view)):
        return [*page, tables.nothing_matches(view)]
    shown, pages = controls.paginate(view, "page", len(found), _ALERTS_A_PAGE)
    page += [alert_card(snapshot, view, alert, shifts) for alert, shifts in found[shown]]
    has_room = len(found) <= _FEW_ALERTS and _state(view) == "open" and not view.get("q")
    return [*page, *(_latest_results(snapshot, view) if has_room else [pages])]


def all_clear(snapshot: Snapshot) -> Node:
    regressions = snapshot.regressions
    advice = " It takes two measured commits to find a regression." * (regressions.num_commits < 2)
    return blocks.notice(
        [html.B(f"{without_alerts(regressions)}."), advice], "good" if is_all_well(snapshot) else "plain"
    )


def table(snapshot: Snapshot, view: View) -> Table:
    rows = [
        (
            *(alert.commit.hash, alert.commit.subject, shift.last_good.hash if shift.last_good else None),
            *(shift.state, shift.category, shift.series.benchmark, format_params(shift.series.params)),
            *(shift.series.machine.name, shift.before, shift.after, shift.series.unit, shift.ratio),
            *(shift.confidence, shift.reason, shift.note, shift.series.environment, shift.series.id),
            " ".join(" ".join(describe_decision(one)) for one in shift.decisions),
        )
        for alert, shifts in _filtered(snapshot, view)
        for shift in shifts
    ]
    columns = [Column(name, name) for name in _CSV_COLUMNS]
    return Table(columns, [dict(zip(_CSV_COLUMNS, map(Entry, row), strict=True)) for row in rows], is_searched=True)


def _state(view: View) -> str:
    return view.choice("state", _STATES)


def _state_of(alert: Alert) -> str:
    return "open" if alert.state.is_open else alert.state.value


def _toolbar(alerts: Sequence[Alert], view: View) -> Node:
    counts = Counter(_state_of(alert) for alert in alerts)
    states = {state: f"{state.capitalize()} {counts[state]:,}" for state in _STATES}
    tabs = controls.segments("state", "State", states, _state(view))
    if not counts[_state(view)]:
        return controls.toolbar(tabs)
    present = {one.category for alert in alerts for one in alert.shifts} | {view.get("kind", "all")}
    kinds = {name: name.capitalize() for name in sorted(present - {"all"})}
    kind = controls.filter_menu(view, "kind", "Kind", {"all": "All kinds", **kinds})
    order = controls.filter_menu(view, "order", "Order", _ORDERS)
    return controls.toolbar(tabs, *controls.table_tools(view, "Search commits and benchmarks", kind, order))


def _filtered(snapshot: Snapshot, view: View) -> list[tuple[Alert, list[Shift]]]:
    alerts = [alert for alert in snapshot.regressions.alerts if _state_of(alert) == _state(view)]
    if view.get("order") == "newest":
        alerts.sort(key=lambda alert: -snapshot.store.line_position[alert.commit.hash])
    kind, search = view.get("kind", "all"), Search(view.get("q"))

    def is_wanted(alert: Alert, shift: Shift) -> bool:
        return kind in ("all", shift.category) and (
            not search or search.finds(searchable_texts(snapshot, alert, shift), shift.series.params)
        )

    return [(alert, shifts) for alert in alerts if (shifts := [one for one in alert.shifts if is_wanted(alert, one)])]


def _latest_results(snapshot: Snapshot, view: View) -> list[Node]:
    """With little to triage, as after the very first run, the page shows what was measured."""
    sweep = choose_sweep(snapshot, view)
    everything = blocks.link_button("All series", view.link("history"))
    if sweep is None or "context_length" not in sweep.axes or not sweep.points:
        return [
            blocks.section("Latest results", None, everything),
            tables.grid(view, series_table(snapshot, view)),
        ]
    more = [blocks.link_button("More on scaling", view.link("scaling")), everything]
    return [
        blocks.section("Latest results", describe_sweep(sweep), more),
        blocks.columns(charts(snapshot, sweep, view, sweep.axes[0], sweep.leading_metrics)),
        tables.grid(view, cells_table(sweep, view)),
    ]
