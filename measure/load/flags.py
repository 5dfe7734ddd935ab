"""What the flags of `longwatch load` mean. Bad ones are refused here, before anything is sent."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longwatch.benchmarks.job_range import job_range
from longwatch.measure.console import say
from longwatch.measure.load.errors import MAX_LOAD, MAX_TOKENS, EndpointError
from longwatch.measure.load.plan import LoadCell
from longwatch.measure.load.recorded.dataset import Dataset
from longwatch.measure.load.recorded.trace import Trace
from longwatch.results.goals import LATENCY_OF_GOAL
from longwatch.results.spelling import param_value
from longwatch.results.text import counted

_MIN_RATE = 0.0001
_MAX_LENGTH_SCALE = 16
_BAD_RATE = (
    "--request-rate takes `auto`, or requests a second between commas, such as 0.5,1,2, and not {!r}; "
    "to send as fast as the server answers, use --concurrency"
)
_BAD_SCALE = "--time-scale takes factors above 0 between commas, such as 0.5 for twice as fast, and not {!r}"
# What a space leaves over of a list or a label. A resolver would take even 4 for an address.
_STRAY_VALUE = r"(?:(?:\d*\.)?\d+[km]?|auto)(?:,.*)?|,.*|[\w.-]+=.*"
_MADE_UP = ("context_length", "jobs", "shared_prefix", "turns", "turn_tokens")
# For a flag: those of which it needs one, and those that it rules out.
_COMBINATIONS = {
    "dataset": ((), ("trace", *_MADE_UP)),
    "trace": ((), _MADE_UP),
    "time_scale": (("trace",), ()),
    "length_scale": (("trace", "dataset"), ()),
    "threshold": (("url_b",), ()),
}

Lists = list[str] | None


def check_combinations(is_given: Callable[[str], bool], url_b: str | None) -> None:
    # vLLM takes its goals between spaces, and the second would pass for a host and port.
    if url_b and url_b.lower().partition(":")[0] in LATENCY_OF_GOAL:
        raise EndpointError("--goodput takes its goals between commas, such as ttft:200,tpot:50")
    if url_b and re.fullmatch(_STRAY_VALUE, url_b, re.IGNORECASE):
        raise EndpointError(
            f"{url_b.partition('=')[0]!r} is no second server's URL; write a list with commas and no spaces, "
            "as in --concurrency 1,4, and give each NAME=VALUE its own --param"
        )
    for name, (needs, excludes) in _COMBINATIONS.items():
        if is_given(name) and needs and not any(map(is_given, needs)):
            raise EndpointError(f"{_flag(name)} applies only with {' or '.join(map(_flag, needs))}; leave it out")
        if is_given(name) and (other := next(filter(is_given, excludes), None)):
            raise EndpointError(f"{_flag(name)} cannot be combined with {_flag(other)}; leave one out")


def context_lengths(lists: Lists, jobs: str | None) -> Sequence[int | None]:
    lengths = _whole_numbers(lists or ["128,512"], "--context-length", MAX_TOKENS)
    return lengths[job_range(jobs, lengths)] if jobs else lengths


def cells(
    lengths: Sequence[int | None], concurrency: Lists, request_rate: Lists, time_scale: Lists, *, has_trace: bool
) -> tuple[LoadCell, ...]:
    """Each length under each kind of traffic, the lightest first. The length of recorded traffic is None."""
    if not (concurrency or request_rate or time_scale):
        concurrency, time_scale = (None, ["1"]) if has_trace else (["1"], None)
    rates = [item.lower() for item in _items(request_rate or [])]
    traffic = [
        *((count, None, None) for count in _whole_numbers(concurrency or [], "--concurrency", MAX_LOAD)),
        *((None, rate, None) for rate in _decimals([one for one in rates if one != "auto"], _BAD_RATE)),
        *((None, None, scale) for scale in reversed(_decimals(_items(time_scale or []), _BAD_SCALE))),
        *([(None, None, None)] if "auto" in rates else []),
    ]
    return tuple(LoadCell(length, *one) for length in lengths for one in traffic)


def recorded(
    dataset: Path | None, trace: Path | None, requests: int | None, length_scale: float
) -> Dataset | Trace | None:
    if not 0 < length_scale <= (1 if dataset else _MAX_LENGTH_SCALE):
        raise EndpointError(f"--length-scale needs a factor above 0 and up to 1, or {_MAX_LENGTH_SCALE} for a trace")
    if dataset is None:
        return Trace.read(trace, requests, length_scale) if trace else None
    found = Dataset.read(dataset, requests, length_scale)
    if found.num_skipped:
        say(f"Left out of {dataset}: {counted(found.num_skipped, 'conversation')} in which no user speaks.")
    return found


@dataclass(frozen=True)
class Sides:
    """Gives each of `count` servers its own value of a flag."""

    count: int

    def split(self, text: str | None, flag: str) -> Sequence[str | None]:
        if text is None or self.count == 1:
            return [text] * self.count
        if len(values := _items([text])) > self.count or not all(values):
            raise EndpointError(f"{flag} takes one value for both servers, or two as in A,B, and not {text!r}")
        return values * (self.count // len(values))

    def repeated(self, values: Sequence[Any] | None, flag: str) -> Sequence[Any]:
        if values and len(values) != self.count and self.count > 1:
            raise EndpointError(f"with two URLs, give {flag} twice: first for A, and then for B")
        return values[-self.count :] if values else [None] * self.count

    def params(self, assignments: Sequence[str]) -> list[dict[str, Any]]:
        values: dict[str, list[str]] = {}
        for assignment in assignments:
            name, _, value = (part.strip() for part in assignment.partition("="))
            if not (name and value and assignment.isprintable()):
                raise EndpointError(f"--param needs NAME=VALUE, such as kv_cache_dtype=fp8, and not {assignment!r}")
            values.setdefault(name, []).append(value)
            if len(values[name]) > self.count:
                raise EndpointError(f"--param gives {name} more values than there are servers; leave one out")
        split = {name: self.split(",".join(some), f"--param {name}") for name, some in values.items()}
        return [{name: param_value(str(some[side])) for name, some in split.items()} for side in range(self.count)]


def _flag(name: str) -> str:
    return "URL_B" if name == "url_b" else f"--{name.replace('_', '-')}"


def _items(lists: list[str]) -> list[str]:
    return [item.strip() for text in lists for item in text.split(",")]


def _whole_numbers(lists: list[str], flag: str, most: int) -> list[int]:
    numbers = set()
    for item in _items(lists):
        match = re.fullmatch(r"([1-9][0-9]{0,8})([km]?)", item.lower())
        number = int(match[1]) * {"": 1, "k": 2**10, "m": 2**20}[match[2]] if match else 0
        if not 0 < number <= most:
            raise EndpointError(
                f"{flag} takes whole numbers from 1 to {most} between commas, such as 64,512,4K, and not {item!r}"
            )
        numbers.add(number)
    return sorted(numbers)


def _decimals(items: list[str], complaint: str) -> list[float]:
    for item in items:
        if not re.fullmatch(r"[0-9]*\.?[0-9]+", item) or not _MIN_RATE <= float(item) <= MAX_LOAD:
            raise EndpointError(complaint.format(item))
    return sorted(set(map(float, items)))
