"""Runs a plan against a server, one cell at a time, and returns plain data."""

import asyncio
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

from longwatch.measure.load.answer import Outcome, Request
from longwatch.measure.load.client import Client, HttpError, NoAnswerError
from longwatch.measure.load.errors import EndpointError
from longwatch.measure.load.figures import CellResult
from longwatch.measure.load.memory import ServerMemory
from longwatch.measure.load.plan import REVISION, LoadCell, Plan
from longwatch.measure.load.prompts import Prompts, Sizes, plain_prompt, size_prompt, size_shared_parts
from longwatch.measure.load.tokens import Method, TokenCounter
from longwatch.measure.load.traffic import Repeat, poisson_arrivals, send

_POLL_S = 0.25
_WARM_UP_TOKENS = 2


@dataclass(frozen=True)
class LoadGenerator:
    plan: Plan
    counter: TokenCounter
    shared_sizes: Sizes
    memory: ServerMemory | None = None
    _prompts: Prompts = field(default_factory=Prompts)
    _sizes: dict[int, Sizes] = field(default_factory=dict)

    @classmethod
    async def prepare(cls, client: Client, plan: Plan, memory: ServerMemory | None = None) -> Self:
        """Raises, before anything is measured, if the server cannot be used or the plan does not suit it."""
        counter = await _wait_until_served(client, plan, memory)
        try:
            shared = await size_shared_parts(counter, plan.shared_prefix, plan.turn_tokens if plan.turns > 1 else 0)
        except EndpointError as error:
            raise EndpointError(f"cannot size --shared-prefix or --turn-tokens: {error}") from None
        least = await counter.count(plain_prompt(shared))
        if least > min(cell.context_length for cell in plan.cells):
            raise EndpointError(f"the shortest prompt has {least} tokens on this server; raise --context-length")
        return cls(plan, counter, shared, memory)

    @property
    def model(self) -> str:
        return self.counter.template.model

    async def measure(self, cell: LoadCell) -> CellResult:
        """Repeats end after an error or a truncation. A 429 is the server working as designed, so they go on."""
        # Prompts of a guessed length are another workload than counted ones.
        version = f"{REVISION}-estimated" if self.counter.method is Method.ESTIMATE else str(REVISION)
        result = CellResult(cell, self.plan.params(self.model, cell), version, watches_memory=self.memory is not None)
        repeats: list[Repeat] = []
        try:
            if cell.context_length not in self._sizes:
                sizes = await size_prompt(self.counter, self.shared_sizes, cell.context_length)
                self._sizes[cell.context_length] = sizes
        except EndpointError as error:
            return replace(result, setup_error=f"no prompt of {cell.context_length:,} tokens could be made: {error}")
        sizes = self._sizes[cell.context_length]
        for number in range(self.plan.num_repeats):
            prefix = self._prompts.prefix(sizes)
            if (prefix or number == 0) and (stall := await self._warm_up(sizes, prefix)):
                return replace(result, repeats=repeats, setup_error=f"the warm-up failed: {stall}")
            repeats.append(await self._repeat(cell, sizes, prefix))
            if {one.answer.outcome for one in repeats[-1].exchanges} - {Outcome.OK, Outcome.REJECTED}:
                break
        return replace(result, repeats=repeats)

    async def _warm_up(self, sizes: Sizes, prefix: str) -> str:
        """Also puts the prefix in the server's cache. Faults other than a stall are left for the repeat to count."""
        request = self.counter.request(self._prompts.chat(sizes, prefix, 1)[0])
        request = replace(request, max_tokens=min(_WARM_UP_TOKENS, self.plan.output_tokens))
        answer = await self.counter.client.complete(request)
        return answer.problem if answer.outcome is Outcome.TIMED_OUT else ""

    async def _repeat(self, cell: LoadCell, sizes: Sizes, prefix: str) -> Repeat:
        plan, count = self.plan, self.plan.requests_in(cell)
        chats = [self._prompts.chat(sizes, prefix, plan.turns) for _ in range(count)]
        # Every repeat has the same schedule, so that their spread is the server's noise and not the schedule's.
        arrivals = poisson_arrivals(count, cell.request_rate, plan.seed) if cell.request_rate else None
        template = replace(self.counter.template, max_tokens=plan.output_tokens)
        limit = cell.concurrency or plan.max_concurrency or count
        sending = partial(send, self.counter.client, template, chats, arrivals, limit)
        if self.memory is None:
            return await sending()
        with self.memory.sampled() as totals:
            repeat = await sending()
        return replace(repeat, peak_memory_bytes=max(totals) if self.memory.is_running else None)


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
        raise EndpointError(
            f"the longest request needs {longest:,} tokens with its answer, and the server takes "
            f"{served.max_length:,}; lower --context-length, or choose --jobs that fit"
        )
    template = Request(served.name, [] if plan.uses_chat else "", 1, plan.ignore_eos, extra_body=plan.extra_body)
    return await TokenCounter.open(client, template)


def _advice(problem: str, status: int, plan: Plan) -> str:
    if status in (400, 422) and "ignore_eos" in problem and plan.ignore_eos:
        return "; pass --no-ignore-eos"
    if status in (400, 422) and "stream_options" in problem:
        return """; pass --extra-body '{"stream_options": null}'"""
    if status == 404:
        return "; check --model and the URL" + ("" if plan.uses_chat else ", or try --chat")
    return "; if it is still starting, pass --wait with a number of seconds" if status == 503 else ""
