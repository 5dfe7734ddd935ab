"""The outcome of one check."""

from dataclasses import dataclass
from enum import StrEnum


class Level(StrEnum):
    OK = "ok"
    WARNING = "warning"  # Something works less well, or only a part of Longwatch works.
    PROBLEM = "problem"  # Results would be lost or wrong.


@dataclass(frozen=True)
class Finding:
    check: str
    detail: str
    level: Level = Level.OK
    fix: str = ""


def warning(check: str, detail: str, fix: str) -> Finding:
    return Finding(check, detail, Level.WARNING, fix)


def problem(check: str, detail: str, fix: str) -> Finding:
    return Finding(check, detail, Level.PROBLEM, fix)
