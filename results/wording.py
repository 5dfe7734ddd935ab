"""Names, sizes and times in a teammate's words, for the pages, the terminal and the chat alike."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any

from longwatch.results.params import baseline, differences, is_number, varied_names
from longwatch.results.records import Cell, Commit, Metric, Params, Series
from longwatch.results.text import counted
from longwatch.results.units import format_params

SEPARATOR = " · "
# In the order in which they are said.
_PARAM_PHRASES = {
    "model": "{}",
    "engine": "{}",
    "context_length": "{} tokens",
    "batch_size": "batch {}",
    "task": "{}",
    "attn_type": "{}",
    "pattern_path": "{}",
    "kv_cache_dtype": "{}",
    "quantization": "{} weights",
    "dtype": "{}",
    "chunk_size": "chunk {}",
    "block_size": "blocks of {}",
    "tensor_parallel_size": "{} ranks",
    "output_tokens": "{} out",
}
# Left unsaid while they have their usual value.
_SETTINGS = ("batch_size", "attn_type", "kv_cache_dtype", "chunk_size", "output_tokens")
_PARAM_TITLES = {"attn_type": "Attention", "kv_cache_dtype": "KV type"}
_MAX_PATH_LENGTH = 40
_SPANS = ((365 * 86400, "year"), (30 * 86400, "month"), (86400, "day"), (3600, "hour"), (60, "minute"))


def title(name: str) -> str:
    words = re.sub(
        r"\b(kv|kl|[cg]pu|rss|ttft|tpot|itl)\b", lambda one: one[0].upper(), name.replace("_", " ").replace(".", ": ")
    )
    return _PARAM_TITLES.get(name) or words[:1].upper() + words[1:]


def metric_title(metric: Metric) -> str:
    """Another project's benchmarks keep the names that their authors know."""
    return title(metric.name) if _is_part_of_suite(metric) else metric.benchmark


def in_sentence(text: str) -> str:
    """A title in the middle of a sentence. "KV bytes" stays as it is."""
    return text[:1].lower() + text[1:] if text[1:2].islower() else text


def param_value(name: str, value: Any) -> str:
    if is_number(value):
        return size(value)
    if name == "kv_cache_dtype" and value == "auto":
        return "unquantised"
    if name == "model":
        return str(value).rstrip("/").rpartition("/")[2]
    # Paths differ at their ends.
    is_long_path = (text := str(value)).startswith("/") and text.count("/") > 2 and len(text) > _MAX_PATH_LENGTH
    return "/".join(["…", *text.rstrip("/").split("/")[-2:]]) if is_long_path else text


def param_phrases(params: Params) -> list[str]:
    known = [
        phrase.format(param_value(name, params[name])) for name, phrase in _PARAM_PHRASES.items() if name in params
    ]
    return [re.sub(r"^1 (token|rank)s$", r"1 \1", phrase) for phrase in known] + [
        f"{name.removeprefix('sparse_config.')}={param_value(name, value)}"
        for name, value in params.items()
        if name not in _PARAM_PHRASES
    ]


def joined(*parts: str | None) -> str:
    return SEPARATOR.join(filter(None, parts))


def split_shared(captions: Sequence[str]) -> tuple[str, list[str]]:
    """The parts that all of these joined texts have, and what is left of each."""
    parts = [caption.split(SEPARATOR) for caption in captions]
    shared = [part for part in parts[0] if all(part in one for one in parts)]
    return joined(*shared), [joined(*(part for part in one if part not in shared)) for one in parts]


def describe(params: Params) -> str:
    return joined(*param_phrases(params))


def size(number: float) -> str:
    """131072 is 128K, while 8000 stays 8,000."""
    for unit, letter in ((2**20, "M"), (2**10, "K")):
        if number >= unit and number % unit == 0:
            return f"{int(number // unit):,}{letter}"
    return f"{int(number):,}" if number == int(number) else f"{number:g}"


def percent(ratio: float | None) -> str:
    """A ratio as a signed change, or as a factor where that is easier to grasp."""
    if ratio is None:
        return "from 0"
    if ratio >= 3:
        return f"{ratio:,.0f}×" if ratio >= 100 else f"{ratio:.1f}×"
    change = 100 * (ratio - 1)
    return "0%" if abs(change) < 0.05 else f"{change:+.{0 if abs(change) >= 9.95 else 1}f}%".replace("-", "−")


