"""Lays out text for a terminal or as Markdown. Whatever came from a user stays text in both."""

import re
from collections.abc import Sequence

from longwatch.results.params import varied_names
from longwatch.results.records import Series
from longwatch.results.units import format_params

# GitHub refuses a comment of more than 65,536 characters.
MAX_MARKDOWN_LENGTH = 60_000
_MAX_FIELD_LENGTH = 300


def printable(text: str, keep: str = "") -> str:
    """With a space for each character that could steer a terminal, but for those in `keep`."""
    return "".join(letter if letter.isprintable() or letter in keep else " " for letter in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 or noun.endswith('series') else 's'}"


def one_line(text: str) -> str:
    """Without line breaks or a terminal's control codes, and of bounded length."""
    if not text.isprintable():
        text = " ".join(printable(text).split())
    return text if len(text) <= _MAX_FIELD_LENGTH else text[: _MAX_FIELD_LENGTH - 1] + "…"


def reason_summary(reason: str) -> str:
    """The first line, and the last, which is where a traceback names its error."""
    lines = [line.strip() for line in reason.splitlines() if line.strip()] or ["no reason was recorded"]
    return lines[0] if lines[-1] in lines[0] else f"{lines[0][:150]} … {lines[-1]}"


def escape_markdown(text: str) -> str:
    escaped = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))
    escaped = escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # A zero-width space keeps a forge from notifying a user, or linking an issue or an address.
    return re.sub(r"[@#](?=\w)|:(?=//)|\bwww(?=\.)", "\\g<0>\u200b", escaped)


def plain_table(header: Sequence[str], rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    """Lines are never wrapped or cut to the terminal, so that a log can be searched for a name."""
    cells = [[one_line(cell) for cell in row] for row in _without_empty_columns(header, rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cells]


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    lines = [f"| {' | '.join(map(escape_markdown, row))} |" for row in _without_empty_columns(header, rows)]
    return [lines[0], "|" + "---|" * (lines[0].count("|") - 1), *lines[1:]]


def fit_markdown(lines: Sequence[str]) -> str:
    text = "\n".join(lines)
    if len(text.encode()) > MAX_MARKDOWN_LENGTH:
        kept = text.encode()[:MAX_MARKDOWN_LENGTH].decode(errors="ignore").rpartition("\n")[0]
        closing = "\n\n</details>" if kept.count("<details>") > kept.count("</details>") else ""
        text = f"{kept}{closing}\n\nCut short to fit a comment; `--format json` has everything."
    return text


class Labels:
    """Describes series by what tells them apart. What they all share is said once, in `shared`."""

    def __init__(self, series: Sequence[Series]) -> None:
        first, *others = [self._traits(one) for one in series] or [{}]
        varied = varied_names([first, *others])
        self._shared = {name: value for name, value in first.items() if name not in varied}
        self.shared = format_params(self._shared)
        self.varied = list(dict.fromkeys(name for one in (first, *others) for name in one if name not in self._shared))

    def of(self, series: Series) -> str:
        return format_params({name: value for name, value in self._traits(series).items() if name not in self._shared})

    @staticmethod
    def _traits(series: Series) -> dict[str, str]:
        place = {"machine": series.machine.name, "environment": series.environment}
        params = {name: str(value) for name, value in series.params.items()}
        return params | {name: value for name, value in place.items() if value and name not in params}


def _without_empty_columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[list[str]]:
    used = [index for index in range(len(header)) if any(row[index] for row in rows)]
    return [[row[index] for index in used] for row in (header, *rows)]
