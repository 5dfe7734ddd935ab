"""Words an alert for a chat, and wraps it as each service wants it. Whatever came from a user stays text."""

import html
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from longwatch.results.alerts.shifts import Alert, Shift
from longwatch.results.reports.headline import Headlines, Summary
from longwatch.results.reports.summaries import shift_headline, worst_shifts
from longwatch.results.text import counted, one_line, reason_summary
from longwatch.results.units import format_change, format_value

Payload = dict[str, Any]

_MAX_SERIES = 5
_MAX_COMMAND_LENGTH = 400
_DISCORD_MAX_LENGTH = 2000
_DISCORD_SUPPRESS_EMBEDS = 1 << 2
_TEAMS_MAX_BYTES = 28_000


class Line(NamedTuple):
    text: str
    is_command: bool = False


def alert_lines(
    project: str, summary: Summary, shifts: Sequence[Shift], headlines: Headlines, has_grown: bool
) -> list[Line]:
    shown = worst_shifts(shifts, _MAX_SERIES)
    texts = [f"{project}{', worse than reported before' * has_grown}: {summary.headline}"]
    lines = list(map(_defused, texts + [f"{name}: {text}" for name, text in summary.facts[:2]]))
    for purpose, command in summary.steps:
        # A command is sent exactly or not at all, so none may hold what a chat reads as a link or as the end of code.
        if len(command) <= _MAX_COMMAND_LENGTH and not re.search(r"(?i)`|https?://|www\.|\{\{", command):
            lines += [Line(f"{purpose}:"), Line(command, is_command=True)]
    texts = [f"{name}: {text}" for name, text in summary.facts[2:]]
    texts += [_bullet(shift, headlines) for shift in shown]
    texts += [f"and {counted(len(shifts) - len(shown), 'more series')}"] * (len(shifts) > len(shown))
    return lines + list(map(_defused, texts))


def _defused(text: str) -> Line:
    """A zero-width space keeps a commit's subject from becoming a link, or calling a whole channel."""
    return Line(re.sub(r"(?i)@|:(?=//)|\bwww(?=\.)|\](?=\()|\{(?=\{)", "\\g<0>\u200b", one_line(text)))


def commit_link(alert: Alert) -> str:
    """An imported file can give anything as a commit's address."""
    return alert.commit.url if re.fullmatch(r"https?://[\w.~:/?#&=%+-]{1,400}", alert.commit.url, re.ASCII) else ""


def _bullet(shift: Shift, headlines: Headlines) -> str:
    start, unit = shift_headline(shift, headlines), shift.series.unit
    if shift.after is None:
        return f"• {start}: {reason_summary(shift.reason)}"
    change = "" if f" to {format_value(shift.after, unit)}" in start else format_change(shift.before, shift.after, unit)
    late = f"not measured until {shift.commit.short}" if shift.cause else ""
    details = "; ".join(filter(None, [change, *shift.past, shift.caveat, late]))
    return f"• {start}" + f": {details}" * bool(details)


def _slack(lines: Sequence[Line], link: str, fields: Payload) -> Payload:
    texts = [f"`{text}`" if is_command else text for text, is_command in lines]
    return {**fields, "text": html.escape("\n".join([*texts, link]).rstrip(), quote=False)}


def _discord(lines: Sequence[Line], link: str, fields: Payload) -> Payload:
    text = "\n".join(
        f"`{one}`" if is_command else re.sub(r"[\\*_~`|<>\[\]#]", r"\\\g<0>", one) for one, is_command in lines
    )
    # In UTF-16 units, which is the stricter way to count characters.
    room = _DISCORD_MAX_LENGTH - len(link) - 2
    if len(units := text.encode("utf-16-le")) > 2 * room:
        text = units[: 2 * room].decode("utf-16-le", "ignore").rstrip("\\") + "…"
    return {"content": f"{text}\n{link}".rstrip(), "allowed_mentions": {"parse": []}, "flags": _DISCORD_SUPPRESS_EMBEDS}


def _teams(lines: Sequence[Line], link: str, fields: Payload) -> Payload:
    """An Adaptive Card, whose text runs are not read as Markdown. A flow of one's own can use the other fields."""
    runs = [
        {"type": "TextRun", "text": text, "fontType": "Monospace" if is_command else "Default"}
        for text, is_command in lines
    ]
    runs[0]["weight"] = "Bolder"
    body = [{"type": "RichTextBlock", "inlines": [run]} for run in runs]
    card = {"type": "AdaptiveCard", "version": "1.2", "body": body}
    card["$schema"] = "http://adaptivecards.io/schemas/adaptive-card.json"
    if link:
        card["actions"] = [{"type": "Action.OpenUrl", "title": "Open the commit", "url": link}]
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "contentUrl": None, "content": card}
    others = _slack(lines, link, fields)
    while len(encode(payload := {**others, "type": "message", "attachments": [attachment]})) > _TEAMS_MAX_BYTES:
        name = max(others, key=lambda one: len(encode(others[one])))
        others[name] = others[name][: len(others[name]) // 2]
    return payload


def encode(payload: Payload) -> bytes:
    return json.dumps(payload, ensure_ascii=False).encode(errors="replace")


SERVICES: dict[str, Callable[[Sequence[Line], str, Payload], Payload]] = {
    "slack": _slack,
    "teams": _teams,
    "discord": _discord,
}
