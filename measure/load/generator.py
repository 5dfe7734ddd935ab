"""Runs a plan against a server, one repeat at a time, and returns plain data."""

import asyncio
import math
import random
from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

from longwatch.measure.console import say
from longwatch.measure.load.answer import Outcome, Request
from longwatch.measure.load.arrivals import poisson_arrivals, typical_arrivals
from longwatch.measure.load.client import Client, HttpError, NoAnswerError
from longwatch.measure.load.errors import EndpointError
from longwatch.measure.load.figures import CellResult, meets
from longwatch.measure.load.memory import ServerMemory
from longwatch.measure.load.plan import MAX_HELD_TOKENS, REVISION, LoadCell, Plan
from longwatch.measure.load.prompts import Prompts, Sizes, plain_prompt, size_prompt, size_shared_parts
from longwatch.measure.load.recorded.dataset import Dataset
from longwatch.measure.load.recorded.trace import Trace
from longwatch.measure.load.search import MAX_TRIAL_REQUESTS, NoRateFound, Search, SearchResult, Trial, allowed_misses
from longwatch.measure.load.server_metrics import ServerMetrics
from longwatch.measure.load.tokens import Method, TokenCounter
from longwatch.measure.load.traffic import Chat, Exchange, Repeat, send

_POLL_S = 0.25
_WARM_UP_TOKENS = 2
_MAX_OPEN_REQUESTS = 4096  # Each holds its prompt. Later ones wait here, and that counts.


