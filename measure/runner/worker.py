"""Talks to the benchmark suite's worker, the module that "longwatch_worker" names in asv.conf.json.

The worker imports the heavy libraries once and forks a process for each cell. Its own docstring gives the protocol.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Self

from asv.environment import ExistingEnvironment

from longwatch.measure.asv.environment import CheckoutEnvironment
from longwatch.measure.orphans import no_orphans
from longwatch.results.errors import ResultsError
from longwatch.results.records import Cell

# Imports today's benchmark folder as asv does, whichever commit is measured.
_BOOTSTRAP = """
import importlib, os, sys
from asv_runner._aux import update_sys_path
folder, module, function = sys.argv[1:]
update_sys_path(folder)
getattr(importlib.import_module(f"{os.path.basename(folder)}.{module}"), function)()
"""
_WATCH_EVERY_S = 0.5


def has_worker(conf: Any, env: Any) -> bool:
    """Other environments each have libraries of their own, so there asv runs every benchmark itself."""
    return hasattr(conf, "longwatch_worker") and isinstance(env, CheckoutEnvironment | ExistingEnvironment)


@dataclass(frozen=True)
class WorkerCommand:
    python: str
    folder: Path
    module: str
    variables: Mapping[str, str]

    @classmethod
    def of(cls, conf: Any, env: Any = None) -> Self:
        """In one of asv's environments, or else in this Python."""
        python, variables = sys.executable, {"ASV_CONF_DIR": os.getcwd()}
        if env is not None:
            python = env.find_executable("python") if isinstance(env, CheckoutEnvironment) else env._executable
            variables |= env.env_vars
        return cls(python, Path(conf.benchmark_dir).absolute(), conf.longwatch_worker, variables)

    def arguments(self, function: str) -> list[str]:
        return [self.python, "-P", "-c", _BOOTSTRAP, str(self.folder), self.module, function]


def check_settings(command: WorkerCommand) -> dict[str, Any]:
    """The suite's description of this run. Its progress, such as a download, goes straight to standard error."""
    with no_orphans():
        variables = {**os.environ, **command.variables}
        done = subprocess.run(command.arguments("check"), stdout=subprocess.PIPE, env=variables, text=True)
    if done.returncode != 0:
        raise ResultsError(f"The benchmarks in {command.folder.name} cannot be loaded: mend the error above.")
    answer: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    if "error" in answer:
        raise ResultsError(answer["error"])
    return answer


class Worker:
    def __init__(self, command: WorkerCommand) -> None:
        self._command = command
        self._start()

    def measure(
        self,
        cell: Cell,
        checkouts: Sequence[dict[str, str] | None],
        min_sampling_s: float = 0,
        progress: Callable[[int, int], None] = lambda sample, num_samples: None,
        watch: Callable[[], None] = lambda: None,
    ) -> list[dict[str, Any]]:
        """One outcome for each checkout; None is the installed code. Several are measured side by side.

        `watch` is called while the cell runs, and may raise. The worker is then good only for closing.
        """
        assert self._process.stdin
        request = {"suite": cell.suite, "params": cell.params, "checkouts": checkouts, "seconds": min_sampling_s}
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        for message in self._messages(watch):
            if "outcomes" in message:
                return list(message["outcomes"])
            progress(message["sample"], message["of"])
        # Even the loss of the worker costs one cell only.
        self._errors.seek(0)
        output = self._errors.read().decode(errors="replace")[-4000:]
        reason = f"the worker ended with status {self._process.wait()}\n{output}".strip()
        self.close()
        self._start()
        return [{"status": "failed", "reason": reason, "is_lost": True} for _ in checkouts]

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError), self._errors, self._process:
            pass

    def _messages(self, watch: Callable[[], None]) -> Iterator[dict[str, Any]]:
        assert self._process.stdout
        pipe, unread = self._process.stdout.fileno(), b""
        while True:
            while not wait([pipe], _WATCH_EVERY_S):
                watch()
            if not (received := os.read(pipe, 1 << 16)):
                return
            *lines, unread = (unread + received).split(b"\n")
            yield from map(json.loads, lines)

    def _start(self) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        variables = {**os.environ, **self._command.variables}
        variables.pop("PYTHONPATH", None)
        # Its own process group, so that Ctrl-C reaches only us and is never stored as a cell's crash.
        self._process = subprocess.Popen(
            self._command.arguments("serve"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=variables,
            text=True,
            process_group=0,
        )


class Workers:
    """One for each model, so that what was imported for one never counts in another's memory."""

    def __init__(self, command: WorkerCommand) -> None:
        """The first starts at once. Its imports take seconds, which can pass while commits are checked out."""
        self._command = command
        self._unused = [Worker(command)]
        self._by_model: dict[str | None, Worker] = {}

    def for_cell(self, cell: Cell) -> Worker:
        model = cell.params.get("model")
        if model not in self._by_model:
            self._by_model[model] = self._unused.pop() if self._unused else Worker(self._command)
        return self._by_model[model]

    def close(self) -> None:
        for worker in (*self._unused, *self._by_model.values()):
            worker.close()
