"""Whether `regressions --confirm` finds the one slower commit of twelve, beside a neighbour that comes and goes.

The neighbour takes a core at random half of the time, both while the commits are measured and while the alerts are
confirmed. Each trial has a throwaway clone of HEAD in FOLDER, and its outcome is appended to FOLDER/trials.jsonl.
Running the script again on the same folder goes on from there. Give it the machine to itself.
"""

import argparse
import json
import os
import random
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from command import longwatch
from trial_clone import BASE, clone_with

from longwatch.measure.demo import plants

_NUM_TRIALS = 5
_NUM_COMMITS = 12
_SLOWDOWN = 0.3
_SPELL_S = (0.5, 5)
_CELL = ("--profile=gate", "--bench=context_length=2048,")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the clones, their databases and the log")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no trial after this long")
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the neighbour takes a core of the CPU
    deadline, log = time.monotonic() + 60 * arguments.minutes, arguments.folder / "trials.jsonl"
    outcomes = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    while len(outcomes) < _NUM_TRIALS and time.monotonic() < deadline:
        outcomes.append(_run_trial(arguments.folder.absolute() / f"clone-{len(outcomes)}", len(outcomes)))
        with log.open("a") as file:
            print(json.dumps(outcomes[-1]), file=file)
        print(json.dumps(outcomes[-1]), file=sys.stderr)
    num_right = sum(outcome["is_right"] for outcome in outcomes)
    print(f"Right in {num_right} of {len(outcomes)} (target: {_NUM_TRIALS} of {_NUM_TRIALS})")
    return 0 if num_right == _NUM_TRIALS else 1


def _run_trial(clone: Path, seed: int) -> dict[str, Any]:
    chance = random.Random(seed)
    guilty = chance.randrange(1, _NUM_COMMITS)
    shutil.rmtree(clone, ignore_errors=True)  # of a trial that was interrupted
    clone_with(clone, {})
    plants.git(clone, "checkout", "-B", "main")
    plants.git(clone, "remote", "remove", "origin")  # or its default branch would be the history
    commits = [
        plants.commit(clone, plants.slowdown(_SLOWDOWN) if number == guilty else plants.NOTHING, f"Commit {number}")
        for number in range(_NUM_COMMITS)
    ]
    longwatch("run", "--db=warm-up.db", *_CELL, cwd=clone, exit_codes=[0])  # compiles the kernels
    with _neighbour(chance):
        run = longwatch("run", f"{BASE}..main", *_CELL, cwd=clone, exit_codes=[0])
        before = longwatch("regressions", "--format=json", cwd=clone)
        after = longwatch("regressions", "--confirm", "--profile=gate", "--format=json", cwd=clone)
    clone.with_suffix(".log").write_text(run.messages + after.messages)
    history, alerts = (json.loads(done.output)["alerts"] for done in (before, after))
    confirmed = [alert for alert in alerts if alert["state"] == "confirmed"]
    return {
        "guilty": guilty,
        "is_right": [(alert["commit"], bool(alert["proof"])) for alert in confirmed] == [(commits[guilty], True)],
        "before": [[commits.index(alert["commit"]), alert["state"]] for alert in history],
        "after": [[commits.index(alert["commit"]), alert["state"]] for alert in alerts],
        "ratios": [round(alert["proof"]["ratio"], 3) for alert in confirmed if alert["proof"]],
        "run_seconds": round(run.elapsed_s),
        "confirm_seconds": round(after.elapsed_s),
    }


@contextmanager
def _neighbour(chance: random.Random) -> Iterator[None]:
    """A thread will do, since this process only waits meanwhile."""
    stop = threading.Event()

    def come_and_go() -> None:
        while not stop.is_set():
            until_s, is_busy = time.monotonic() + chance.uniform(*_SPELL_S), chance.random() < 0.5
            while is_busy and time.monotonic() < until_s:
                pass
            stop.wait(until_s - time.monotonic())

    thread = threading.Thread(target=come_and_go)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


if __name__ == "__main__":
    sys.exit(main())
