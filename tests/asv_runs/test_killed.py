"""A few of the kills that scripts/kill_trials.py makes fifty of. Its checks follow each one."""

import random
import runpy

import pytest
from toy_project import ROOT


@pytest.mark.parametrize(("job", "size", "whole"), [("Runs", 12, 12), ("Imports", 5_000, 3)])
def test_a_kill_at_a_random_moment_loses_nothing_and_the_next_attempt_finishes(tmp_path, job, size, whole):
    trials = runpy.run_path(str(ROOT / "scripts/kill_trials.py"))

    *_, finally_stored = trials["torment"](trials[job](tmp_path, size), 2, random.Random(0))

    assert finally_stored in range(whole, 1000, whole)
