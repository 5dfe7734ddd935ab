"""Sends one repeat's requests, each at its time."""

import asyncio
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from longwatch.measure.load.answer import Answer, Message, Outcome, Request
from longwatch.measure.load.client import Client


class Exchange(NamedTuple):
    """Latencies count from `arrived_at`, when the request was due, however much later it could be sent."""

    arrived_at: float
    answer: Answer


@dataclass(frozen=True)
class Repeat:
    exchanges: Sequence[Exchange]
    started_at: float
    duration_s: float
    own_cpu_s: float
    peak_memory_bytes: int | None = None  # the server's

    @property
    def completed(self) -> list[Exchange]:
        return [exchange for exchange in self.exchanges if exchange.answer.ok]


def poisson_arrivals(num_requests: int, request_rate: float, seed: int) -> list[float]:
    """Seconds from the start. Scaled so that the mean rate is exactly the one asked for, however few they are."""
    generator = random.Random(seed)
    times = list(accumulate(generator.expovariate(1) for _ in range(num_requests)))
    return [one / times[-1] * num_requests / request_rate for one in times]


async def send(
    client: Client, template: Request, chats: Sequence[Sequence[str]], arrivals: Sequence[float] | None, limit: int
) -> Repeat:
    """At most `limit` chats run at once. Without `arrivals`, a chat arrives when there is room for it.

    After a timeout nothing more is sent: the cell has failed, and each request could wait as long again.
    """
    clock, room, has_stalled = asyncio.get_running_loop().time, asyncio.Semaphore(limit), False
    exchanges: list[Exchange] = []

    async def converse(turns: Sequence[str], due: float | None) -> None:
        nonlocal has_stalled
        history: list[Message] = []
        last_tokens = 0
        async with room:
            for text in turns:
                if has_stalled:
                    return
                history.append({"role": "user", "content": text})
                request = replace(template, prompt=text if isinstance(template.prompt, str) else history)
                arrived_at, answer = clock() if due is None else due, await client.complete(request)
                if answer.ok and answer.prompt_tokens and answer.prompt_tokens <= last_tokens:
                    problem = f"the chat grew, but the server cut its history to {answer.prompt_tokens:,} tokens"
                    answer = replace(answer, outcome=Outcome.TRUNCATED, problem=problem)
                exchanges.append(Exchange(arrived_at, answer))
                if not answer.ok:
                    has_stalled |= answer.outcome is Outcome.TIMED_OUT
                    return
                history.append({"role": "assistant", "content": answer.text})
                due, last_tokens = None, answer.prompt_tokens or 0

    started_at, cpu_s = clock(), time.thread_time()
    async with asyncio.TaskGroup() as group:
        for index, turns in enumerate(chats):
            due = None if arrivals is None else started_at + arrivals[index]
            if has_stalled:
                break
            if due is not None and due > clock():
                await asyncio.sleep(due - clock())
            group.create_task(converse(turns, due))
    exchanges.sort(key=lambda exchange: exchange.arrived_at)
    return Repeat(exchanges, started_at, clock() - started_at, time.thread_time() - cpu_s)
