"""Runs a job, or the trial before it, in a process of its own. That process ends when this one does."""

import contextlib
import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Generator, Iterator
from typing import Any

from longwatch.benchmarks.needle.plan import Job, JobFailed
from longwatch.benchmarks.needle.records import Record
from longwatch.benchmarks.suite import SettingsError
from longwatch.measure.needle.estimate import Trial

_OUTPUT_TAIL_BYTES = 2000


def trial_apart(job: Job, shortest_length: int) -> Trial:
    (trial,) = _results_of(job, shortest_length)
    return trial


def measure_apart(job: Job) -> Generator[Record, None, None]:
    return _results_of(job, None)


def _results_of(job: Job, trial_length: int | None) -> Generator[Any, None, None]:
    # -P keeps the current folder, whatever it holds, off the import path.
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
    with tempfile.TemporaryFile() as output:
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=output)
        assert child.stdin and child.stdout
        try:
            with contextlib.suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):  # it has died
                pickle.dump((job, trial_length), child.stdin)
                child.stdin.flush()
                while (message := pickle.load(child.stdout)) is not None:
                    if isinstance(message, SettingsError):
                        raise message
                    yield message
                return
            exit_code = child.wait()
        finally:
            child.kill()
            child.wait()
            child.stdout.close()
            with contextlib.suppress(BrokenPipeError):
                child.stdin.close()
        output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_TAIL_BYTES))
        printed = output.read().decode(errors="replace").strip()
    raise JobFailed(f"{_cause(exit_code, printed)}\n{printed}".strip())


def _cause(exit_code: int, printed: str) -> str:
    if exit_code >= 0:
        return printed.rpartition("\n")[2] or f"exited with status {exit_code}"
    name = {int(known): known.name for known in signal.Signals}.get(-exit_code, f"signal {-exit_code}")
    return f"killed by {name}" + (", perhaps for lack of memory" if -exit_code == signal.SIGKILL else "")


def serve() -> None:
    """The other process: reads one request, and writes its results and then None."""
    from longwatch.engine.errors import EngineError

    faulthandler.enable(all_threads=False)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not reach the answers
    job, trial_length = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()

    def answer(message: object) -> None:
        pickle.dump(message, answers)
        answers.flush()

    try:
        for result in _work(job, trial_length):
            answer(result)
    except (EngineError, SettingsError) as error:
        answer(SettingsError(str(error)))
    answer(None)


def _work(job: Job, trial_length: int | None) -> Iterator[Any]:
    from longwatch.benchmarks.needle.local import load_engine, measure
    from longwatch.measure.needle.trial import run_trial

    return measure(job, load_engine(job)) if trial_length is None else iter([run_trial(job, trial_length)])


def _end_with_parent() -> None:
    """The parent holds the other end of the input, which closes however it dies."""
    os.read(0, 1)
    os._exit(1)
