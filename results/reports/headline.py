"""The sentence with which every verdict begins, and what follows it, for a terminal and for Markdown."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from longwatch.results.params import is_number
from longwatch.results.records import Commit, Kind, Series
from longwatch.results.settings import describe_breach
from longwatch.results.store.commands import Step
from longwatch.results.text import counted, escape_markdown, one_line, reason_summary
from longwatch.results.units import format_value
from longwatch.results.wording import SEPARATOR, Captions, describe, metric_title, param_phrases, percent, shorten

MAX_SUBJECT_LENGTH = 72
_MAX_NAME_LENGTH = 80
_LENGTH = "context_length"
_LINES_ON_A_SCREEN = 24


class Change(NamedTuple):
    """A failure has no value `after`. `budget` is the limit that the value is past."""

    series: Series
    before: float | None
    after: float | None
    ratio: float | None
    budget: float | None = None


@dataclass(frozen=True)
class Summary:
    """What a reader needs first. Each of `facts` is a heading and its sentence. All of it may hold users' text."""

    headline: str
    facts: Sequence[tuple[str, str]] = ()
    steps: Sequence[Step] = ()

    @property
    def fields(self) -> dict[str, str | None]:
        """For JSON."""
        return {"headline": self.headline, "command": self.steps[0].command if self.steps else None}

    def gives_every_reason(self, reasons: Iterable[str]) -> bool:
        """Whether all these failures have the cause that it names, which a table then need not repeat."""
        return all(("Why", reason_summary(reason)) in self.facts for reason in reasons)

    def terminal(self, label: str) -> list[str]:
        lines = [f"{label}: {one_line(self.headline)}", *(f"  {name}: {one_line(text)}" for name, text in self.facts)]
        return lines + [line for step in self.steps for line in (f"  {step.purpose}:", f"    {step.command}")]

    def reminder(self, lines: Sequence[str]) -> list[str]:
        """For the end of output so long that its beginning has left the screen."""
        is_long = len(lines) > _LINES_ON_A_SCREEN
        return ["", *Summary(self.headline, (), self.steps[:1]).terminal("Verdict")] if is_long else []

    def markdown(self, start: str) -> list[str]:
        """`start` begins the heading. An indented command is a code block that nothing in it can end."""
        lines = [f"{start} {escape_markdown(self.headline)}", ""]
        lines += [f"- **{name}:** {escape_markdown(text)}" for name, text in self.facts] + [""] * bool(self.facts)
        return lines + [line for step in self.steps for line in (f"{step.purpose}:", "", f"    {step.command}", "")]


class Headlines:
    """Names a series by what tells it from the others that are given."""

    def __init__(self, series: Collection[Series], captions: Captions | None = None) -> None:
        self._captions = captions or Captions(series)
        self._benchmarks, self._suites = defaultdict(list), defaultdict(set)
        for one in series:
            self._benchmarks[one.benchmark].append(one)
            self._suites[one.name].add(one.suite)

    def of(self, change: Change, when: str = "", verb: str = "is") -> str:
        """Such as "Time to first token is 31% slower at 8,000 tokens, since 1a2b3c4d (Rewrite the loop)"."""
        series, name = change.series, metric_title(change.series)
        if change.after is None:
            name = f"The {series.suite} benchmark" if name != series.benchmark else name
            state = f"{verb} failing"
        elif change.budget is not None:
            state = "of " + describe_breach(change.after, change.budget, series.unit).replace(" is ", f" {verb} ", 1)
        else:
            is_count = series.unit == "count" and name != series.benchmark and name.endswith("s")
            name, state = f"The number of {name.lower()}" if is_count else name, f"{verb} {_amount(change)}"
        where = self._where(series, is_suite_named=change.after is None)
        return f"{shorten(name, _MAX_NAME_LENGTH)} {state}{where}" + f", {when}" * bool(when)

    def _where(self, series: Series, *, is_suite_named: bool) -> str:
        """Its length, and what else in its caption tells it from the benchmark's other series."""
        length, siblings = series.params.get(_LENGTH), self._benchmarks[series.benchmark]
        said = {
            name: value
            for name, value in series.params.items()
            if (name == _LENGTH and is_number(value)) or all(one.params.get(name) == value for one in siblings)
        }
        needless = [*param_phrases(said), series.suite * (is_suite_named or len(self._suites[series.name]) == 1)]
        needless += [series.machine.name] * all(one.machine == series.machine for one in siblings)
        parts = [part for part in self._captions.of(series).split(SEPARATOR) if part and part not in needless]
        if len(caption := ", ".join(parts)) > _MAX_NAME_LENGTH:  # Paths differ at their ends.
            caption = shorten(caption, _MAX_NAME_LENGTH // 2) + caption[-_MAX_NAME_LENGTH // 2 :]
        at = f" at {describe({_LENGTH: length})}" if is_number(length) else ""
        return f"{at} ({caption})" if caption else at


def named(commit: Commit) -> str:
    return f"{commit.short} ({shorten(commit.subject, MAX_SUBJECT_LENGTH)})" if commit.subject else commit.short


def since(commit: Commit, num_unmeasured: int = 0) -> str:
    """`num_unmeasured` commits before it may be the cause instead."""
    others = f"one of the {counted(num_unmeasured, 'commit')}" if num_unmeasured > 1 else "the commit"
    return f"since {named(commit)}" + f" or {others} before it" * bool(num_unmeasured)


def _amount(change: Change) -> str:
    """A percentage, but for a score, a share, a value near zero or a leap, which their two values tell better."""
    series, before, after, ratio = change[:4]
    assert before is not None and after is not None
    direction = "up" if after > before else "down"
    if ratio is not None and min(before, after) > 0 and abs(ratio - 1) >= 0.001:
        if series.kind is Kind.LATENCY and ratio > 1:
            return f"{percent(ratio).lstrip('+')} slower"
        is_share = series.kind is Kind.ACCURACY or series.unit in ("%", "fraction")
        if not is_share and 0.01 < ratio < 3:
            return f"{'up' if ratio > 1 else 'down'} {percent(ratio).lstrip('+−')}"
    values = [format_value(one, series.unit) for one in (before, after)]
    if values[0] == values[1]:
        return f"{direction} by {format_value(abs(after - before), series.unit)}"
    return f"{direction} from {values[0]} to {values[1]}"
