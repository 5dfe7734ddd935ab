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
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from asv.environment import ExistingEnvironment

from longwatch.results.asv_plugin.environment import CheckoutEnvironment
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


def has_worker(conf: Any, env: Any) -> bool:
    """Other environments each have libraries of their own, so there asv runs every benchmark itself."""
    return hasattr(conf, "longwatch_worker") and isinstance(env, CheckoutEnvironment | ExistingEnvironment)


def check_settings(conf: Any) -> dict[str, Any]:
    """The suite's description of this run. Its progress, such as a download, goes straight to standard error."""
    if not hasattr(conf, "longwatch_worker"):
        return {}
    done = subprocess.run(_command(sys.executable, conf, "check"), stdout=subprocess.PIPE, env=_variables(), text=True)
    if done.returncode != 0:
        raise ResultsError(f"The benchmarks in {conf.benchmark_dir} cannot be loaded: mend the error above.")
    answer: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    if "error" in answer:
        raise ResultsError(answer["error"])
    return answer


class Worker:
    def __init__(self, conf: Any, env: Any) -> None:
        python = env.find_executable("python") if isinstance(env, CheckoutEnvironment) else env._executable
        self._command = _command(python, conf, "serve")
        self._variables = _variables() | env.env_vars
        self._variables.pop("PYTHONPATH", None)
        self._start()

    def measure(
        self,
        cell: Cell,
        checkouts: Sequence[dict[str, str] | None],
        min_sampling_s: float,
        progress: Callable[[int, int], None],
    ) -> list[dict[str, Any]]:
        """One outcome for each checkout; None is the installed code. Several are measured side by side."""
        assert self._process.stdin and self._process.stdout
        request = {"suite": cell.suite, "params": cell.params, "checkouts": checkouts, "seconds": min_sampling_s}
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            message = json.loads(line)
            if "outcomes" in message:
                return list(message["outcomes"])
            progress(message["sample"], message["of"])
        # Even the loss of the worker costs one cell only.
        self._errors.seek(0)
        output = self._errors.read().decode(errors="replace")[-4000:]
        reason = f"the worker ended with status {self._process.wait()}\n{output}".strip()
        self.close()
        self._start()
        return [{"status": "failed", "reason": reason} for _ in checkouts]

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError), self._errors, self._process:
            pass

    def _start(self) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        # Its own process group, so that Ctrl-C reaches only us and is never stored as a cell's crash.
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=self._variables,
            text=True,
            process_group=0,
        )


def _command(python: str, conf: Any, function: str) -> list[str]:
    folder = Path(conf.benchmark_dir).absolute()
    return [python, "-P", "-c", _BOOTSTRAP, str(folder), conf.longwatch_worker, function]


def _variables() -> dict[str, str]:
    return dict(os.environ, ASV_CONF_DIR=os.getcwd())
