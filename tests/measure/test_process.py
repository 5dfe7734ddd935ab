"""Children, forked and spawned: their messages, their deaths and their deadline."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from longwatch.process import Child, ChildFailed, call

both_ways = pytest.mark.parametrize("fork", [False, True], ids=["spawned", "forked"])


def running(code):
    """A function for `call` that a new Python can unpickle."""
    return partial(exec, code, {})


def has_ended(pid):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


@both_ways
def test_a_result_comes_from_another_process_whatever_that_prints(fork, capfd):
    assert call(os.getppid, fork=fork) == os.getpid()
    assert call(partial(os.write, 1, b"noise"), fork=fork) == 5
    assert call(partial(bytes, 5_000_000), fork=fork) == bytes(5_000_000)
    assert capfd.readouterr() == ("", "")


@both_ways
@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("os.kill(os.getpid(), 15)", "killed by SIGTERM"),
        ("os.kill(os.getpid(), 9)", "killed by SIGKILL, perhaps for lack of memory"),
        ("raise SystemExit(3)", "exited with status 3 and no result"),
        ("os.fork() or time.sleep(5); os._exit(4)", "exited with status 4 and no result"),
    ],
)
def test_a_death_is_reported_with_its_cause_and_the_last_output(fork, code, cause):
    with pytest.raises(ChildFailed) as failure:
        call(running(f"import os, time; os.write(2, b'.' * 9000 + b'last words'); {code}"), fork=fork)

    assert failure.value.cause == cause
    assert "last words" in failure.value.output and len(failure.value.output) <= 4000


def test_an_exception_is_summed_up_by_its_last_line():
    with pytest.raises(ChildFailed) as failure:
        call(running("1 / 0"))

    assert failure.value.summary == "ZeroDivisionError: division by zero"


def test_the_deadline_counts_all_waits_together_and_kills_the_child():
    def slow_echo(pipe):
        while True:
            time.sleep(pipe.recv())
            pipe.send("done")

    with Child(slow_echo, fork=True, timeout_s=1) as child, pytest.raises(ChildFailed, match="timed out after 1 s"):
        for _ in range(5):
            child.ask(0.4)

    assert not psutil.pid_exists(child.pid)


def test_an_error_of_the_watcher_is_not_taken_for_the_childs():
    def watch():
        raise BrokenPipeError

    with Child(lambda pipe: time.sleep(300), fork=True) as child, pytest.raises(BrokenPipeError):
        child.receive(watch)


@both_ways
def test_a_busy_child_dies_with_a_killed_parent(fork):
    work = "import os, time; print(os.getpid(), flush=True); time.sleep(300)"
    program = (
        "from functools import partial; from longwatch.process import call;"
        f"call(partial(exec, {work!r}, {{}}), fork={fork}, shows_output=True)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as parent:
        pid = int(parent.stderr.readline())
        parent.send_signal(signal.SIGKILL)

    assert has_ended(pid)


def test_a_child_runs_this_longwatch_although_its_python_finds_another(tmp_path):
    (tmp_path / "longwatch").mkdir()
    (tmp_path / "longwatch/__init__.py").write_text("raise ImportError('the wrong one')")

    assert call(partial(os.getenv, "PYTHONPATH"), variables={**os.environ, "PYTHONPATH": str(tmp_path)}) == str(
        tmp_path
    )
