"""How often `longwatch compare --run` raises a false alarm, and how often it catches a planted fault, on this machine.

The trials run on the `gate` profile in a throwaway clone of HEAD. Each outcome is appended to FOLDER/trials.jsonl,
and running the script again on the same folder goes on from there. Give it the machine to itself.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

from command import longwatch
from trial_clone import BASE, clone_with

from longwatch.measure.demo import plants

Rows = list[dict[str, Any]]

_SHORT_CELLS = ("--bench", "context_length=(128|2048),")


@dataclass(frozen=True)
class Trial:
    name: str
    plant: plants.Plant
    selection: tuple[str, ...]  # the options that choose among the profile's cells
    count: int
    misses_allowed: int
    is_right: Callable[[int, Rows], bool]  # given the exit code and the regressed rows


def _blames_attention(rows: Rows) -> bool:
    phases = [(row["explanation"] or {}).get("phase") for row in rows if row["unit"] == "seconds"]
    return set(phases) == {"attention"}


def _names(word: str) -> Callable[[int, Rows], bool]:
    return lambda code, rows: code == 1 and any(word in f"{row['benchmark']} {row['params']}" for row in rows)


_BALLAST = plants.Plant("engine/llm.py", '\n_ballast = b"x" * (12 << 20)\n')  # 5% of the short cell's peak
_ATTENTION = plants.slowdown(0.5, "cpu.attention", "from longwatch.kernels import cpu")
TRIALS = (
    Trial("identical", plants.NOTHING, _SHORT_CELLS, 20, 0, lambda code, rows: code == 0),
    Trial("slowdown", plants.slowdown(0.05), _SHORT_CELLS, 10, 1, _names("time")),
    Trial("memory", _BALLAST, ("--bench", "peak_memory.*context_length=128,"), 10, 1, _names("peak_memory")),
    Trial("attention", _ATTENTION, ("--jobs", "1-2"), 1, 0, lambda code, rows: code == 1 and _blames_attention(rows)),
    Trial("gate", plants.NOTHING, (), 1, 0, lambda code, rows: code == 0),
    Trial("loop", plants.QUADRATIC_LOOP, (), 1, 0, _names("16384")),
    Trial("leak", plants.LEAK, (), 1, 0, _names("memory_growth")),
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the clone, its database and the log")
    parser.add_argument("--only", nargs="+", choices=[trial.name for trial in TRIALS], help="default: all")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no trial after this long")
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the faults are planted in the CPU's back end and memory
    deadline = time.monotonic() + 60 * arguments.minutes
    clone, log = arguments.folder.absolute() / "clone", arguments.folder / "trials.jsonl"
    trials = [trial for trial in TRIALS if trial.name in (arguments.only or [trial.name])]
    if not clone.exists():
        clone.parent.mkdir(parents=True, exist_ok=True)
        clone_with(clone, {trial.name: trial.plant for trial in TRIALS})
        longwatch("run", "--profile=gate", cwd=clone, exit_codes=[0])  # compiles the kernels, ahead of any trial
    outcomes = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    # The kinds take turns, so that a noisy quarter of an hour falls on all alike.
    queue = sorted(
        ((n / trial.count, n, trial) for trial in trials for n in range(trial.count)), key=lambda one: one[0]
    )
    for _, number, trial in queue:
        is_done = any((outcome["trial"], outcome["number"]) == (trial.name, number) for outcome in outcomes)
        if not is_done and time.monotonic() < deadline:
            outcomes.append(_run_trial(clone, trial, number))
            with log.open("a") as file:
                print(json.dumps(outcomes[-1]), file=file)
            print(json.dumps(outcomes[-1]), file=sys.stderr)
    verdicts = [_summarise(trial, outcomes) for trial in trials]
    return 0 if all(verdicts) else 1


def _run_trial(clone: Path, trial: Trial, number: int) -> dict[str, Any]:
    commits = (BASE, f"trial-{trial.name}")
    done = longwatch("compare", *commits, "--run", "--profile=gate", *trial.selection, "--format=json", cwd=clone)
    rows = json.loads(done.output)["rows"]
    if any(row["verdict"] in ("failed", "fixed") for row in rows):  # a side did not run, so the trial tells nothing
        sys.exit(done.messages)
    regressed = [row for row in rows if row["verdict"] == "regressed"]
    return {
        "trial": trial.name,
        "number": number,
        "is_right": trial.is_right(done.exit_code, regressed),
        "exit": done.exit_code,
        "seconds": round(done.elapsed_s, 1),
        "executions": done.messages.count("Round "),
        "inconclusive": sum(row["verdict"] == "inconclusive" for row in rows),
        "regressed": [[row["benchmark"], round(row["ratio"] or 0, 3)] for row in regressed],
    }


def _summarise(trial: Trial, outcomes: Rows) -> bool:
    own = [outcome for outcome in outcomes if outcome["trial"] == trial.name]
    num_right = sum(outcome["is_right"] for outcome in own)
    target = f"{trial.count - trial.misses_allowed} of {trial.count}"
    line = f"{trial.name}: right in {num_right} of {len(own)} (target: {target})"
    if own:
        seconds, unsure = median(one["seconds"] for one in own), fmean(one["inconclusive"] for one in own)
        line += f"; {seconds:.0f} s and {unsure:.1f} inconclusive series a run"
    print(line)
    return len(own) == trial.count and num_right >= trial.count - trial.misses_allowed


if __name__ == "__main__":
    sys.exit(main())
