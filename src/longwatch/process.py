"""The one way to run a function in a child process: typed messages, a deadline, and death with the parent.

It uses the standard library alone, since a child's imports count in the memory that it measures.
"""

import contextlib
import faulthandler
import math
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Generic, NoReturn, Self, TypeVar, cast

Request = TypeVar("Request")
Reply = TypeVar("Reply")

OUTPUT_TAIL_BYTES = 4000
_THREADS = "/proc/self/task"
_WATCH_EVERY_S = 0.5
_PR_SET_PDEATHSIG = 1

# Loads this very Longwatch, whichever one the child's Python would find, such as an old commit's.
_BOOTSTRAP = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("longwatch", sys.argv[1])
sys.modules["longwatch"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["longwatch"])
from longwatch.process import run_spawned
run_spawned(int(sys.argv[2]))
"""


def queued_s() -> float:
    """How long this process's threads have been ready to run without a core. 0 where the system does not say."""
    nanoseconds = 0
    for thread in os.listdir(_THREADS) if os.path.isdir(_THREADS) else ():  # pathlib would cost a prefill 1%
        with contextlib.suppress(OSError), open(f"{_THREADS}/{thread}/schedstat", "rb", 0) as file:  # it may have ended
            nanoseconds += int(file.read(64).split()[1])
    return nanoseconds / 1e9


class ChildFailed(Exception):
    """The child ended, or ran out of time, when a message was due. `output` is the end of what it printed."""

    def __init__(self, cause: str, output: str, exit_code: int) -> None:
        super().__init__(f"{cause}\n{output}".strip())
        self.cause, self.output, self.exit_code = cause, output, exit_code

    @property
    def summary(self) -> str:
        """One line: the exception that ended the child, or else how it ended."""
        return (self.exit_code > 0 and self.output.rpartition("\n")[2]) or self.cause


class Child(Generic[Request, Reply]):
    """Runs `serve(pipe)` in a new Python, or with `fork` in a copy of this process. Messages are pickled.

    `timeout_s` bounds the total time that `receive` waits. `variables` is the whole environment of a new Python.
    With `shows_output`, what the child prints goes to standard error, and is not kept for `ChildFailed`.
    """

    def __init__(
        self,
        serve: Callable[["Connection[Reply, Request]"], None],
        *,
        fork: bool = False,
        python: str = sys.executable,
        variables: Mapping[str, str] = os.environ,
        timeout_s: float = math.inf,
        shows_output: bool = False,
    ) -> None:
        self._timeout_s = self._left_s = timeout_s
        self._is_fork = fork
        self._exit_code: int | None = None
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        self._pipe, theirs = Pipe()
        output, parent_pid = 2 if shows_output else self._output.fileno(), os.getpid()
        with theirs:
            self.pid = os.fork() if fork else _spawn(python, variables, theirs.fileno(), output)
            if self.pid == 0:
                self._pipe.close()
                os.dup2(output, 1)
                os.dup2(output, 2)
                _run(partial(serve, theirs), parent_pid)
        if not fork:
            self.send(cast(Request, serve))  # the first message, which `run_spawned` takes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, request: Request) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` says how the child died
            self._pipe.send(request)

    def receive(self, watch: Callable[[], None] = lambda: None) -> Reply:
        """The next message. `watch` is called twice a second meanwhile, and may raise to give up."""
        deadline = time.monotonic() + self._left_s
        while not self._pipe.poll(min(_WATCH_EVERY_S, max(deadline - time.monotonic(), 0))):
            # A process that the child has started can keep the pipe open after the child's end.
            if self._has_ended(os.WNOHANG) and not self._pipe.poll():
                raise self._failure()
            if time.monotonic() >= deadline:
                raise self._failure(f"timed out after {self._timeout_s:g} s")
            watch()
        self._left_s = deadline - time.monotonic()
        try:
            return self._pipe.recv()
        except (EOFError, OSError):
            self._has_ended(0)
            raise self._failure() from None

    def poll(self, timeout_s: float) -> bool:
        """Waits at most so long for the next message, and leaves it for `receive`."""
        return self._pipe.poll(timeout_s)

    def ask(self, request: Request) -> Reply:
        self.send(request)
        return self.receive()

    def output(self) -> str:
        """The end of what the child has printed."""
        size = os.fstat(self._output.fileno()).st_size
        tail = os.pread(self._output.fileno(), OUTPUT_TAIL_BYTES, max(0, size - OUTPUT_TAIL_BYTES))
        return tail.decode(errors="replace").strip()

    @property
    def ending(self) -> str:
        """How the child ended, once it has been closed or has failed."""
        assert self._exit_code is not None
        return describe_exit(self._exit_code)

    def close(self) -> None:
        """Kills the child. With a new Python go the processes that it has started."""
        if not self._pipe.closed:
            self._kill()
        self._pipe.close()
        self._output.close()

    def _has_ended(self, wait_options: int) -> bool:
        if self._exit_code is None:
            try:
                pid, status = os.waitpid(self.pid, wait_options)
            except ChildProcessError:  # whoever started us ignores SIGCHLD, so the system keeps no status
                pid, status = self.pid, 0
            self._exit_code = os.waitstatus_to_exitcode(status) if pid else None
        return self._exit_code is not None

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if not self._is_fork:
                os.killpg(self.pid, signal.SIGKILL)
            elif self._exit_code is None:
                os.kill(self.pid, signal.SIGKILL)
        self._has_ended(0)

    def _failure(self, cause: str = "") -> ChildFailed:
        self._kill()
        assert self._exit_code is not None
        return ChildFailed(cause or self.ending, self.output(), self._exit_code)


