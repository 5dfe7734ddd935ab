"""The functions and lines that grew, as a table or JSON."""

import json
from collections.abc import Sequence

from longwatch.results.hotspots import Hotspot, Hotspots
from longwatch.results.text import one_line, plain_table
from longwatch.results.units import format_value

_MAX_ROWS = 8


def render_hotspots(hotspots: Hotspots, output_format: str = "table") -> str:
    if output_format == "json":
        return json.dumps({"summary": str(hotspots), **hotspots.to_dict()})
    lines = [one_line(hotspots.title), ""]
    for header, found in (("function", hotspots.functions), ("line in", hotspots.lines)):
        if rows := _rows(found):
            lines += [*plain_table((header, "where", "base", "head", "growth", "calling"), rows), ""]
    return "\n".join([*lines, *map(one_line, hotspots.notes), one_line(hotspots.conclusion)])


def _rows(found: Sequence[Hotspot]) -> list[list[str]]:
    return [
        [
            one.name,
            one.place,
            *(format_value(value, one.unit) for value in (one.base, one.head, one.growth)),
            one.library,
        ]
        for one in found[:_MAX_ROWS]
        if one.growth > 0
    ]
