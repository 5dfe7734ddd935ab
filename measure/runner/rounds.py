"""Measures two commits side by side, round after round, until no cell is in doubt."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from longwatch.measure.console import say
from longwatch.measure.runner import workspace
from longwatch.measure.runner.plan import Task
from longwatch.measure.runner.session import Session, say_if_not_ok, time_probe
from longwatch.measure.runner.sides import Sides, find_commit, git_repository
from longwatch.results.compare import FALSE_ALARM_RATE, Comparison, Row, compare, with_notes
from longwatch.results.compare.estimate import Basis
from longwatch.results.compare.pairs import paired_estimate
from longwatch.results.compare.verdict import Verdict
from longwatch.results.errors import ResultsError
from longwatch.results.records import Commit, Kind, Observation, Run
from longwatch.results.settings import TIMED_KINDS, Settings
from longwatch.results.store.revisions import split_range

# One process can be unlucky as a whole, in where its memory lies, say. So a change must show in several.
CONFIRMING_ROUNDS = 3
MAX_ROUNDS = 6
# Each round that may end in an alarm is another chance for a false one.
ROUND_FALSE_ALARM_RATE = FALSE_ALARM_RATE / (MAX_ROUNDS - CONFIRMING_ROUNDS + 1)
# A quick cell takes more samples than the profile asks for, since starting its processes costs more than they do.
MIN_SAMPLING_S = 1.5

IsDoubtful = Callable[[Row, int], bool]


def compare_now(session: Session, base: str, head: str | None, bench: str | None, settings: Settings) -> Comparison:
    """`compare --run`. Only what is measured now is judged; it is stored too."""
    repository = git_repository(session)
    base, head, wants_merge_base = split_range(base, head)
    commits = [find_commit(repository, base), find_commit(repository, head)]
    if wants_merge_base:
        fork = repository.merge_base(*(commit.hash for commit in commits))
        if fork is None:
            raise ResultsError(f"{base} and {head} have no merge base here: run `git fetch --unshallow`, or name both.")
        commits[0] = repository.commit(fork)
    sides = Sides(session, commits, bench)
    comparison = measure_until_sure(sides, commits, sides.tasks, settings)
    pins = workspace.changed_pins(repository, commits[0].hash, commits[1].hash)
    if pins and sides.envs[0].tool_name == "checkout":
        note = f"The commits pin different versions of {', '.join(pins)}, but both were measured on the installed ones."
        return with_notes(comparison, note)
    return comparison


def needs_another_round(row: Row, num_rounds: int) -> bool:
    if row.verdict is Verdict.INCONCLUSIVE:
        return True
    if row.basis in (None, Basis.EXACT):
        return False
    is_unproven = row.basis is not Basis.PAIRS or row.verdict in (Verdict.REGRESSED, Verdict.IMPROVED)
    return is_unproven and num_rounds < CONFIRMING_ROUNDS


def measure_until_sure(
    sides: Sides,
    commits: Sequence[Commit],
    tasks: Sequence[Task],
    settings: Settings,
    is_doubtful: IsDoubtful = needs_another_round,
) -> Comparison:
    session = sides.session
    sides.check_out(commits)
    with ExitStack() as stack:
        runs = [
            stack.enter_context(session.recording(commit.hash, env, tasks))
            for commit, env in zip(commits, sides.envs, strict=True)
        ]
        left, doubtful = list(tasks), {metric.key for task in tasks for metric in task.metrics.values()}
        for num_rounds in range(1, MAX_ROUNDS + 1):
            for number, task in enumerate(left, 1):
                say(f"  Round {num_rounds}, cell {number} of {len(left)}: {task.label}")
                is_timed = any(m.kind in TIMED_KINDS and m.key in doubtful for m in task.metrics.values())
                sampling_s = MIN_SAMPLING_S if is_timed else 0
                measured = sides.measure(task, head_first=(num_rounds + number) % 2 == 1, min_sampling_s=sampling_s)
                for run, measurements in zip(runs, measured, strict=True):
                    session.add(run, measurements)
                    say_if_not_ok(f"at {run.commit.short}", measurements[0])
            comparison = _judge(session, runs, tasks, settings)
            doubtful = {row.series.key for row in comparison.rows if is_doubtful(row, num_rounds)}
            left = [task for task in left if any(metric.key in doubtful for metric in task.metrics.values())]
            if not left:
                break
        probe = time_probe()
        for run in runs:
            session.add(run, probe)
    return comparison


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
        if rounds and (estimate := paired_estimate(rounds, samples_are_paired=is_paired, is_memory=is_memory)):
            estimates[series_id] = estimate
    commits, rate = (runs[0].commit, runs[1].commit), ROUND_FALSE_ALARM_RATE
    return compare(*commits, store.series, base, head, settings=settings, estimates=estimates, false_alarm_rate=rate)
