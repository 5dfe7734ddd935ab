"""What tells the two sides of a comparison apart, where both are of one commit."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from longwatch.results.records import Params
from longwatch.results.units import format_params


class Between(NamedTuple):
    """A parameter or the machine, and its value on each side. An empty one stands for series that lack it."""

    name: str
    base: str
    head: str

    def __str__(self) -> str:
        return f"{self.name}={self.base},{self.head}"


def side_labels(between: Sequence[Between], describe: Callable[[Params], str] = format_params) -> tuple[str, str]:
    def label(values: Iterable[tuple[str, str]]) -> str:
        return ", ".join(describe({name: value}) if value else f"no {name}" for name, value in values)

    return label((one.name, one.base) for one in between), label((one.name, one.head) for one in between)
