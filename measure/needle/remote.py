"""Asks an OpenAI-compatible server. Its tokens are unknown here, so prompts are text that is fitted to its count."""

import asyncio
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from longwatch.benchmarks.needle_tasks import SINGLE, TASKS
from longwatch.benchmarks.workloads.needle.plan import Job, Question, Reply
from longwatch.benchmarks.workloads.needle.prompts import Haystack
from longwatch.measure.load.address import Endpoint
from longwatch.measure.load.answer import Request
from longwatch.measure.load.client import Client, ServedModel
from longwatch.measure.load.errors import EndpointError
from longwatch.measure.load.tokens import Method, TokenCounter
from longwatch.measure.needle.records import Record, make_record

_TIMEOUT_S = 4 * 3600  # a million tokens may take that long
_SLACK_CHARACTERS = 80  # at the haystack's end, where each prompt is brought to the exact length
_TASK_SLACK_CHARACTERS = 400  # several names and numbers differ by more tokens than one
_TAG_WORDS = ("red", "blue", "green", "black", "white", "north", "south", "east", "west", "one", "two", "three")


class _Characters:
    """A tokenizer whose tokens are characters, so that text is spliced by the same code as tokens are."""

    chat_template = None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(map(ord, text))

    def decode(self, token_ids: Sequence[int]) -> str:
        return "".join(map(chr, token_ids))


def route_of(endpoint: Endpoint, typed_url: str) -> str:
    """A chat, so that the model's template applies, unless the user named the route for plain text."""
    is_plain = typed_url.strip().partition("?")[0].rstrip("/").endswith("/completions") and not endpoint.names_chat
    return f"{endpoint}/{'completions' if is_plain else 'chat/completions'}"


def served_model(endpoint: Endpoint, route: str, name: str | None) -> ServedModel:
    """Raises at once for a server that cannot be used."""

    async def ask() -> ServedModel:
        async with Client(endpoint) as client:
            model = await client.choose_model(name)
            await _open_counter(client, route, model.name)
            return model

    return asyncio.run(ask())


def measure_remote(endpoint: Endpoint, job: Job, keep: Callable[[Record], None]) -> None:
    asyncio.run(_measure(endpoint, job, keep))


async def _measure(endpoint: Endpoint, job: Job, keep: Callable[[Record], None]) -> None:
    async with Client(endpoint, _TIMEOUT_S) as client:
        counter = await _open_counter(client, job.settings.url, job.settings.model)
        is_chat = not isinstance(counter.template.prompt, str)
        slack = _SLACK_CHARACTERS if job.settings.task == SINGLE else _TASK_SLACK_CHARACTERS
        for seed, depths in job.rounds().items():
            haystack, tag, prefill = Haystack(job, seed, _Characters(), begins_answer=not is_chat), _tag(), None
            for depth in depths:
                if prefill is None or TASKS[job.settings.task].has_own_haystack:
                    # Counting may cost a prefill. Under a tag of its own, that leaves nothing cached for the questions.
                    whole = await counter.fit(partial(_text, haystack, _tag(), depth, None), job.context_length)
                room = max(whole.num_characters - slack, 0)
                build, rest = partial(_text, haystack, tag, depth, room), whole.num_characters - room
                if counter.method is Method.TOKENIZE:
                    rest = (await counter.fit(build, job.context_length)).num_characters
                reply = await _ask(client, replace(counter.request(build(rest)), max_tokens=job.settings.answer_tokens))
                prefill = prefill or reply
                question = Question(job.context_length, depth, seed)
                keep(make_record(job, question, haystack.prompt(depth, 0, 0), reply, prefill))


async def _open_counter(client: Client, route: str, model: str) -> TokenCounter:
    return await TokenCounter.open(client, Request(model, [] if route.endswith("/chat/completions") else "", 1))


async def _ask(client: Client, request: Request) -> Reply:
    answer = await client.complete(request)
    if not answer.ok:
        raise EndpointError(answer.problem)
    first_token_at = answer.token_times[0] if answer.token_times else answer.ended_at
    return Reply(
        text=answer.text,
        prompt_tokens=answer.prompt_tokens,
        total_s=answer.ended_at - answer.sent_at,
        first_token_s=first_token_at - answer.sent_at,
        cached_tokens=answer.cached_tokens,
    )


def _text(haystack: Haystack, tag: str, depth_percent: float, room: int | None, num_characters: int) -> str:
    """With `room`, the needles stay in place and the characters are added after that many."""
    sizes = (num_characters, num_characters) if room is None else (room, room + num_characters)
    return tag + _Characters().decode(haystack.prompt(depth_percent, *sizes).token_ids)


def _tag() -> str:
    """A server's cache outlives a round. The same words in a new order miss it, and are as many tokens."""
    return f"Tag: {' '.join(random.SystemRandom().sample(_TAG_WORDS, len(_TAG_WORDS)))}.\n"
