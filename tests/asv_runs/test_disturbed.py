"""Samples whose threads really wait for a core."""

import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="only Linux counts the wait")

# Three threads on one core, for the samples that `is_busy` names. Those report 99 s, and the others `quiet_s`.
CROWD = """
import hashlib, os, threading
NAME = {name!r}

def latency(length, number):
    if not ({is_busy}):
        return {quiet_s}
    os.sched_setaffinity(0, {{min(os.sched_getaffinity(0))}})
    work, is_done = lambda: hashlib.sha512(bytes(8 << 20)), threading.Event()

    def compete():  # until this thread is through, or it might run after them and never wait
        while not is_done.is_set():
            work()

    others = [threading.Thread(target=compete) for _ in range(2)]
    for thread in others:
        thread.start()
    work()
    is_done.set()
    for thread in others:
        thread.join()
    return 99
"""


def commit(toy, name, is_busy, quiet_s=10):
    return toy.commit({"src/longwatch/toy.py": CROWD.format(name=name, is_busy=is_busy, quiet_s=quiet_s)}, name)


def test_a_disturbed_sample_is_taken_again_and_dropped(toy, longwatch):
    commit(toy, "busy at first", "number in (0, 2)", "10 + number")

    assert longwatch("run", "--jobs", "0-1")[0] == 0

    (row,), (phase,) = toy.rows("toy.latency"), toy.rows("toy.latency.attention")
    assert row["samples"] == phase["samples"] == [11, 13, 14]
    assert row["details"] == {"cpu_wait": 0, "dropped_samples": 2}


def test_a_pair_of_samples_is_dropped_on_both_sides_if_either_was_disturbed(toy, longwatch):
    commit(toy, "base", "False", "10 + number")
    commit(toy, "head", "number % 3 != 0", "10 + number")

    code, out, _ = longwatch("compare", "HEAD~1", "HEAD", "--run", "--jobs", "0-1", "--format", "json")

    assert (code, {row["verdict"] for row in json.loads(out)["rows"]}) == (0, {"unchanged"})
    base, head = (row["samples"] for row in toy.rows("toy.latency"))
    assert base == head and base[:3] == [10, 13, 16]
