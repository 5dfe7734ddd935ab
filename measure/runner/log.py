"""The lines of a plain run: one a cell, with how it fared, and a last one for the whole."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from longwatch.measure.console import say
from longwatch.measure.progress import Progress, Step
from longwatch.measure.runner.plan import Task, steps_of
from longwatch.measure.runner.session import Session, disturbance
from longwatch.results.records import Cell, Measurement, Status
from longwatch.results.text import counted
from longwatch.results.units import format_duration, format_value
from longwatch.results.wording import in_sentence, title


class RunLog:
    def __init__(self, session: Session) -> None:
        self._session, self._started_s = session, time.monotonic()
        self._progress: Progress | None = None
        self._names: dict[Cell, str] = {}
        self._executions: Counter[Step] = Counter()
        self._numbers: dict[Step, int] = {}
        self._num_cells = 0
        self._outcomes: dict[tuple[int, Step], Status] = {}
        self._num_commits = 0

    def begin(self, every: Sequence[Task], tasks: Sequence[Task], later: Counter[Step]) -> None:
        """A commit's `tasks`, which are those of `every` that it still lacks. `later` are the other commits'."""
        session = self._session
        self._progress = self._progress or session.progress()
        self._progress.plan(steps_of(tasks) + later)
        self._names, self._num_cells = session.cell_names(every), len(tasks)
        self._executions, self._numbers = Counter(), {}
        self._num_commits += 1

    @contextmanager
    def running(self, task: Task | None) -> Iterator[None]:
        """None stands for several at once."""
        assert self._progress
        with self._progress.running(task.step if task else None, self._names[task.cell] if task else "Measuring"):
            yield

    def report(self, task: Task, measurements: Sequence[Measurement], host: str = "") -> None:
        """One execution has ended."""
        assert self._progress
        checked, step = [one.checked() for one in measurements], task.step
        first = next((one for one in checked if one.status is Status.FAILED), checked[0])
        self._progress.finish(step)
        if measurements[0].status is Status.FAILED:  # asv leaves out its later rounds
            self._progress.drop(step, task.num_rounds - 1 - self._executions[step])
        self._executions[step] += 1
        if self._outcomes.get((self._num_commits, step)) is not Status.FAILED:
            self._outcomes[self._num_commits, step] = first.status
        place = f"Cell {self._numbers.setdefault(step, len(self._numbers) + 1)} of {self._num_cells}"
        place += f", round {self._executions[step]} of {task.num_rounds}" * (task.num_rounds > 1)
        place += f" on {host}" * bool(host)
        cause, _, output = first.reason.partition("\n")
        if first.status is Status.OK:
            wait = disturbance(measurements)
            result = _figure(first) + f" ({wait})" * bool(wait)
        else:
            result = f"{'FAILED' if first.status is Status.FAILED else first.status}: {cause}"
        self._progress.say(f"{place}: {self._names[task.cell]}: {result}")
        if output:
            say("\n".join(f"    | {line}" for line in output.splitlines()))

    def summary(self) -> str:
        """Empty if there is nothing to tell."""
        counts = Counter(self._outcomes.values())
        # asv's own log has a bare run's ordinary benchmarks, so ours has not counted them.
        if self._session.recorder.has_failed and not counts[Status.FAILED]:
            return "Some benchmarks failed: the reasons are above."
        troubles = [f"{counts[status]:,} {status}" for status in (Status.FAILED, Status.SKIPPED) if counts[status]]
        ran = f"Ran {counted(len(self._outcomes), 'cell')} in {format_duration(time.monotonic() - self._started_s)}"
        return f"{ran}: {', '.join(troubles) or 'none failed'}." if counts else ""


def _figure(measurement: Measurement) -> str:
    metric = measurement.metric
    return f"{in_sentence(title(metric.name))} {format_value(measurement.value, metric.unit)}".lstrip()
