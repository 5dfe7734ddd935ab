"""What the asv plugin runs: `check` refuses bad settings early, and `serve` forks a process for each cell.

`serve` reads one JSON request a line, {"suite", "params", "checkouts", "seconds"}, where a quick cell takes
extra samples to fill "seconds". It answers with {"sample", "of"} lines and then {"outcomes"}.
It ends, with its cells, when its input closes.
Each model gets a worker of its own, so that what was imported for one never counts in another's memory.
"""

import contextlib
import functools
import json
import os
import sys
import time
from collections.abc import Callable
from importlib import metadata
from typing import Any

from .execution import Checkout
from .process import Abandoned, CellProcess
from .profile import Cell, Profile
from .selection import selected_profile, whole_profile
from .suite import SettingsError
from .suites import SUITES
from .workloads.libraries import PACKAGES, max_model_length, preload

# Warm-up may compile some kernels, and the first full-length sample the rest.
MAX_RESTARTS = 2
MAX_SAMPLES = 40


def check() -> None:
    """Print the profile's description, or {"error": one line}. Fetches the model, so that no cell has to."""
    try:
        profile = selected_profile(os.environ)
        _check_lengths(profile)
        answer: dict[str, Any] = {
            "profile": profile.name,
            "profile_text": profile.text,
            "num_cells": len(profile.cells),
            "elsewhere": [_described(cell) for cell in whole_profile(os.environ).cells if cell not in profile.cells],
            "packages": _installed_versions(),
        }
    except SettingsError as error:
        answer = {"error": str(error)}
    print(json.dumps(answer))


def _described(cell: Cell) -> dict[str, Any]:
    benchmarks = [f"{cell.suite.name}.{metric.name}({cell.label})" for metric in cell.suite.metrics]
    return {"suite": cell.suite.name, "params": cell.params, "benchmarks": benchmarks}


def _check_lengths(profile: Profile) -> None:
    limit_of = functools.cache(max_model_length)
    for cell in profile.cells:
        if cell.suite.longest_request:
            need, limit = cell.suite.longest_request(cell.params), limit_of(cell.params["model"])
            if need > limit:
                raise SettingsError(
                    f"{cell.suite.name}({cell.label}) needs {need} tokens and the model takes {limit}:"
                    " choose shorter lengths with --jobs or --profile, or another --model."
                )


def serve() -> None:
    # Whatever a library prints must not reach the answers.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    def answer(**message: Any) -> None:
        print(json.dumps(message), file=answers)

    profile = selected_profile(os.environ)
    preload()
    with contextlib.suppress(Abandoned, BrokenPipeError):
        for line in sys.stdin:
            request = json.loads(line)
            cell = Cell(SUITES[request["suite"]], request["params"])
            preload(cell.params.get("model"))
            checkouts = [checkout and Checkout(**checkout) for checkout in request["checkouts"]]
            answer(outcomes=_measure(cell, checkouts, profile, request["seconds"], answer))


def _measure(
    cell: Cell, checkouts: list[Checkout | None], profile: Profile, min_sampling_s: float, answer: Callable[..., None]
) -> list[dict[str, Any] | None]:
    """One process a checkout. They warm up together and then take turns, so that noise falls on all alike."""
    lifeline = sys.stdin.fileno()
    restarts_left = MAX_RESTARTS
    while True:
        with contextlib.ExitStack() as stack:
            processes = [CellProcess(cell, checkout, profile.num_samples, profile.timeout_s) for checkout in checkouts]
            for process in processes:
                stack.callback(process.close)
            for process in processes:
                process.wait(lifeline)
            turn, started = 0, time.monotonic()
            # The compiler's time and memory are not the cell's. Its output is now on disk, so start afresh.
            while not (restarts_left and any(process.has_compiled for process in processes)):
                running = [process for process in processes if process.outcome is None]
                if not running:
                    return [process.outcome for process in processes]
                turn += 1
                if turn <= profile.num_samples:
                    answer(sample=turn, of=profile.num_samples)
                wants_sample = turn <= MAX_SAMPLES and time.monotonic() - started < min_sampling_s
                for process in running:
                    process.take_turn(lifeline, wants_sample=wants_sample)
        restarts_left -= 1


def _installed_versions() -> dict[str, str]:
    versions = {}
    for name in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
