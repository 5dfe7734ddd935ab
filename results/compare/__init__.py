"""Compares two commits, and explains what changed."""

from longwatch.results.compare.comparison import (
    FALSE_ALARM_RATE,
    Comparison,
    Row,
    Side,
    compare,
    unjudged,
    with_budgets,
    with_notes,
)

__all__ = ["FALSE_ALARM_RATE", "Comparison", "Row", "Side", "compare", "unjudged", "with_budgets", "with_notes"]
