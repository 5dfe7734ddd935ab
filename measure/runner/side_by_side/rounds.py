"""Measures two commits side by side, round after round, until every verdict is settled."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from longwatch.measure.console import say
from longwatch.measure.probe import time_probe
from longwatch.measure.runner.options import RunOptions
from longwatch.measure.runner.plan import Task
from longwatch.measure.runner.session import Session, disturbance, open_session, say_if_not_ok
from longwatch.measure.runner.side_by_side.sides import Sides, find_pair
from longwatch.results.compare import FALSE_ALARM_RATE, Comparison, Row, compare, unjudged, with_budgets, with_notes
from longwatch.results.compare.estimate import Basis, level, raised
from longwatch.results.compare.next_step import with_next_step
from longwatch.results.compare.pairs import paired_estimate
from longwatch.results.compare.verdict import Verdict
from longwatch.results.records import Commit, Kind, Observation, Run
from longwatch.results.settings import EXACT_KINDS, TIMED_KINDS, Settings
from longwatch.results.store.commands import Commands
from longwatch.results.store.revisions import WORKING_TREE

# One process can be unlucky as a whole, in where its memory lies, say. So a change must show in several.
CONFIRMING_ROUNDS = 3
MAX_ROUNDS = 6
# Each round that may end in an alarm is another chance for a false one.
_ORDINARY_FALSE_ALARM_RATE = FALSE_ALARM_RATE / (MAX_ROUNDS - CONFIRMING_ROUNDS + 1)
# Interleaved samples are many, so they can afford a stricter test than asv's one pair a round.
ROUND_FALSE_ALARM_RATE = _ORDINARY_FALSE_ALARM_RATE / 4
# A quick cell takes more samples than the profile asks for, since starting its processes costs more than they do.
MIN_SAMPLING_S = 1.5

NeedsRound = Callable[[Row, int], bool]
Annotate = Callable[[Sides, Sequence[Commit], Comparison], Comparison]


def compare_now(
    options: RunOptions, base: str, head: str | None, settings: Settings, annotate: Annotate | None = None
) -> Comparison:
    """`compare --run`. Only what is measured now is judged; it is stored too. `annotate` still has the checkouts."""
    with open_session(options, "compare") as session:
        return _compare(session, base, head, settings, annotate)


def _compare(
    session: Session, base: str, head: str | None, settings: Settings, annotate: Annotate | None
) -> Comparison:
    commits = find_pair(session, base, head)
    sides = Sides(session, commits)

    def needs_round(row: Row, num_rounds: int) -> bool:
        # One unlucky process must not break a budget either.
        is_past = row.series.kind not in EXACT_KINDS and settings.rule(row.series).budget.passed(row.head) is not None
        return needs_another_round(row, num_rounds) or (is_past and num_rounds < CONFIRMING_ROUNDS)

    comparison = measure_in_rounds(sides, commits, sides.tasks, settings, needs_round)
    if sides.unjudgeable:
        return comparison
    comparison = with_budgets(comparison, settings)
    comparison = annotate(sides, commits, comparison) if annotate else comparison
    store = session.store()
    assert store
    commands = Commands.of(store, threshold=settings.forced_threshold)
    return with_next_step(comparison, store, commands, is_measured=True, is_profiled=annotate is not None)


def needs_another_round(row: Row, num_rounds: int) -> bool:
    if row.needs_another_run or row.may_be_worse:
        return True
    if row.basis in (None, Basis.EXACT):
        return False
    is_unproven = row.basis is not Basis.PAIRS or row.verdict in (Verdict.REGRESSED, Verdict.IMPROVED)
    return is_unproven and num_rounds < CONFIRMING_ROUNDS


def measure_in_rounds(
    sides: Sides,
    commits: Sequence[Commit],
    tasks: Sequence[Task],
    settings: Settings,
    needs_round: NeedsRound = needs_another_round,
) -> Comparison:
    session = sides.session
    sides.check_out(commits)
    with ExitStack() as stack:
        recordings = [
            stack.enter_context(session.recording(commit.hash, env, tasks))
            for commit, env in zip(commits, sides.envs, strict=True)
        ]
        left, unsettled = list(tasks), {metric.key for task in tasks for metric in task.metrics.values()}
        progress = session.progress()
        for num_rounds in range(1, MAX_ROUNDS + 1):
            # A cell may settle sooner, or need more.
            progress.plan([task.step for task in left] * max(CONFIRMING_ROUNDS + 1 - num_rounds, 1))
            for number, task in enumerate(left, 1):
                is_timed = any(m.kind in TIMED_KINDS and m.key in unsettled for m in task.metrics.values())
                sampling_s, head_first = MIN_SAMPLING_S if is_timed else 0, (num_rounds + number) % 2 == 1
                text = f"Round {num_rounds}, cell {number} of {len(left)}: {sides.cell_names[task.cell]}"
                with progress.announced(task.step, text):
                    measured = sides.measure(task, head_first=head_first, min_sampling_s=sampling_s)
                if wait := disturbance(one for side in measured for one in side):
                    say(f"    That round was {wait}.")
                for recording, measurements in zip(recordings, measured, strict=True):
                    recording.add(measurements)
                    say_if_not_ok(f"at {recording.run.commit.short}", measurements[0])
            comparison = _judge(session, [recording.run for recording in recordings], tasks, settings)
            unsettled = {row.series.key for row in comparison.rows if needs_round(row, num_rounds)}
            left = [task for task in left if any(metric.key in unsettled for metric in task.metrics.values())]
            if not left or sides.unjudgeable:
                break
        probe = time_probe()
        for recording in recordings:
            recording.add(probe)
    if sides.unjudgeable:
        return unjudged(comparison, sides.unjudgeable, "measured on the installed libraries")
    return with_notes(comparison, *sides.notes)


def _judge(session: Session, runs: Sequence[Run], tasks: Sequence[Task], settings: Settings) -> Comparison:
    store = session.store()
    assert store
    base, head = (store.observations(run_ids=[run.id]) for run in runs)
    executions: dict[int, tuple[list[Observation], list[Observation]]] = defaultdict(lambda: ([], []))
    for side, observations in enumerate((base, head)):
        for observation in observations:
            executions[observation.series_id][side].append(observation)
    interleaved = {task.cell for task in tasks if task.in_worker}
    estimates = {}
    for series_id, (before, after) in executions.items():
        series = store.series[series_id]
        rounds = [pair for pair in zip(before, after, strict=False) if None not in (pair[0].value, pair[1].value)]
        is_paired, is_memory = series.cell in interleaved, series.kind is Kind.MEMORY
        if rounds:
            base_side, head_side = zip(*rounds, strict=True)
            offset = settings.rule(series).offset(min(level(base_side), level(head_side)))
            rounds = list(zip(raised(base_side, offset), raised(head_side, offset), strict=True))
        if rounds and (estimate := paired_estimate(rounds, samples_are_paired=is_paired, is_memory=is_memory)):
            estimates[series_id] = estimate
    first, second = (
        Commit(WORKING_TREE, subject="the working tree") if run.working_tree else run.commit for run in runs
    )
    commits, rate = (first, second), ROUND_FALSE_ALARM_RATE if interleaved else _ORDINARY_FALSE_ALARM_RATE
    return compare(*commits, store.series, base, head, settings=settings, estimates=estimates, false_alarm_rate=rate)