def span(elapsed: timedelta) -> str:
    seconds = max(elapsed.total_seconds(), 0)
    length, noun = next((one for one in _SPANS if seconds >= 2 * one[0]), (1, "second"))
    return counted(int(seconds // length), noun)


def ago(moment: datetime, now: datetime) -> str:
    return "just now" if now - moment < timedelta(minutes=2) else f"{span(now - moment)} ago"


def day(moment: datetime | None) -> str:
    return f"{moment.astimezone(UTC):%d %b %Y}".lstrip("0") if moment else ""


def minute(moment: datetime | None) -> str:
    return f"{day(moment)}, {moment.astimezone(UTC):%H:%M} UTC" if moment else ""


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1].rstrip() + "…"


def commit_label(commit: Commit) -> str:
    return f"{commit.short}  {shorten(commit.subject, 70) or day(commit.date)}".strip()


class Captions:
    """Says of a series only what tells it from the project's others."""

    def __init__(self, series: Collection[Series]) -> None:
        suites = defaultdict(list)
        for one in series:
            suites[one.suite].append({name: one.params[name] for name in _SETTINGS if name in one.params})
        self._usual = {suite: baseline(cells) for suite, cells in suites.items()}
        self._main_suite = max(suites, key=lambda suite: len(suites[suite]), default="")
        self._one_model = len({str(one.params["model"]) for one in series if "model" in one.params}) == 1
        self._one_machine = len({one.machine.fingerprint for one in series}) == 1
        self._by_benchmark: dict[str, list[Series]] = defaultdict(list)
        by_suite: dict[str, list[Params]] = defaultdict(list)
        for one in series:
            self._by_benchmark[one.benchmark].append(one)
            by_suite[one.suite or one.benchmark].append(one.params)
        self._varied = cache(lambda suite: varied_names(by_suite.get(suite, ())))
        self._captions: dict[int, str] = {}

    def of(self, series: Series) -> str:
        if series.id not in self._captions:
            self._captions |= self._told_apart(dict.fromkeys([series, *self._by_benchmark.get(series.benchmark, ())]))
        return self._captions[series.id]

    def _told_apart(self, series: Collection[Series]) -> dict[int, str]:
        """Series of one benchmark. Where two would read alike, each also says what it has of its own."""
        groups = defaultdict(list)
        for one in series:
            suite = one.suite if _is_part_of_suite(one) and one.suite != self._main_suite else ""
            groups[joined(suite, self.of_cell(one.cell), "" if self._one_machine else one.machine.name)].append(one)
        return {one.id: joined(text, *_own_traits(one, twins)) for text, twins in groups.items() for one in twins}

    def of_cell(self, cell: Cell) -> str:
        unusual = differences(cell.params, self._usual.get(cell.suite, {}))
        names = sorted(unusual, key=lambda name: name not in self._varied(cell.suite))  # what differs comes first
        return describe({name: unusual[name] for name in names if name != "model" or not self._one_model})


def _own_traits(series: Series, twins: Collection[Series]) -> list[str]:
    if len(twins) == 1:
        return []
    own = {name: value for one in twins for name, value in differences(series.params, one.params).items()}
    versions = list(dict.fromkeys(one.version for one in sorted(twins, key=lambda one: one.id)))
    traits = {
        format_params(own): True,
        series.environment: any(one.environment != series.environment for one in twins),
        f"hardware {series.machine.fingerprint[:6]}": len({one.machine.fingerprint for one in twins}) > 1,
        f"in {series.unit or 'no unit'}": any(one.unit != series.unit for one in twins),
        f"workload {versions.index(series.version) + 1} of {len(versions)}": len(versions) > 1,
    }
    return [text for text, differs in traits.items() if differs]


def _is_part_of_suite(metric: Metric) -> bool:
    return metric.benchmark == f"{metric.suite}.{metric.name}"


def probe_change(machine: str, ratio: float) -> str:
    """`ratio` is that of the probe's times."""
    amount = f"{percent(ratio).lstrip('+')} slower" if ratio > 1 else f"{percent(1 / ratio).lstrip('+')} faster"
    return f"{machine} was {amount} at a fixed test that no commit can affect"