def call(function: Callable[[], Reply], **options: Any) -> Reply:
    """What `function` returns in a child of its own. `options` are those of `Child`."""
    child: Child[None, Reply] = Child(partial(_reply_with, function), **options)
    with child:
        return child.receive()


def describe_exit(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with status {exit_code} and no result"
    name = {int(known): known.name for known in signal.Signals}.get(-exit_code, f"signal {-exit_code}")
    return f"killed by {name}" + (", perhaps for lack of memory" if -exit_code == signal.SIGKILL else "")


def run_spawned(parent_pid: int) -> NoReturn:
    """The new Python's side. The pipe arrives as standard input, and its first message is the function to run."""
    pipe: Connection[Any, Any] = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _run(lambda: pipe.recv()(pipe), parent_pid)


def _spawn(python: str, variables: Mapping[str, str], pipe: int, output: int) -> int:
    # -P keeps the current folder, whatever it holds, off the import path.
    command = [python, "-P", "-c", _BOOTSTRAP, str(Path(__file__).with_name("__init__.py")), str(os.getpid())]
    redirections = [(os.POSIX_SPAWN_DUP2, *pair) for pair in ((pipe, 0), (output, 1), (output, 2))]
    # A process group of its own, so that Ctrl-C reaches only the parent and never passes for the child's crash.
    return os.posix_spawnp(python, command, variables, file_actions=redirections, setpgroup=0)


def _run(work: Callable[[], None], parent_pid: int) -> NoReturn:
    exit_code = 1
    try:
        _die_with(parent_pid)
        faulthandler.enable(2, all_threads=False)
        work()
        exit_code = 0
    except SystemExit as stop:
        exit_code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(exit_code)  # a fork must never return into its parent's code


def _die_with(parent_pid: int) -> None:
    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_WATCH_EVERY_S)
        os._exit(1)

    if sys.platform == "linux":
        import ctypes  # only in the child: the parent's size is the floor of asv's `peakmem_` benchmarks

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if sys.platform != "linux" or os.getppid() != parent_pid:  # the latter if the parent has died already
        threading.Thread(target=watch, daemon=True).start()


def _reply_with(function: Callable[[], Reply], pipe: "Connection[Reply, None]") -> None:
    pipe.send(function())
