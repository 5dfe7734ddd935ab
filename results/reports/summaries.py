"""Sums up an alert or a comparison: what got worse, by how much, at which commit, why, and what to type next."""

import socket
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from longwatch.results.alerts.phases import first_explanation
from longwatch.results.alerts.shifts import Alert, Shift, State
from longwatch.results.compare import Comparison, Row
from longwatch.results.compare.explain import Explanation
from longwatch.results.compare.next_step import Remeasuring
from longwatch.results.compare.sides import side_labels
from longwatch.results.compare.verdict import Verdict
from longwatch.results.records import Kind
from longwatch.results.reports.headline import Change, Headlines, Summary, named, since
from longwatch.results.reports.proofs import proof_facts
from longwatch.results.settings import EXACT_KINDS, category
from longwatch.results.store import Store
from longwatch.results.store.commands import Commands, Step, bench_pattern
from longwatch.results.store.revisions import WORKING_TREE
from longwatch.results.text import counted, reason_summary
from longwatch.results.units import format_change
from longwatch.results.wording import Captions, describe

_VERBS = {State.SUSPECTED: "may be", State.REFUTED: "seemed to be", State.FIXED: "was", State.ENDED: "was"}
_MAX_NAMED_COMMITS = 8


class AlertSummaries:
    """For one project's alerts. `is_whole` unless flags chose them, for then `accept` would see other alerts."""

    def __init__(
        self, store: Store, commands: Commands | None = None, captions: Captions | None = None, *, is_whole: bool = True
    ) -> None:
        self._store, self._commands, self._is_whole = store, commands or Commands.of(store), is_whole
        self.headlines = Headlines(store.series.values(), captions)

    def of(self, alert: Alert, explanations: Mapping[int, Explanation], shifts: Sequence[Shift] = ()) -> Summary:
        return summarise_alert(alert, explanations, self.headlines, shifts, self.steps(alert, shifts))

    def steps(self, alert: Alert, shifts: Sequence[Shift] = ()) -> list[Step]:
        shift = leading_shift(shifts or alert.shifts)
        if not shift.state.is_open:
            return []
        steps = [step] if (step := self._to_learn_more(alert, shift)) else []
        if shift.state is State.CONFIRMED and self._is_whole:
            steps.append(self._commands.step("If the change is intended", "accept", alert.commit.short))
        return steps

    def _to_learn_more(self, alert: Alert, shift: Shift) -> Step | None:
        store, good, bad = self._store, shift.last_good, shift.drift_end or shift.commit
        if not (again := Remeasuring(store, self._commands, [shift.series], good or bad, bad)):
            if good is None or not {good.hash, bad.hash} <= store.run_ids.keys():
                return None
            bench = bench_pattern(shift.series, [*store.series.values()], names_params=False)
            return self._commands.step("To compare the stored results", "compare", good.short, bad.short, bench=bench)
        if good is None:
            return again.step("To measure it again", "run", bad.short)
        if shift.state is State.SUSPECTED:
            # Only the machine that raised an alert can confirm it.
            is_here = again.runs[0].host == socket.gethostname() and not shift.proof
            aim = "To prove or refute it"
            return again.step(aim, "regressions", confirm=True) if is_here else again.side_by_side(aim)
        is_step = shift.budget is None and not shift.drift_end
        can_profile = shift.budget is None and shift.after is not None and not alert.hotspots
        return again.towards_a_fix(has_gap=is_step and bool(alert.unmeasured), can_profile=can_profile)


def leading_shift(shifts: Sequence[Shift]) -> Shift:
    """The worst of those in the first one's state. A counter leads only alone: it is a cause more than an effect."""
    alike = (one for one in shifts if one.state is shifts[0].state)
    return min(alike, key=lambda one: one.after is not None and one.series.kind in EXACT_KINDS)


def worst_shifts(shifts: Sequence[Shift], count: int) -> list[Shift]:
    """The worst few with the worst of each category, so that many failures do not hide a slowdown."""
    firsts = {shift.category: index for index, shift in reversed(list(enumerate(shifts)))}
    leaders = {*firsts.values(), shifts.index(leading_shift(shifts))}
    others = [index for index in range(len(shifts)) if index not in leaders]
    return [shifts[index] for index in sorted([*leaders, *others[: max(count - len(leaders), 0)]])]


def shift_headline(shift: Shift, headlines: Headlines, when: str = "") -> str:
    change = Change(shift.series, shift.before, shift.after, shift.ratio, shift.budget)
    return headlines.of(change, when, _VERBS.get(shift.state, "is"))


