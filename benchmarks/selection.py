"""Turns the LONGWATCH_* variables into the cells of this run."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from .job_range import job_range
from .profile import Profile, ProfileCell, load_profile
from .suite import SettingsError


def whole_profile(environ: Mapping[str, str]) -> Profile:
    # asv discovers and runs benchmarks in temporary folders, so paths count from its configuration's folder.
    folder = Path(environ.get("ASV_CONF_DIR", "."))
    return load_profile(environ.get("LONGWATCH_PROFILE") or "default", environ.get("LONGWATCH_MODEL"), folder)


def selected_profile(environ: Mapping[str, str]) -> Profile:
    """The chosen profile, with only the cells of the chosen jobs and shard."""
    profile = whole_profile(environ)
    cells = list(profile.cells)
    if shard := environ.get("LONGWATCH_SHARD"):
        cells = _shard_cells(profile, shard)
    if jobs := environ.get("LONGWATCH_JOBS"):
        lengths = _job_lengths(profile, jobs)
        cells = [cell for cell in cells if cell.params.get("context_length") in lengths]
    return replace(profile, cells=tuple(cells))


def _job_lengths(profile: Profile, jobs: str) -> set[int | None]:
    """None stands for the cells with no context length. They go with job 0, so that job ranges cover every cell."""
    lengths = profile.context_lengths
    chosen = job_range(jobs, lengths)
    return {*lengths[chosen], *([None] if chosen.start == 0 else [])}


def _shard_cells(profile: Profile, shard: str) -> list[ProfileCell]:
    """Deal the costliest cell to the lightest shard. Only the profile counts, so all shards agree."""
    match = re.fullmatch(r"\s*([0-9]{1,4})\s*/\s*([0-9]{1,4})\s*", shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise SettingsError(
            f"Bad shard {shard!r}: --shard (LONGWATCH_SHARD) takes I/N with I from 1 to N, such as 1/2."
        )
    loads = [0.0] * int(match[2])
    mine = []
    for cell in sorted(profile.cells, key=lambda cell: -cell.weight_s):
        lightest = loads.index(min(loads))
        loads[lightest] += cell.weight_s
        if lightest == int(match[1]) - 1:
            mine.append(cell)
    return [cell for cell in profile.cells if cell in mine]
