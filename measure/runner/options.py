"""What a run was asked for."""

import os
import re
from dataclasses import dataclass
from typing import Any, Self

from longwatch.results.errors import ResultsError

_SELECTION = ("profile", "model", "jobs", "shard")
_WITH_VARIABLES = (*_SELECTION, "machine", "db", "time_budget", "pins")


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Named after the flags of `longwatch run`. An empty text stands for the default."""

    profile: str = ""
    model: str = ""
    jobs: str = ""
    shard: str = ""
    machine: str = ""
    db: str = ""
    time_budget: str = ""
    project: str = ""
    bench: tuple[str, ...] = ()
    resume: bool = False
    pool: bool = False
    ray: str = ""
    pins: str = ""

    def __post_init__(self) -> None:
        if self.pins not in ("", "follow", "installed"):
            raise ResultsError(f"LONGWATCH_PINS is {self.pins!r}: choose follow or installed.")
        if self.ray and self.pins == "follow":
            raise ResultsError("A Ray node has only its installed libraries: leave out --ray or --pins follow.")
        for pattern in self.bench:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ResultsError(f"--bench {pattern!r} is not a regular expression: {error}.") from None

    @classmethod
    def from_flags(cls, bench: str | list[str] | None = None, **flags: Any) -> Self:
        """A flag that is not given falls back on its variable, which is all that a bare `asv run` has."""
        fields: dict[str, Any] = {name: os.environ.get(_variable(name), "") for name in _WITH_VARIABLES}
        fields |= {name: value for name, value in flags.items() if value}
        return cls(bench=tuple(filter(None, bench if isinstance(bench, list) else [bench])), **fields)

    @property
    def selection_variables(self) -> dict[str, str]:
        """The choice of cells, for the benchmarks. asv gives them no arguments."""
        return {_variable(name): value for name in _SELECTION if (value := getattr(self, name))}


def _variable(name: str) -> str:
    return f"LONGWATCH_{name.upper()}"