def summarise_alert(
    alert: Alert,
    explanations: Mapping[int, Explanation],
    headlines: Headlines,
    shifts: Sequence[Shift] = (),
    steps: Sequence[Step] = (),
) -> Summary:
    """`shifts` are those to speak of, if not all."""
    shifts = shifts or alert.distinct_shifts
    shift = leading_shift(shifts)
    when = since(alert.commit, len(alert.unmeasured))
    if shift.drift_end:
        when = f"gradually from {named(alert.commit)} to {shift.drift_end.short}"
    elif shift.last_good is None:
        when = f"ever since it was first measured, at {named(alert.commit)}"
    when += f", until {end.short}" if (end := shift.fixed_in) else ""
    cause = reason_summary(shift.reason) if shift.after is None else first_explanation([shift, *shifts], explanations)
    suspects = ", ".join(one.short for one in alert.unmeasured[:_MAX_NAMED_COMMITS])
    suspects += f" and {count:,} more" if (count := len(alert.unmeasured) - _MAX_NAMED_COMMITS) > 0 else ""
    facts = [
        ("Why", cause),
        *proof_facts(alert),
        ("Not certain", _doubt(shift)),
        ("Also affected", _by_kind(one.category for one in shifts if one is not shift and not one.state.is_gone)),
        ("Packages changed", "; ".join(alert.package_changes)),
        ("May also be the cause", suspects),
    ]
    return Summary(shift_headline(shift, headlines, when), [fact for fact in facts if fact[1]], steps)


def _by_kind(categories: Iterable[str]) -> str:
    ordered = sorted(categories, key=lambda one: one == Kind.OTHER)  # "other series" reads right only at the end
    nouns = Counter("failing benchmark" if one == "failure" else f"{one} series" for one in ordered)
    return ", ".join(counted(count, noun) for noun, count in nouns.items())


def _doubt(shift: Shift) -> str:
    return (shift.caveat or "too few runs show it so far") if shift.state is State.SUSPECTED else ""


def summarise_comparison(comparison: Comparison, headlines: Headlines | None = None) -> Summary:
    """`headlines` are the project's, for a caller who has them. Two configurations' rows need their own."""
    if (row := comparison.worst) is None:
        return Summary(_without_regression(comparison), steps=comparison.steps)
    if headlines is None or comparison.between:
        headlines = Headlines([one.series for one in comparison.rows])
    found = summarise_row(row, headlines, _sides(comparison))
    if not row.is_alarm:
        facts = [*found.facts, *(("Left out", text) for text in _gaps(comparison))]
        return Summary(f"{found.headline}, but these runs do not prove it", facts, comparison.steps)
    alarms = [one for one in comparison.distinct_rows if one.is_alarm and one.series.id != row.series.id]
    others = _by_kind("failure" if one.is_new_failure else category(one.series) for one in alarms)
    facts = [*found.facts, *(("Profiled", text) for text in comparison.profiles)]
    facts += [("Also affected", others)] * bool(others)
    if doubtful := _by_kind(category(one.series) for one in comparison.rows if one.looks_worse and not one.is_alarm):
        facts.append(("May be affected", doubtful))
    return Summary(found.headline, facts, comparison.steps)


def summarise_row(row: Row, headlines: Headlines, when: str) -> Summary:
    change = Change(row.series, row.base, row.head, row.ratio, row.budget)
    facts = [
        ("Measured", "" if None in (row.base, row.head) else format_change(row.base, row.head, row.series.unit)),
        ("Why", reason_summary(row.note) if row.is_new_failure else str(row.explanation or "")),
        ("Not certain", "" if row.is_alarm else row.note),
    ]
    return Summary(headlines.of(change, when, "is" if row.is_alarm else "may be"), [one for one in facts if one[1]])


def _sides(comparison: Comparison) -> str:
    """Only a commit that follows the base, and changed something, can be said to have begun it."""
    base, head, row = comparison.base, comparison.head, comparison.worst
    if comparison.between:
        plain = side_labels(comparison.between, describe)
        first, second = comparison.sides if plain[0] == plain[1] else plain  # such as two owners' copies of a model
        return f"with {second} against {first}, at {named(head)}"
    place = f"in {head.subject if head.hash == WORKING_TREE else named(head)}"
    if row and row.budget is not None:  # The base has no part in that, and may be past it too.
        return place
    if row and row.base is not None and base.hash in head.parents[:1]:
        return since(head)
    return f"{place} against {base.short}"


def _without_regression(comparison: Comparison) -> str:
    if comparison.obstacle:
        return comparison.obstacle.rstrip(".")
    gaps = _gaps(comparison)
    if count := comparison.counts[Verdict.INCONCLUSIVE]:
        gaps.append(f"{count:,} series {'is' if count == 1 else 'are'} inconclusive")
    if comparison.exit_code == 2:
        return f"Nothing could be judged {_sides(comparison)}" + f": {', and '.join(gaps)}" * bool(gaps)
    return f"No regression {'found ' * bool(gaps)}{_sides(comparison)}" + f", but {', and '.join(gaps)}" * bool(gaps)


def _gaps(comparison: Comparison) -> list[str]:
    """What has no verdict though the base had it."""
    num_failing = sum(row.verdict is Verdict.FAILED for row in comparison.distinct_rows)
    num_absent, num_unlike = comparison.counts[Verdict.REMOVED], comparison.counts[Verdict.INCOMPARABLE]
    texts = {
        f"{counted(num_failing, 'benchmark')} still fail{'s' * (num_failing == 1)}": num_failing,
        f"{num_absent:,} series {'was' if num_absent == 1 else 'were'} not measured again": num_absent,
        f"{num_unlike:,} series cannot be compared": num_unlike,
    }
    return [text for text, count in texts.items() if count]
