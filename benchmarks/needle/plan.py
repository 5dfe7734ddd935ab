"""What a needle test measures: its settings, its grid of lengths and depths, and its jobs."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..suite import SettingsError

# Raise it when a change to the prompts could move a result. Results of two revisions never merge.
REVISION = 1
LOOKUP_MODEL = "builtin:lookup"
MIN_LENGTH = 200
# Room after the prompt: seven digits at a token each, and a little for whatever a model puts around them.
ANSWER_TOKENS = 16
MAX_CELLS = 100_000


class Cell(NamedTuple):
    context_length: int
    depth_percent: float
    seed: int  # the round


@dataclass(frozen=True)
class Settings:
    """What decides a result, beside the cell. Only results of equal settings share a run name."""

    model: str
    attn_type: str = "dense"
    kv_cache_dtype: str = "auto"
    sparse_config: Mapping[str, Any] = field(default_factory=dict)
    pattern: str = ""  # a digest of the pattern file
    haystack: str = ""  # a digest of the haystack file's text
    together: Sequence[float] = ()  # the depths that share one haystack; empty when each has its own prompt
    device: str = "auto"
    chunk_size: int | None = None
    url: str = ""
    revision: int = REVISION


@dataclass(frozen=True)
class Job:
    """The cells of one length, and all that a process needs to measure them."""

    settings: Settings
    cells: Sequence[Cell]
    kv_cache_cpu: bool = False
    extend_context: bool = False
    pattern_path: str | None = None
    haystack_text: str | None = None

    @property
    def context_length(self) -> int:
        return self.cells[0].context_length

    def rounds(self) -> dict[int, list[float]]:
        """Each round's depths, deepest first: a prompt then finds all that precedes its needle in the cache."""
        depths: dict[int, list[float]] = {}
        for cell in sorted(self.cells, key=lambda cell: (cell.seed, -cell.depth_percent)):
            depths.setdefault(cell.seed, []).append(cell.depth_percent)
        return depths


def evenly_spaced(first: int, last: int, count: int) -> list[int]:
    """Rounded, and with both ends, as MInference spaces its lengths and depths."""
    step = (last - first) / max(count - 1, 1)
    return [round(first + number * step) for number in range(count)]


def job_slice(lengths: Sequence[int], jobs: str | None) -> list[int]:
    """The distinct lengths of the half-open slice A-B."""
    start, stop = 0, len(lengths)
    if jobs is not None:
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*-\s*([0-9]{1,9})\s*", jobs)
        if not match or int(match[1]) >= min(int(match[2]), stop):
            raise SettingsError(
                f"Bad job range {jobs!r}: --jobs takes A-B with A below B, a half-open slice of the {stop} context"
                f" lengths, so 0-{stop} is all of them."
            )
        start, stop = int(match[1]), int(match[2])
    return list(dict.fromkeys(lengths[start:stop]))


def digest(content: object) -> str:
    data = content if isinstance(content, bytes) else json.dumps(content, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:12]
