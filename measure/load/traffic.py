"""Sends one repeat's requests, each at its time, and keeps of each answer only what the figures need."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

from longwatch.measure.load.answer import Answer, Outcome, Request
from longwatch.measure.load.client import Client

SHORTEST_BAND, BAND_RATIO = 256, 4


class Chat(NamedTuple):
    """A request, and what the user says after each answer. `num_tokens` stands in where the server counts none.

    A server that counts fewer than `min_tokens` has cut the prompt.
    """

    request: Request
    num_tokens: int
    later_turns: Sequence[str] = ()
    min_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Exchange:
    """One request. Latencies count from `arrival_s`, when it was due, however much later it could be sent."""

    outcome: Outcome
    problem: str
    status: int | None
    is_first_turn: bool
    arrival_s: float  # from the repeat's start
    held_back_s: float
    first_token_s: float | None
    end_to_end_s: float
    # The server's own counts.
    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None
    # Those, or else the best guesses.
    context_length: int
    answer_length: int

    @property
    def ok(self) -> bool:
        return self.outcome is Outcome.OK

    @property
    def per_output_token_s(self) -> float | None:
        if self.first_token_s is None or self.answer_length < 2:
            return None
        return (self.end_to_end_s - self.first_token_s) / (self.answer_length - 1)

    @property
    def band(self) -> int:
        """The top of its band of context lengths."""
        top = SHORTEST_BAND
        while top < self.context_length:
            top *= BAND_RATIO
        return top


@dataclass(frozen=True)
class Repeat:
    """`gaps` counts the times between two tokens of the whole answers, by band. To four digits, they are few."""

    exchanges: Sequence[Exchange]
    gaps: Mapping[int, Counter[float]]
    duration_s: float
    own_cpu_s: float
    peak_memory_bytes: int | None = None  # the server's
    peak_gpu_memory_bytes: int | None = None
    server_figures: Mapping[str, float] = field(default_factory=dict)

    @property
    def completed(self) -> list[Exchange]:
        return [exchange for exchange in self.exchanges if exchange.ok]


async def send(
    client: Client,
    chats: Iterable[Chat],
    arrivals: Sequence[float] | None,
    limit: int,
    is_last: Callable[[Exchange], bool] | None = None,
) -> Repeat:
    """At most `limit` chats run at once. Without `arrivals`, a chat arrives when there is room for it.

    Nothing more is sent after an exchange that `is_last`, or a timeout: each request could then wait as long again.
    """
    clock, room, has_stopped = asyncio.get_running_loop().time, asyncio.Semaphore(limit), False
    exchanges: list[Exchange] = []
    gaps: dict[int, Counter[float]] = defaultdict(Counter)

    async def converse(chat: Chat, due: float | None) -> None:
        nonlocal has_stopped
        for turn, reply in enumerate((*chat.later_turns, None)):
            if has_stopped:
                return
            arrived_at, answer = clock() if due is None else due, _checked(await client.complete(chat.request), chat)
            exchanges.append(exchange := _exchange(answer, chat, turn, arrived_at, started_at))
            has_stopped |= answer.outcome is Outcome.TIMED_OUT or bool(is_last and is_last(exchange))
            if answer.ok:
                gaps[exchange.band].update(float(f"{b - a:.4g}") for a, b in pairwise(answer.token_times))
            if reply is None or not answer.ok:
                return
            chat, due = _continued(chat, answer, reply), None

    started_at, cpu_s = clock(), time.thread_time()
    async with asyncio.TaskGroup() as group:
        for index, chat in enumerate(chats):
            due = None if arrivals is None else started_at + arrivals[index]
            if due is not None and due > clock():
                await asyncio.sleep(due - clock())
            await room.acquire()
            if has_stopped:
                break
            group.create_task(converse(chat, due)).add_done_callback(lambda _: room.release())
    exchanges.sort(key=lambda exchange: exchange.arrival_s)
    return Repeat(exchanges, dict(gaps), clock() - started_at, time.thread_time() - cpu_s)


def _checked(answer: Answer, chat: Chat) -> Answer:
    if not (answer.ok and answer.prompt_tokens and answer.prompt_tokens < chat.min_tokens):
        return answer
    cut = "the chat grew, but the server cut its history" if chat.later_turns else "the server cut a longer prompt"
    return replace(answer, outcome=Outcome.TRUNCATED, problem=f"{cut} to {answer.prompt_tokens:,} tokens")


def _continued(chat: Chat, answer: Answer, reply: str) -> Chat:
    assert not isinstance(chat.request.prompt, str)
    history = [*chat.request.prompt, {"role": "assistant", "content": answer.text}, {"role": "user", "content": reply}]
    return chat._replace(request=replace(chat.request, prompt=history), min_tokens=(answer.prompt_tokens or 0) + 1)


def _exchange(answer: Answer, chat: Chat, turn: int, arrived_at: float, started_at: float) -> Exchange:
    return Exchange(
        outcome=answer.outcome,
        problem=answer.problem,
        status=answer.status,
        is_first_turn=turn == 0,
        arrival_s=arrived_at - started_at,
        held_back_s=answer.sent_at - arrived_at,
        first_token_s=answer.token_times[0] - arrived_at if answer.token_times else None,
        end_to_end_s=answer.ended_at - arrived_at,
        prompt_tokens=answer.prompt_tokens,
        cached_tokens=answer.cached_tokens,
        output_tokens=answer.output_tokens,
        context_length=answer.prompt_tokens or chat.num_tokens,
        answer_length=answer.output_tokens or len(answer.token_times),
    )
