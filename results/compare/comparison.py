"""Compares two sets of measurements. Pure: `stored` fetches them for two commits."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from longwatch.results.compare.caveats import with_caveats
from longwatch.results.compare.estimate import (
    Basis,
    Estimate,
    Evidence,
    estimate_changes,
    level,
    machine_change,
    raised,
    relative_change,
)
from longwatch.results.compare.explain import Explanation, Move, explain
from longwatch.results.compare.sides import Between, side_labels
from longwatch.results.compare.verdict import Verdict, judge, may_be_worse
from longwatch.results.goals import executed_cell
from longwatch.results.records import (
    Cell,
    Commit,
    Kind,
    Observation,
    Series,
    Status,
    by_series,
    least_disturbed,
    outcome,
    ratio_of,
)
from longwatch.results.scores import difference_interval, num_questions
from longwatch.results.settings import (
    EXACT_KINDS,
    NOISY_KINDS,
    TIMED_KINDS,
    UNJUDGED_KINDS,
    Rule,
    Settings,
    describe_breach,
)
from longwatch.results.store.commands import Step
from longwatch.results.text import counted
from longwatch.results.units import format_value
from longwatch.results.wording import probe_change

FALSE_ALARM_RATE = 0.02  # For a whole comparison, however many series it has.
_MACHINE_CHANGE = math.log(1.05)
_RANKS = {verdict: index for index, verdict in enumerate(Verdict)}

Side = Mapping[int, Sequence[Observation]]


class Row(NamedTuple):
    """One series' verdict. `ratio` is head ÷ base, and `interval` holds it with 95% confidence.

    `note` says how the verdict came about, or why the benchmark failed. `budget` is the limit that `head` is past.
    """

    series: Series
    verdict: Verdict
    base: float | None = None
    head: float | None = None
    ratio: float | None = None
    interval: tuple[float, float] | None = None
    basis: Basis | None = None
    note: str = ""
    is_new_failure: bool = False
    explanation: Explanation | None = None
    budget: float | None = None
    is_disturbed: bool = False  # Threads waited for a core, which leaves it inconclusive.
    may_be_worse: bool = False  # It is unchanged, but more pairs could yet show a small regression.
    looks_worse: bool = False  # It is inconclusive, and its values alone would make it a regression.

    @property
    def is_alarm(self) -> bool:
        return self.verdict is Verdict.REGRESSED or self.is_new_failure

    @property
    def needs_another_run(self) -> bool:
        return self.verdict is Verdict.INCONCLUSIVE and self.basis is not Basis.EXACT


@dataclass(frozen=True)
class Comparison:
    """`rows` has the worst first. Phase times get no verdict, and are in `phases`."""

    base: Commit
    head: Commit
    rows: tuple[Row, ...]
    phases: tuple[Move, ...] = ()
    notes: tuple[str, ...] = ()
    steps: tuple[Step, ...] = ()  # What to type next.
    profiles: tuple[str, ...] = ()  # Which function grew, in a sentence for each series that was profiled.
    obstacle: str = ""  # Why no row has a verdict. It is one of the notes too.
    between: tuple[Between, ...] = ()  # What tells the sides apart, where they are one commit's.

    @property
    def sides(self) -> tuple[str, str]:
        return side_labels(self.between) if self.between else (self.base.short, self.head.short)

    @property
    def distinct_rows(self) -> list[Row]:
        """With one failure a cell: a crash fails all its metrics for one reason."""
        kept: dict[Hashable, Row] = {}
        for row in self.rows:
            series = row.series
            failure = (executed_cell(series), series.machine, series.environment, row.note)
            kept.setdefault(failure if row.verdict is Verdict.FAILED else series.id, row)
        return list(kept.values())

    @property
    def worst(self) -> Row | None:
        """The row to tell first, if any is or may be worse. A counter is more a cause than an effect, so it waits."""
        rows = [row for row in self.rows if row.is_alarm] or [row for row in self.rows if row.looks_worse]
        return min(rows, key=lambda row: row.head is not None and row.series.kind in EXACT_KINDS, default=None)

    @property
    def counts(self) -> Counter[Verdict]:
        return Counter(row.verdict for row in self.rows)

    @property
    def exit_code(self) -> int:
        if any(row.is_alarm for row in self.rows):
            return 1
        unjudged = (Verdict.ADDED, Verdict.REMOVED, Verdict.INCOMPARABLE, Verdict.FAILED)
        return 2 if all(row.verdict in unjudged for row in self.rows) else 0

    @property
    def doubtful_cells(self) -> list[Cell]:
        """The cells that are worth measuring again."""
        return list(dict.fromkeys(row.series.cell for row in self.rows if row.needs_another_run))


def compare(
    base: Commit,
    head: Commit,
    series: Mapping[int, Series],
    base_observations: Iterable[Observation],
    head_observations: Iterable[Observation],
    *,
    settings: Settings | None = None,
    history: Mapping[int, Sequence[float]] | None = None,
    estimates: Mapping[int, Estimate] | None = None,
    false_alarm_rate: float = FALSE_ALARM_RATE,
    has_hindsight: bool = False,
) -> Comparison:
    """Judges the observations of `series`, and ignores any others.

    `history` has a series' values at nearby commits, which show its noise between runs. `estimates` replace our own,
    for a caller who knows more, such as which executions were interleaved. A caller who `has_hindsight` sees the later
    commits, and itself tells a lucky base from a change.
    """
    settings, history = settings or Settings(), history or {}
    before, after = by_series(base_observations), by_series(head_observations)
    rules = {one: settings.rule(series[one]) for one in before.keys() | after.keys() if one in series}
    rules = {one: rule for one, rule in sorted(rules.items()) if not rule.ignore}
    evidence = {
        one: Evidence(series[one], least_disturbed(before[one]), least_disturbed(after[one]), history.get(one, ()))
        for one in rules
        if _status(before, one) is Status.OK and _status(after, one) is Status.OK
    }
    moves = {one: Move(series[one], level(sides.base), level(sides.head)) for one, sides in evidence.items()}
    machine_changes = _machine_changes(moves.values())
    noisy = {
        one: _raised(sides, _offset(moves[one], rules[one]))
        for one, sides in evidence.items()
        if sides.series.kind in NOISY_KINDS
    }
    probed = {one.machine for one in series.values() if one.kind is Kind.PROBE}
    known = {**with_caveats(noisy, estimate_changes(noisy), probed, has_hindsight=has_hindsight), **(estimates or {})}
    tail = false_alarm_rate / max(len(noisy), 1)

    rows = _unpaired_rows([series[one] for one in rules if one not in moves], before, after)
    for one, move in moves.items():
        if move.series.kind not in UNJUDGED_KINDS:
            estimate = known[one] if one in noisy else _exact(move)
            rows.append(_with_look(_paired_row(move, estimate, rules[one], tail, machine_changes), rules[one]))
            error = estimate.error * abs(move.after + _offset(move, rules[one]))
            moves[one] = Move(*move[:3], rows[-1].verdict is Verdict.REGRESSED, error)
    explanations = explain(moves.values())
    rows = [
        row._replace(explanation=explanations[row.series.id]) if row.series.id in explanations else row for row in rows
    ]
    rows.sort(key=_urgency)
    phases = tuple(move for move in moves.values() if move.series.kind is Kind.PHASE)
    return Comparison(base, head, tuple(rows), phases, _machine_notes(machine_changes, rows))


def with_notes(comparison: Comparison, *notes: str) -> Comparison:
    return replace(comparison, notes=(*comparison.notes, *notes))


def unjudged(comparison: Comparison, obstacle: str, row_note: str) -> Comparison:
    """Keeps the figures, and takes the verdicts back."""
    rows = tuple(
        Row(row.series, Verdict.INCOMPARABLE, row.base, row.head, row.ratio, row.interval, row.basis, row_note)
        for row in comparison.rows
    )
    return with_notes(replace(comparison, rows=rows, obstacle=obstacle), obstacle)


def with_budgets(comparison: Comparison, settings: Settings) -> Comparison:
    """A head past its budget regresses, whatever the base was. Apart from `compare`, which only asks what changed."""
    rows = []
    for row in comparison.rows:
        limit = None if row.is_disturbed else settings.rule(row.series).budget.passed(row.head)
        if row.head is not None and limit is not None:
            note = describe_breach(row.head, limit, row.series.unit)
            if row.verdict is Verdict.INCOMPARABLE:
                note += f"; {row.note}"
            elif row.base is not None and settings.rule(row.series).budget.passed(row.base) == limit:
                note += ", as the base was"
            elif row.verdict is Verdict.INCONCLUSIVE:
                note += "; the change itself may be noise"
            row = row._replace(verdict=Verdict.REGRESSED, note=note, budget=limit)
        rows.append(row)
    return replace(comparison, rows=tuple(sorted(rows, key=_urgency)))


def _urgency(row: Row) -> tuple[bool, int, float, int]:
    return not row.is_alarm, _RANKS[row.verdict], -_size(row), row.series.id


def _offset(move: Move, rule: Rule) -> float:
    return rule.offset(min(move.before, move.after)) if move.series.kind in NOISY_KINDS else 0


def _raised(sides: Evidence, offset: float) -> Evidence:
    if not offset:
        return sides
    history = [value + offset for value in sides.history]
    return Evidence(sides.series, raised(sides.base, offset), raised(sides.head, offset), history)


def _exact(move: Move) -> Estimate:
    return Estimate(relative_change(move.before, move.after), basis=Basis.EXACT)


def _paired_row(move: Move, estimate: Estimate, rule: Rule, tail: float, machine_changes: Mapping[str, float]) -> Row:
    series, base, head = move[:3]
    is_near_zero, is_paired = _offset(move, rule) > 0, estimate.basis is Basis.PAIRS
    is_ratio = base > 0 and head > 0 and not is_near_zero
    ratio = math.exp(estimate.change) if is_paired and is_ratio else ratio_of(base, head)
    if series.kind is Kind.CHECK:
        return Row(series, Verdict.UNCHANGED, base, head, ratio, note="the check passed on both sides")
    if abs(head - base) < rule.floor:
        row = Row(series, Verdict.UNCHANGED, base, head, ratio, note="below the floor that is set for this metric")
        growth = base - head if rule.higher_is_better else head - base
        return row._replace(may_be_worse=is_paired and is_near_zero and growth > rule.floor / 2)
    if count := num_questions(series):
        return _score_row(move, rule, count)
    if is_near_zero:  # It has passed the floor, which is its threshold.
        rule = rule._replace(smallest=0, blind=0)
    drift = 0.0
    if series.kind in TIMED_KINDS and estimate.basis is not Basis.PAIRS:
        drift = machine_changes.get(series.machine.fingerprint, 0.0) * (-1 if rule.higher_is_better else 1)
    verdict, half_width, note = judge(estimate, rule, tail, drift)
    interval = None
    if ratio is not None and is_ratio and estimate.basis is not Basis.THRESHOLD:
        factor = math.exp(min(half_width, 20))
        interval = (ratio / factor, ratio * factor)
    if is_near_zero:
        note = "too few runs to know the noise, so the floor decided" if estimate.basis is Basis.THRESHOLD else note
        difference = f"{'+' * (head > base)}{format_value(head - base, series.unit)}"
        note = "; ".join(filter(None, [f"judged by the difference, {difference}", note]))
    is_open = verdict is Verdict.UNCHANGED and may_be_worse(estimate, rule, half_width)
    row = Row(series, verdict, base, head, ratio, interval, estimate.basis, note, may_be_worse=is_open)
    if estimate.disturbance and (estimate.caveat or verdict in (Verdict.UNCHANGED, Verdict.INCONCLUSIVE)):
        return row._replace(verdict=Verdict.INCONCLUSIVE, note=estimate.disturbance, is_disturbed=True)
    return row


def _with_look(row: Row, rule: Rule) -> Row:
    if row.verdict is not Verdict.INCONCLUSIVE or row.base is None or row.head is None:
        return row
    change = relative_change(1, row.ratio) if row.interval and row.ratio else relative_change(row.base, row.head)
    return row._replace(looks_worse=(-change if rule.higher_is_better else change) > math.log1p(rule.tolerance))


def _score_row(move: Move, rule: Rule, count: int) -> Row:
    """The same questions get the same answers again, so only more questions can settle it."""
    series, base, head = move[:3]
    verdict, (low, high) = judge(_exact(move), rule, 0).verdict, difference_interval(base, head, count)
    interval = (max(1 + low / base, 0), 1 + high / base) if base > 0 and base != head else None
    row = Row(series, verdict, base, head, ratio_of(base, head), interval, Basis.EXACT)
    if verdict is Verdict.UNCHANGED or not low <= 0 <= high:
        return row
    note = f"within the error bars of {counted(count, 'question')}; more rounds would tell"
    return row._replace(verdict=Verdict.INCONCLUSIVE, note=note)


def _unpaired_rows(unpaired: list[Series], before: Side, after: Side) -> list[Row]:
    """The series that lack a value on one side or both."""
    unpaired = [one for one in unpaired if one.kind not in UNJUDGED_KINDS]
    only_base: dict[Hashable, list[Series]] = defaultdict(list)
    for one in unpaired:
        if one.id not in after:
            only_base[_name(one)].append(one)
    rows, matched = [], set()
    for one in (one for one in unpaired if one.id in after):
        twins = only_base.get(_name(one), []) if one.id not in before else []
        twin = twins[0] if twins else one
        matched.add(twin.id)
        base_status, (head_status, reason) = _status(before, twin.id), outcome(after[one.id])
        base = level(before[twin.id]) if base_status is Status.OK else None
        head = level(after[one.id]) if head_status is Status.OK else None
        if head_status is Status.FAILED:
            rows.append(Row(one, Verdict.FAILED, base, note=reason, is_new_failure=base_status is not Status.FAILED))
        elif head_status is Status.SKIPPED:
            if base_status in (Status.OK, Status.FAILED):
                rows.append(Row(one, Verdict.REMOVED, base, note=f"skipped: {reason}" if reason else "skipped"))
        elif base_status is Status.FAILED:
            rows.append(Row(one, Verdict.FIXED, head=head))
        elif base_status is Status.OK:
            base = base if twin.unit == one.unit else None
            rows.append(Row(one, Verdict.INCOMPARABLE, base, head, note=_difference(twin, one)))
        else:
            rows.append(Row(one, Verdict.ADDED, head=head))
    for one in unpaired:
        if one.id not in matched and one.id not in after and (status := _status(before, one.id)) is not Status.SKIPPED:
            base = level(before[one.id]) if status is Status.OK else None
            rows.append(Row(one, Verdict.REMOVED, base, note="not measured at the head"))
    return rows


def _difference(base: Series, head: Series) -> str:
    if base.machine.fingerprint != head.machine.fingerprint:
        return f"measured on different hardware ({base.machine.name} and {head.machine.name})"
    if base.environment != head.environment:
        return f"measured in different environments ({base.environment} and {head.environment})"
    return f"the unit changed ({base.unit} to {head.unit})" if base.unit != head.unit else "the workload changed"


def _machine_changes(moves: Iterable[Move]) -> dict[str, float]:
    """By fingerprint, how much slower the probe ran, for the machines on which it clearly moved."""
    changes = defaultdict(list)
    for move in moves:
        if move.series.kind is Kind.PROBE:
            sign = -1 if move.series.higher_is_better else 1
            changes[move.series.machine.fingerprint].append(sign * relative_change(move.before, move.after))
    return {one: change for one, moved in changes.items() if abs(change := machine_change(moved)) > _MACHINE_CHANGE}


def _machine_notes(changes: Mapping[str, float], rows: Sequence[Row]) -> tuple[str, ...]:
    names = {
        row.series.machine.fingerprint: row.series.machine.name
        for row in rows
        if row.basis is not Basis.PAIRS and row.series.kind in TIMED_KINDS
    }
    return tuple(
        f"The machine changed: while it measured the head, {probe_change(names[machine], math.exp(change))}. "
        "Times that moved no further than that count as inconclusive."
        for machine, change in changes.items()
        if machine in names
    )


def _status(side: Side, series_id: int) -> Status | None:
    return outcome(side[series_id])[0] if series_id in side else None


def _name(series: Series) -> Hashable:
    return series.benchmark, series.param_set


def _size(row: Row) -> float:
    if row.verdict is Verdict.UNCHANGED or row.base is None or row.head is None:
        return 0.0
    return abs(relative_change(row.base, row.head))
