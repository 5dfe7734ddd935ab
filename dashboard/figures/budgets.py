"""Budgets, beside the values that they limit."""

from collections.abc import Collection, Iterable
from typing import Any

from longwatch.dashboard.figures import style
from longwatch.results.settings import Budget
from longwatch.results.units import format_value

_REACH = 4  # An axis that held a limit this many times off would flatten the values.


def near_limits(budgets: Iterable[Budget], values: Collection[float]) -> list[float]:
    """The limits for which the axis makes room. One that a value is past always gets it."""
    low, high = min(values, default=0), max(values, default=0)
    return [
        limit
        for budget in budgets
        for limit in budget.limits.values()
        if limit in (budget.passed(low), budget.passed(high))
        or (low / _REACH if low > 0 else low * _REACH) <= limit <= (high * _REACH if high > 0 else high / _REACH)
    ]


def budget_lines(budgets: Iterable[Budget], shown: Collection[float], unit: str, width: int) -> list[dict[str, Any]]:
    """A line across `width` commits for each limit. The legend also gives those that are not `shown`."""
    return [
        {
            "name": style.plain(_name(words, limit, unit) + ("" if limit in shown else " (off the chart)")),
            "x": [-width, 2 * width],
            "y": [limit, limit],
            "mode": "lines",
            "line": {"color": style.WORSE, "width": 1.5, "dash": "10px,4px"},
            "hoverinfo": "skip",
        }
        for words, limit in dict.fromkeys(one for budget in budgets for one in budget.limits.items())
    ]


def budget_marks(budgets: Iterable[tuple[float, Budget]], shown: Collection[float], unit: str) -> list[dict[str, Any]]:
    """A bar at each cell's place on the x-axis, since the cells of a curve may each have their own budget."""
    marks = list(dict.fromkeys((x, *one) for x, budget in budgets for one in budget.limits.items()))
    trace = {
        "name": "Budget" if any(limit in shown for _, _, limit in marks) else "Budget (off the chart)",
        "x": [x for x, _, _ in marks],
        "y": [limit for _, _, limit in marks],
        "mode": "markers",
        "marker": {"symbol": "line-ew-open", "size": 18, "color": style.WORSE, "line": {"width": 2}},
        "hoverinfo": "text",
        "hovertext": [style.hover(_name(words, limit, unit)) for _, words, limit in marks],
    }
    return [trace] if marks else []


def _name(words: str, limit: float, unit: str) -> str:
    return f"Budget: {words} {format_value(limit, unit)}"
