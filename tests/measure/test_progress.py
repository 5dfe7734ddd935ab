"""The bar and the time left, on a clock that the test moves."""

import io
import threading
from types import SimpleNamespace

import pytest

from longwatch.measure import progress as module
from longwatch.measure.console import say
from longwatch.measure.progress import Pace, Progress, Step

SHORT, LONG = Step("short", 10), Step("long", 90)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=0)
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    return clock


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_the_time_left_follows_this_machines_pace_and_then_each_steps_own_time(clock):
    progress = Progress([SHORT, LONG, SHORT, LONG])
    statuses = [progress.status()]
    for step, taken_s in ((SHORT, 5), (LONG, 15), (SHORT, 5), (LONG, 15)):
        clock.now_s += taken_s
        progress.finish(step)
        statuses.append(progress.status())

    assert statuses == [
        "[..........]",
        "[..........] 95 s left",
        "[#####.....] 20 s left",
        "[######....] 15 s left",
        "[##########] done",
    ]


def test_compiling_is_not_expected_again_and_a_budget_caps_the_time_left(clock):
    pace = Pace()
    progress, limited = Progress([SHORT, LONG], pace), Progress([LONG], pace, limit_s=lambda: 7)
    clock.now_s, pace.one_off_s = 62, 60
    progress.finish(SHORT)

    assert progress.status().endswith(" 18 s left") and limited.status().endswith(" 7 s left")


def test_the_time_left_counts_down_but_never_ends_before_the_step(clock):
    progress = Progress([SHORT, LONG])
    clock.now_s = 10
    progress.finish(SHORT)
    left = []
    for clock.now_s in (40, 1000):
        left.append(progress.status(LONG).partition("] ")[2])

    assert left == ["60 s left", "9 s left"]


@pytest.mark.parametrize(
    ("variables", "is_live"), [({}, True), ({"CI": "true"}, False), ({"TERM": "dumb"}, False)], ids=str
)
def test_only_a_persons_terminal_gets_a_line_that_is_redrawn(monkeypatch, variables, is_live):
    for name, value in ({"CI": "", "TERM": "xterm"} | variables).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("sys.stderr", terminal := Terminal())

    with Progress([SHORT]).announced(SHORT, "Cell 1\x1b[2J"):
        say("A warning")

    written = terminal.getvalue()
    assert ("\r" in written) == is_live and "\x1b" not in written
    # What stays on the screen is what follows each line's last return.
    assert [line.rpartition("\r")[2].strip() for line in written.split("\n")][1:] == ["A warning", ""]


def test_a_long_step_is_not_silent_in_a_log(monkeypatch):
    lines, has_spoken = [], threading.Event()
    monkeypatch.setattr(module, "_MAX_SILENCE_S", 0.01)
    monkeypatch.setattr(module, "say", lambda line: (lines.append(line), has_spoken.set()))

    with Progress([LONG]).running(LONG, "1M tokens"):
        assert has_spoken.wait(60)

    assert "1M tokens: still running" in lines[0]


def test_the_bar_is_not_left_full_by_a_part_that_is_done(clock):
    progress = Progress([SHORT])
    clock.now_s = 10
    progress.finish(SHORT)
    assert progress.status() == "[##########] done"

    progress.plan([SHORT])

    assert progress.status() == "[#####.....] 10 s left"