@dataclass(frozen=True)
class LoadGenerator:
    """`write` makes a chat of a recorded request's index and a tag."""

    plan: Plan
    counter: TokenCounter
    shared_sizes: Sizes
    memory: ServerMemory | None = None
    write: Callable[[int, str], Chat] | None = None
    metrics: ServerMetrics | None = None
    _prompts: Prompts = field(default_factory=Prompts)
    _sizes: dict[int, Sizes] = field(default_factory=dict)

    @classmethod
    async def prepare(cls, client: Client, plan: Plan, memory: ServerMemory | None = None) -> Self:
        """Raises, before anything is measured, if the server cannot be used or the plan does not suit it."""
        counter = await _wait_until_served(client, plan, memory)
        if plan.recorded:
            write = await plan.recorded.writer(counter, plan.output_tokens, plan.overrides_lengths)
            return cls(plan, counter, Sizes(), memory, write)
        try:
            shared = await size_shared_parts(counter, plan.shared_prefix, plan.turn_tokens if plan.turns > 1 else 0)
        except EndpointError as error:
            raise EndpointError(f"cannot size --shared-prefix or --turn-tokens: {error}") from None
        least = await counter.count(plain_prompt(shared))
        if least > min(cell.context_length or math.inf for cell in plan.cells):
            raise EndpointError(f"the shortest prompt has {least} tokens on this server; raise --context-length")
        return cls(plan, counter, shared, memory)

    @property
    def model(self) -> str:
        return self.counter.template.model

    @property
    def guesses_lengths(self) -> bool:
        return self.counter.method is Method.ESTIMATE

    async def measure(self, cell: LoadCell) -> CellResult:
        result = self.start(cell)
        for _ in range(self.plan.repeats_of(cell)):
            if (result := await self.repeat(result)).is_broken:
                break
        return result

    def start(self, cell: LoadCell) -> CellResult:
        """A result with no repeats yet."""
        # Prompts of a guessed length are another workload than counted ones.
        version = f"{REVISION}-estimated" if self.guesses_lengths else str(REVISION)
        kind, params = SearchResult if cell.is_search else CellResult, self.plan.params(self.model, cell)
        return kind(cell, params, version, watches_memory=self.memory is not None, goals=self.plan.goals)

    async def repeat(self, result: CellResult) -> CellResult:
        """With one more repeat."""
        if isinstance(result, SearchResult):
            return await self._search(result)
        plan, cell, count = self.plan, result.cell, self.plan.requests_in(result.cell)
        # Every repeat has the same schedule, so that their spread is the server's noise and not the schedule's.
        arrivals = poisson_arrivals(count, cell.request_rate, plan.seed) if cell.request_rate else None
        if cell.time_scale and isinstance(plan.recorded, Trace):
            arrivals = [time_s * cell.time_scale for time_s in plan.recorded.times_s]
        return await self._send(result, count, arrivals)

    async def _search(self, result: SearchResult) -> SearchResult:
        plan = self.plan
        most = min(MAX_TRIAL_REQUESTS, MAX_HELD_TOKENS // (result.cell.context_length or 1))
        search = Search(partial(self._trial, result.cell), plan.num_requests, most, _say_trial)
        try:
            result = replace(result, rates=[*result.rates, await search.run(*result.rates[-1:])])
        except NoRateFound as error:
            result = replace(result, setup_error=str(error))
        return replace(result, trials=[*result.trials, *search.trials])

    async def _trial(self, cell: LoadCell, rate: float | None, count: int) -> CellResult:
        spare = allowed_misses(count * self.plan.turns)

        def is_lost(exchange: Exchange) -> bool:
            nonlocal spare
            spare -= not meets(self.plan.goals, exchange)
            return spare < 0 or exchange.outcome not in (Outcome.OK, Outcome.REJECTED)

        result = self.start(replace(cell, request_rate=rate, concurrency=None if rate else 1))
        return await self._send(result, count, typical_arrivals(count, rate, self.plan.seed) if rate else None, is_lost)

    async def _send(
        self,
        result: CellResult,
        count: int,
        arrivals: Sequence[float] | None,
        is_last: Callable[[Exchange], bool] | None = None,
    ) -> CellResult:
        cell = result.cell
        try:
            if cell.context_length:
                chats: Iterable[Chat] = await self._made_up(cell.context_length, count, is_first=not result.repeats)
            else:
                if self.write and not result.repeats:
                    await self._warm_up(self.write(0, self._prompts.tag()))
                chats = self._recorded(count, is_shuffled=bool(cell.request_rate))
        except EndpointError as error:
            return replace(result, setup_error=str(error))
        limit = cell.concurrency or self.plan.max_concurrency or _MAX_OPEN_REQUESTS
        async with AsyncExitStack() as stack:
            figures = await stack.enter_async_context(self.metrics.watched()) if self.metrics else {}
            if self.memory:
                resident, on_gpus = map(stack.enter_context, (self.memory.sampled(), self.memory.sampled_on_gpus()))
            repeat = await send(self.counter.client, chats, arrivals, limit, is_last)
        if self.memory and self.memory.is_running:
            repeat = replace(repeat, peak_memory_bytes=max(resident), peak_gpu_memory_bytes=max(on_gpus))
        repeat = replace(repeat, server_figures=_hit_rate_in_usage(repeat) | figures)
        return replace(result, repeats=[*result.repeats, repeat])

    def _recorded(self, count: int, *, is_shuffled: bool) -> Iterable[Chat]:
        """Each pass through the file has a new tag. So requests share what they share in the file, and nothing more."""
        write, size = self.write, len(self.plan.recorded or ())
        assert write
        for start in range(0, count, size):
            tag, indices = self._prompts.tag(), list(range(min(size, count - start)))
            if is_shuffled and isinstance(self.plan.recorded, Dataset):
                # In a file that is sorted by length, latencies would grow as if a queue did.
                random.Random(self.plan.seed).shuffle(indices)
            yield from (write(index, tag) for index in indices)

    async def _made_up(self, length: int, count: int, *, is_first: bool) -> list[Chat]:
        if length not in self._sizes:
            try:
                self._sizes[length] = await size_prompt(self.counter, self.shared_sizes, length)
            except EndpointError as error:
                raise EndpointError(f"no prompt of {length:,} tokens could be made: {error}") from None
        sizes = self._sizes[length]
        prefix = self._prompts.prefix(sizes)

        def chat() -> Chat:
            first, *later = self._prompts.chat(sizes, prefix, self.plan.turns)
            return Chat(replace(self.counter.request(first), max_tokens=self.plan.output_tokens), length, later)

        if prefix or is_first:
            await self._warm_up(chat())  # It also caches the prefix.
        return [chat() for _ in range(count)]

    async def _warm_up(self, chat: Chat) -> None:
        """Faults other than a stall are left for the repeat to count."""
        request = replace(chat.request, max_tokens=min(_WARM_UP_TOKENS, chat.request.max_tokens))
        if (answer := await self.counter.client.complete(request)).outcome is Outcome.TIMED_OUT:
            raise EndpointError(f"the warm-up failed: {answer.problem}")


def _hit_rate_in_usage(repeat: Repeat) -> dict[str, float]:
    """For a server whose /metrics has none."""
    counts = [(one.cached_tokens, one.context_length) for one in repeat.completed]
    if all(cached is None for cached, _ in counts):
        return {}
    return {"server.cache_hit_rate": 100 * sum(cached or 0 for cached, _ in counts) / sum(total for _, total in counts)}


def _say_trial(trial: Trial) -> None:
    if trial.rate:
        count = len(trial.result.exchanges)
        say(f"  {trial.rate:g} requests/s: {trial.objection or f'holds for {count:,} requests'}")


async def _wait_until_served(client: Client, plan: Plan, memory: ServerMemory | None) -> TokenCounter:
    """A server that is starting may refuse connections, answer 503, or list a model that it cannot run yet."""
    clock = asyncio.get_running_loop().time
    deadline = clock() + plan.wait_s
    while True:
        try:
            return await _first_requests(client, plan)
        except EndpointError as error:
            status = error.status if isinstance(error, HttpError) else 0
            if clock() >= deadline or not (status >= 500 or isinstance(error, NoAnswerError)):
                raise EndpointError(f"{error}{_advice(str(error), status, plan)}") from None
        if memory and not memory.is_running:
            raise EndpointError(f"the process {memory.pid} ended before {client.endpoint} answered; see its log")
        await asyncio.sleep(_POLL_S)


async def _first_requests(client: Client, plan: Plan) -> TokenCounter:
    served, longest = await client.choose_model(plan.model), max(map(plan.longest_request, plan.cells))
    if served.max_length and longest > served.max_length:
        advice = "lower --context-length, or choose --jobs that fit"
        if plan.recorded:
            advice = f"pass --length-scale {0.94 * plan.recorded.length_scale * served.max_length / longest:.2g}"
        raise EndpointError(
            f"the longest request needs {longest:,} tokens with its answer, and the server takes "
            f"{served.max_length:,}; {advice}"
        )
    template = Request(served.name, [] if plan.uses_chat else "", 1, plan.ignore_eos, extra_body=plan.extra_body)
    return await TokenCounter.open(client, template)


def _advice(problem: str, status: int, plan: Plan) -> str:
    if status in (400, 422) and "ignore_eos" in problem and plan.ignore_eos:
        return "; pass --no-ignore-eos"
    if status in (400, 422) and (names := [name for name in ("stream_options", "temperature") if name in problem]):
        return f"""; pass --extra-body '{{"{names[0]}": null}}'"""
    if status == 404:
        return "; check --model and the URL" + ("" if plan.uses_chat else ", or try --chat")
    return "; if it is still starting, pass --wait with a number of seconds" if status == 503 else ""
