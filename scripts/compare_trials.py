"""How often `longwatch compare --run` raises a false alarm, and how often it catches a planted fault, on this machine.

The trials run on the `smoke` profile in a throwaway clone of HEAD. Each outcome is appended to FOLDER/trials.jsonl,
and running the script again on the same folder goes on from there. Give it the machine to itself.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

from command import longwatch

Rows = list[dict[str, Any]]

_STRETCH = """

def _stretched(function, share):
    from time import perf_counter

    def slower(*arguments, **options):
        started = perf_counter()
        result = function(*arguments, **options)
        until = started + (perf_counter() - started) * (1 + share)
        while perf_counter() < until:
            pass
        return result

    return slower

"""


@dataclass(frozen=True)
class Trial:
    name: str
    planted: str  # appended to engine/llm.py
    selection: tuple[str, ...]  # the options that choose among the profile's cells
    count: int
    misses_allowed: int
    is_right: Callable[[int, Rows], bool]  # given the exit code and the regressed rows


def _blames_attention(rows: Rows) -> bool:
    phases = [(row["explanation"] or {}).get("phase") for row in rows if row["unit"] == "seconds"]
    return set(phases) == {"attention"}


TRIALS = (
    Trial("identical", "", (), 20, 1, lambda code, rows: code == 0),
    Trial(
        "slowdown",
        _STRETCH + "LLM.step = _stretched(LLM.step, 0.10)\n",
        ("--jobs", "0-1"),
        10,
        1,
        lambda code, rows: code == 1 and any(row["unit"] == "seconds" for row in rows),
    ),
    Trial(
        "memory",
        '\n_ballast = b"x" * BALLAST_BYTES\n',
        ("--jobs", "0-1", "--bench", "peak_memory"),
        10,
        1,
        lambda code, rows: code == 1 and any(row["benchmark"] == "inference.peak_memory" for row in rows),
    ),
    Trial(
        "attention",
        _STRETCH + "from longwatch.kernels import cpu\ncpu.attention = _stretched(cpu.attention, 0.5)\n",
        ("--jobs", "2-3"),
        1,
        0,
        lambda code, rows: code == 1 and _blames_attention(rows),
    ),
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
        _prepare(clone)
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


def _prepare(clone: Path) -> None:
    """A tag for the base, and one for each trial's commit on top of it. The folder appears only when it is whole."""
    draft = clone.with_name(f"draft-{os.getpid()}")
    subprocess.run(["git", "clone", "--quiet", Path(__file__).parents[1], draft], check=True)

    def git(*arguments: str) -> None:
        identity = ["-c", "user.name=Trials", "-c", "user.email=trials@example.com", "-c", "commit.gpgsign=false"]
        subprocess.run(["git", "-C", draft, *identity, *arguments], check=True, capture_output=True)

    # This also compiles the kernels, ahead of any trial.
    longwatch("run", "--profile", "smoke", "--bench", "peak_memory", cwd=draft, exit_codes=[0])
    rows = map(json.loads, longwatch("export", cwd=draft).output.splitlines())
    peak_bytes = max(row["value"] for row in rows if row["benchmark"] == "inference.peak_memory")
    git("tag", "trial-base")
    for trial in TRIALS:
        git("checkout", "--detach", "trial-base")
        with (draft / "engine/llm.py").open("a") as file:
            file.write(trial.planted.replace("BALLAST_BYTES", str(round(0.05 * peak_bytes))))
        git("commit", "--all", "--allow-empty", "--message", f"Plant: {trial.name}")
        git("tag", f"trial-{trial.name}")
    draft.rename(clone)


def _run_trial(clone: Path, trial: Trial, number: int) -> dict[str, Any]:
    commits = ("trial-base", f"trial-{trial.name}")
    done = longwatch("compare", *commits, "--run", "--profile=smoke", *trial.selection, "--format=json", cwd=clone)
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
        "regressed": [[row["benchmark"], round(row["ratio"], 3)] for row in regressed],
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
