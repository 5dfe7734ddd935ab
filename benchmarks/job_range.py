"""Reads `--jobs A-B`, which `run`, `needle` and `load` all take."""

import re
from collections.abc import Sequence
from textwrap import shorten

from .suite import SettingsError


def job_range(jobs: str, lengths: Sequence[int]) -> slice:
    """A job is one context length, and there is always a job 0. B may lie past the last."""
    num_jobs = max(len(lengths), 1)
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*-\s*([0-9]{1,9})\s*", jobs)
    if not match or int(match[1]) >= min(int(match[2]), num_jobs):
        raise SettingsError(
            f"Bad job range {jobs!r}: --jobs (LONGWATCH_JOBS) takes A-B with A below B, a half-open slice of the"
            f" context lengths {shorten(str(list(lengths)), 160, placeholder=' ...]')}, so 0-{num_jobs} is all of them."
        )
    return slice(int(match[1]), int(match[2]))
