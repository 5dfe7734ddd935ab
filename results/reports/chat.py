"""Words an alert for a chat, and wraps it as each service wants it. Whatever came from a user stays text."""

import html
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from longwatch.results.alerts.phases import first_explanation
from longwatch.results.alerts.shifts import Alert, Shift
from longwatch.results.compare.explain import Explanation
from longwatch.results.reports.proofs import proof_lines
from longwatch.results.reports.regressions import gap_and_packages
from longwatch.results.text import one_line, reason_summary
from longwatch.results.units import format_change, format_metric, format_ratio

Payload = dict[str, Any]

_MAX_SERIES = 5
_DISCORD_MAX_LENGTH = 2000
_DISCORD_SUPPRESS_EMBEDS = 1 << 2
_TEAMS_MAX_BYTES = 28_000


def alert_lines(
    project: str, alert: Alert, shifts: Sequence[Shift], explanations: Mapping[int, Explanation], has_grown: bool
) -> list[str]:
    what = f"{alert.state} regression in {', '.join(alert.categories)}"
    why = first_explanation(shifts, explanations)
    lines = [
        f"{project}: {'grown, ' * has_grown}{what} at {alert.commit.short} {alert.commit.subject}".rstrip(),
        *proof_lines(alert),
        *(f"• {format_metric(shift.series)}: {_change(shift)}" for shift in shifts[:_MAX_SERIES]),
        *[f"and {len(shifts) - _MAX_SERIES} more"] * (len(shifts) > _MAX_SERIES),
        *[f"Why: {why}"] * bool(why),
        *gap_and_packages(alert),
    ]
    # A zero-width space keeps a commit's subject from becoming a link, or calling a whole channel.
    return [re.sub(r"(?i)@|:(?=//)|\bwww(?=\.)|\](?=\()|\{(?=\{)", "\\g<0>\u200b", one_line(line)) for line in lines]


def commit_link(alert: Alert) -> str:
    """An imported file can give anything as a commit's address."""
    return alert.commit.url if re.fullmatch(r"https?://[\w.~:/?#&=%+-]{1,400}", alert.commit.url, re.ASCII) else ""


def _change(shift: Shift) -> str:
    if shift.after is None:
        return f"fails: {reason_summary(shift.reason)}"
    change = f"{format_change(shift.before, shift.after, shift.series.unit)} ({format_ratio(shift.ratio)})"
    late = f"not measured until {shift.commit.short}" if shift.cause else ""
    return "; ".join(filter(None, [shift.breach or change, *shift.past, shift.caveat, late]))


def _slack(lines: Sequence[str], link: str, fields: Payload) -> Payload:
    return {**fields, "text": html.escape("\n".join([*lines, link]).rstrip(), quote=False)}


def _discord(lines: Sequence[str], link: str, fields: Payload) -> Payload:
    text = re.sub(r"[\\*_~`|<>\[\]#]", r"\\\g<0>", "\n".join(lines))
    # In UTF-16 units, which is the stricter way to count characters.
    room = _DISCORD_MAX_LENGTH - len(link) - 2
    if len(units := text.encode("utf-16-le")) > 2 * room:
        text = units[: 2 * room].decode("utf-16-le", "ignore").rstrip("\\") + "…"
    return {"content": f"{text}\n{link}".rstrip(), "allowed_mentions": {"parse": []}, "flags": _DISCORD_SUPPRESS_EMBEDS}


def _teams(lines: Sequence[str], link: str, fields: Payload) -> Payload:
    """An Adaptive Card, whose text runs are not read as Markdown. A flow of one's own can use the other fields."""
    runs = [{"type": "TextRun", "text": line, "weight": "Default" if i else "Bolder"} for i, line in enumerate(lines)]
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


SERVICES: dict[str, Callable[[Sequence[str], str, Payload], Payload]] = {
    "slack": _slack,
    "teams": _teams,
    "discord": _discord,
}
