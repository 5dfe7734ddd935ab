"""Gives commits that have no date the place that their file's order gives them.

Commits are ordered by date, or else by `recorded_at`, and then by id. So it is `recorded_at` that is set.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from longwatch.results.store import schema
from longwatch.results.store.database import Database

_COMMITS = """
    SELECT c.hash, c.id, COALESCE(c.date, c.recorded_at), c.date IS NOT NULL
    FROM commits c JOIN projects p ON p.id = c.project_id WHERE p.name = :project
"""
_ROOM_S = 0.001  # for billions of steps of one bit


@dataclass(order=True)
class _Place:
    time: float
    id: int
    is_dated: bool = False


def last_commit_id(database: Database) -> int:
    return int(database.query("SELECT COALESCE(MAX(id), 0) FROM commits")[0][0])


def place_undated(database: Database, project: str, files: Iterable[Sequence[str]], last_old_id: int) -> list[str]:
    """`files` are the hashes of each file, as they appear in it. Commits with ids beyond `last_old_id` are theirs.

    Returns the undated commits that were given a new place among dated ones.
    """
    places = {
        one: _Place(time, number, dated) for one, number, time, dated in database.query(_COMMITS, project=project)
    }
    before = {one: place.time for one, place in places.items() if not place.is_dated}
    if not before:
        return []
    for hashes in files:
        listed = [places[one] for one in hashes if one in places]
        if any(not one.is_dated for one in listed):
            # With nothing before them they count as oldest, so that a later file with dates follows them.
            first_new_id = min((one.id for one in listed if one.id > last_old_id), default=last_old_id + 1)
            newest = max((one for one in places.values() if one.id < first_new_id), default=_Place(1, 0))
            _place(listed, newest, last_old_id)
        last_old_id = max([last_old_id, *(one.id for one in listed)])
    if moved := [one for one, time in before.items() if places[one].time != time]:
        with database.transaction() as connection:
            for place in map(places.__getitem__, moved):
                connection.execute(schema.commits.update().filter_by(id=place.id).values(recorded_at=place.time))
    return moved if len(before) < len(places) else []


def _place(listed: list[_Place], newest: _Place, last_old_id: int) -> None:
    ahead = deque(one for one in listed if one.is_dated)
    if sum((first.time > second.time) - (first.time < second.time) for first, second in pairwise(ahead)) > 0:
        listed, ahead = listed[::-1], deque(reversed(ahead))  # the file has its newest first
    previous = newest if not ahead or newest < ahead[0] else _Place(ahead[0].time - _ROOM_S, 0)
    lowest = _Place(0, 0)
    for place in listed:
        is_new = place.id > last_old_id
        if place.is_dated:
            ahead.popleft()
        elif is_new or (ahead and not lowest < place < ahead[0]):
            place.time = previous.time if place.id > previous.id else math.nextafter(previous.time, math.inf)
        # What is appended to commits that were stored already is newer than all that is stored.
        previous = lowest = place if is_new or ahead else max(previous, newest)
