"""Draws a run as one self-contained SVG: length across, depth down, and each length's cost beneath."""

from collections.abc import Sequence
from html import escape
from statistics import median

from longwatch.benchmarks.workloads.needle.plan import Settings
from longwatch.measure.needle.records import Record, mean_score, score_of
from longwatch.measure.needle.summary import by_length, describe_score, figures, num_correct
from longwatch.results.text import printable
from longwatch.results.units import format_duration

_MARGIN, _LEFT, _TOP = 20, 118, 98
_ROW, _FIGURE_ROW, _GAP = 42, 20, 3
_MIN_COLUMN, _MIN_SCORE_COLUMN, _MIN_WIDTH = 76, 112, 460
# Missed, half found and found. They differ in lightness too, and every square says its count.
_COLOURS = ((240, 140, 84), (247, 222, 160), (168, 224, 208))
_STYLE = (
    "text{font:12px system-ui,-apple-system,'Segoe UI',Helvetica,Arial,sans-serif;fill:#171c26;text-anchor:middle}"
    ".l{text-anchor:start}.r{text-anchor:end}.m{fill:#5a6475}.b{font-weight:600;font-size:13px}.s{font-size:11px}"
    ".h{font-weight:600;font-size:16px}"
)


def heatmap_svg(settings: Settings, records: Sequence[Record]) -> str:
    columns, depths = by_length(records), sorted({record["depth_percent"] for record in records})
    costs = figures(columns)
    if not settings.has_own_needle:
        costs = {"Score": [describe_score(settings, column) for column in columns.values()]} | costs
    step = max(_MIN_SCORE_COLUMN if "Score" in costs else _MIN_COLUMN, (_MIN_WIDTH - _LEFT - _MARGIN) // len(columns))
    bottom = _TOP + _ROW * len(depths)
    width, height = _LEFT + step * len(columns) + _MARGIN, bottom + _FIGURE_ROW * len(costs) + 46
    title = settings.model.rstrip("/").rpartition("/")[2]
    found = f"{num_correct(records)} of {len(records)} found"
    parts = [
        f"<title>{_plain(f'Needle test of {title}: {found}')}</title><style>{_STYLE}</style>",
        f'<rect x=".5" y=".5" width="{width - 1}" height="{height - 1}" rx="10" fill="#fff" stroke="#e2e5ea"/>',
        _text(_MARGIN, 34, _fitted(title, (width - 170) // 9), "l h"),
        _text(width - _MARGIN - _GAP, 34, found, "r b"),
        _text(_MARGIN, 54, _fitted(settings.describe(), (width - 2 * _MARGIN) // 6), "l m"),
        _text(_LEFT - 12, _TOP - 10, "Tokens", "r m"),
        *(_text(_LEFT - 12, _TOP + _ROW * row + 24, f"Depth {one:g}%", "r m") for row, one in enumerate(depths)),
        *(_text(_LEFT - 12, bottom + _FIGURE_ROW * row + 18, name, "r m") for row, name in enumerate(costs)),
        _text(_MARGIN, height - 15, "A square shows needles found, and the time to the first token.", "l m s"),
    ]
    for number, (length, column) in enumerate(columns.items()):
        left = _LEFT + step * number
        middle = left + (step - _GAP) // 2
        parts.append(_text(middle, _TOP - 10, f"{length:,}", "b"))
        for row, depth in enumerate(depths):
            rounds = [record for record in column if record["depth_percent"] == depth]
            parts += _square(left, _TOP + _ROW * row, step - _GAP, rounds)
        for row, texts in enumerate(costs.values()):
            parts.append(_text(middle, bottom + _FIGURE_ROW * row + 18, texts[number]))
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">', *parts, "</svg>\n"])


def _square(left: int, top: int, width: int, rounds: Sequence[Record]) -> list[str]:
    colour = _colour(mean_score(rounds)) if rounds else "#f0f2f5"
    shape = f'<rect x="{left}" y="{top}" width="{width}" height="{_ROW - _GAP}" rx="4" fill="{colour}"/>'
    if not rounds:
        return [shape]
    is_partly_right = any(0 < score_of(one) < 1 for one in rounds)
    found = f"{mean_score(rounds):.0%}" if is_partly_right else f"{num_correct(rounds)}/{len(rounds)}"
    return [
        shape,
        _text(left + width // 2, top + 17, found, "b"),
        _text(left + width // 2, top + 32, format_duration(median(one["first_token_s"] for one in rounds)), "s"),
    ]


def _colour(accuracy: float) -> str:
    low, high, share = (*_COLOURS[:2], 2 * accuracy) if accuracy < 0.5 else (*_COLOURS[1:], 2 * accuracy - 1)
    return "#" + bytes(round(start + (end - start) * share) for start, end in zip(low, high, strict=True)).hex()


def _text(x: int, y: int, text: str, classes: str = "") -> str:
    return f'<text x="{x}" y="{y}"' + (f' class="{classes}"' if classes else "") + f">{_plain(text)}</text>"


def _fitted(text: str, num_characters: int) -> str:
    return text if len(text) <= num_characters else text[: num_characters - 1] + "…"


def _plain(text: str) -> str:
    """XML has no way to write a control character."""
    return escape(printable(text), quote=False)
