"""The server's own view of a repeat, from its Prometheus /metrics."""

import asyncio
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from prometheus_client.parser import text_string_to_metric_families

from longwatch.measure.load.client import Client
from longwatch.measure.load.errors import EndpointError

_POLL_S = 0.25
_TIMEOUT_S = 5
# Where a server has several names of one line, the first is the newer, and the others repeat it.
_NAMES = {
    "hits": (
        "vllm:prefix_cache_hits_total",
        "vllm:gpu_prefix_cache_hits_total",
        "sglang:cached_tokens_total",
        "llamacpp:prompt_tokens_cached_total",
        "longwatch_prefix_cache_hits_total",
    ),
    "queries": (
        "vllm:prefix_cache_queries_total",
        "vllm:gpu_prefix_cache_queries_total",
        "sglang:prompt_tokens_total",
        "longwatch_prefix_cache_queries_total",
    ),
    "misses": ("llamacpp:prompt_tokens_total",),
    "hit_rate": ("sglang:cache_hit_rate", "vllm:gpu_prefix_cache_hit_rate"),
    "kv_usage": (
        "vllm:kv_cache_usage_perc",
        "vllm:gpu_cache_usage_perc",
        "sglang:token_usage",
        "llamacpp:kv_cache_usage_ratio",
        "longwatch_kv_cache_usage_perc",
    ),
    "preemptions": (
        "vllm:num_preemptions_total",
        "sglang:num_retracted_requests_total",
        "longwatch_num_preemptions_total",
    ),
    "waiting": (
        "vllm:num_requests_waiting",
        "sglang:num_queue_reqs",
        "llamacpp:requests_deferred",
        "longwatch_num_requests_waiting",
    ),
    **{
        f"queue_{part}": (
            f"vllm:request_queue_time_seconds_{part}",
            f"sglang:queue_time_seconds_{part}",
            f"longwatch_request_queue_time_seconds_{part}",
        )
        for part in ("sum", "count")
    },
}
_SHARES = ("hit_rate", "kv_usage")  # Those of several engines are not summed.
# Some versions and exporters write an underscore for the colon.
_PREFIXES = tuple(name.replace(":", mark) for names in _NAMES.values() for name in names for mark in ":_")

Scrape = Mapping[str, float]


@dataclass(frozen=True)
class ServerMetrics:
    client: Client
    route: str

    @classmethod
    async def find(cls, client: Client, route: str) -> Self:
        """Raises unless there are figures that we know."""
        if not parse_scrape(await client.fetch_text(route, _TIMEOUT_S)):
            raise EndpointError("it has no figures of vLLM, SGLang, llama.cpp or Longwatch")
        return cls(client, route)

    @asynccontextmanager
    async def watched(self) -> AsyncIterator[dict[str, float]]:
        """Fills the dictionary with the block's figures, once it has ended."""
        figures: dict[str, float] = {}
        during: list[Scrape] = []

        async def poll() -> None:
            while True:
                await asyncio.sleep(_POLL_S)
                during.append(await self._scrape())

        before, polling = await self._scrape(), asyncio.create_task(poll())
        try:
            yield figures
        finally:
            polling.cancel()
        figures |= _figures(before, during, await self._scrape())

    async def _scrape(self) -> Scrape:
        """A server that is too busy to answer loses a sample, and not the measurement."""
        with suppress(EndpointError):
            return parse_scrape(await self.client.fetch_text(self.route, _TIMEOUT_S))
        return {}


def parse_scrape(text: str) -> Scrape:
    values: dict[str, list[float]] = defaultdict(list)
    # Line by line: the parser would spend milliseconds of the timing thread on histograms, and stop at one bad line.
    for line in (line for line in text.splitlines() if line.startswith(_PREFIXES)):
        with suppress(ValueError, IndexError):
            (sample,) = next(iter(text_string_to_metric_families(line))).samples
            if math.isfinite(sample.value) and sample.value >= 0 and _is_first_rank(sample.labels):
                values[sample.name.replace(":", "_")].append(sample.value)
    found = {key: _first(values.get(name.replace(":", "_")) for name in names) for key, names in _NAMES.items()}
    return {key: max(some) if key in _SHARES else sum(some) for key, some in found.items() if some}


def _is_first_rank(labels: Mapping[str, str]) -> bool:
    """SGLang can report one queue from each rank. Those of data parallelism have queues of their own."""
    return "dp_rank" in labels or labels.get("tp_rank", "0") == labels.get("pp_rank", "0") == "0"


def _first(candidates: Iterable[list[float] | None]) -> list[float] | None:
    return next(filter(None, candidates), None)


def _figures(before: Scrape, during: Sequence[Scrape], after: Scrape) -> dict[str, float]:
    # A counter may appear only with its first event. One that fell has been reset, and says nothing.
    grown = {key: growth for key in after if before and (growth := after[key] - before.get(key, 0)) >= 0}

    def sampled(key: str) -> list[float]:
        return [scrape[key] for scrape in during if key in scrape]

    figures = {}
    queries = grown.get("queries") or grown.get("hits", 0) + grown.get("misses", 0)
    if "hits" in grown and queries:
        figures["server.cache_hit_rate"] = 100 * min(grown["hits"] / queries, 1)
    elif rates := sampled("hit_rate"):
        figures["server.cache_hit_rate"] = 100 * fmean(rates)
    if usage := sampled("kv_usage"):
        figures["server.kv_cache_usage"] = 100 * max(usage)
    if "preemptions" in grown:
        figures["server.preemptions"] = grown["preemptions"]
    if waiting := sampled("waiting"):
        figures["server.queue_length"] = fmean(waiting)
    if grown.get("queue_count") and "queue_sum" in grown:
        figures["server.queue_time"] = grown["queue_sum"] / grown["queue_count"]
    return figures
