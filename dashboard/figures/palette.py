"""Decides how a line looks. Its colour depends on what it stands for, never on the chart or on what else is there."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple
from zlib import crc32

from longwatch.dashboard.figures.style import BETTER, MAIN, NEUTRAL
from longwatch.results.records import Params, Series
from longwatch.results.sweeps.history import MACHINE, traits_of

# The first are after Okabe and Ito's palette for colour-blind readers. Grey and the colour of failure are left out.
_COLOURS = (MAIN, "#e69f00", BETTER, "#cc79a7", "#a0703c", "#8f6fe0", "#d6336c", "#56b4e9", "#8aa812", "#c44fd1")
_SYMBOLS = (
    *("circle", "square", "diamond", "triangle-up", "pentagon"),
    *("triangle-down", "star", "hexagon", "triangle-left", "triangle-right"),
)
_DASHES = ("solid", "dash", "dashdot", "longdash")  # Dots mark a second commit.
_PEER_SYMBOLS = {"llama.cpp": "y-down-open", "transformers": "asterisk-open", "openvino": "y-up-open"}
NUM_COLOURS = len(_COLOURS)
# For a parameter, the colour of its second value, and its first values. The very first is the plain one.
_KNOWN: dict[str, tuple[int, tuple[Any, ...]]] = {
    "attn_type": (1, ("dense", "sparse", "adaptive", "minference", "a_shape")),
    "kv_cache_dtype": (5, ("auto", "fp8", "fp8_e4m3", "fp8_e5m2")),
    "batch_size": (8, (1,)),
    "engine": (1, ("longwatch",)),
    "percentile": (1, ("p50", "p99")),
    "context_length": (2, ()),
    MACHINE: (1, ()),
}


class Look(NamedTuple):
    colour: str
    symbol: str
    dash: str = "solid"

    def trace(self, marker_size: float = 8) -> dict[str, Any]:
        return {
            "mode": "lines+markers",
            "line": {"color": self.colour, "width": 2, "dash": self.dash},
            "marker": {"color": self.colour, "symbol": self.symbol, "size": marker_size},
            "hoverinfo": "text",
        }


class Palette:
    """One project's. Values take colours in the order in which they were first stored, so later runs move none."""

    def __init__(self, series: Iterable[Series]) -> None:
        self._ranks: dict[str, dict[str, int]] = defaultdict(dict)
        known = ((name, value) for name, (_, values) in _KNOWN.items() for value in values)
        for name, value in (*known, *(pair for one in series for pair in traits_of(one).items())):
            ranks = self._ranks[name]
            ranks.setdefault(repr(value), len(ranks))

    def looks(self, things: Iterable[Params]) -> list[Look]:
        """For the lines of one chart, each given as the settings that its label names.

        There are more things than colours, so where two meet, the later gets another marker and dash.
        """
        looks, uses = [], Counter[int]()
        for index in map(self._colour_index, things):
            repeat = uses[index]
            looks.append(
                Look(_COLOURS[index], _SYMBOLS[(index + repeat) % NUM_COLOURS], _DASHES[repeat % len(_DASHES)])
            )
            uses[index] += 1
        return looks

    def _colour_index(self, settings: Params) -> int:
        """Plain settings add nothing, so “dense · fp8” looks like “fp8”. The first colour is kept for those alone."""
        total = 0
        for name, value in settings.items():
            if rank := self._ranks.get(name, {}).get(repr(value), 0):
                total += (_KNOWN[name][0] if name in _KNOWN else 1 + crc32(name.encode())) + rank - 1
        return total and 1 + (total - 1) % (NUM_COLOURS - 1)


def peer_looks(engines: Iterable[str]) -> list[Look]:
    """In grey, so that colour stays with our own settings. One engine may come at several precisions."""
    return [
        Look(NEUTRAL, _PEER_SYMBOLS.get(engine, "cross-thin-open"), f"{3 + 3 * index}px,3px")
        for index, engine in enumerate(engines)
    ]
