"""Sizes prompts in the server's own tokens, with no tokenizer here."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple, Self

from longwatch.benchmarks.prose import prose
from longwatch.measure.load.answer import Answer, Outcome, Request
from longwatch.measure.load.client import Client, HttpError
from longwatch.measure.load.errors import EndpointError

USUAL_CHARACTERS_PER_TOKEN = 4
_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens")
_MAX_PROBES = 8
_RETRY_PAUSES_S = (0.1, 1)  # Counting is not measuring, so a busy server gets another chance.
_TOLERANCE = 0.002  # Of the length, where every count costs the server a prefill.
_CAUTION = 0.9  # A first guess stays short, since a prompt that is too long gets no count.
_MAX_SHORTFALL = 0.02
_WORD_TOKENS = 32  # How far a prompt that grows by words may stay from its length.


class Method(StrEnum):
    TOKENIZE = "tokenize"  # The server's /tokenize: exact, and free.
    USAGE = "usage"  # The usage of a one-token answer: exact, for the price of a prefill.
    ESTIMATE = "estimate"  # The server counts nothing.


class Fit(NamedTuple):
    num_characters: int
    num_tokens: int


@dataclass(frozen=True)
class TokenCounter:
    """Counts what the model is given for a text: with its special tokens, and in a chat with the template."""

    client: Client
    template: Request
    method: Method
    characters_per_token: float = USUAL_CHARACTERS_PER_TOKEN
    num_added_tokens: int = 0

    @classmethod
    async def open(cls, client: Client, template: Request) -> Self:
        """Sends two short requests like `template`, and so raises at once for a server that cannot be used.

        If the template's prompt is a list of messages, even an empty one, each text is a user's message.
        """
        counter = cls(client, replace(template, max_tokens=1), Method.ESTIMATE)
        # A chat template may strip the text.
        short, longer = prose()[:20].strip(), prose()[:120].strip()
        counter, answer = await counter._with_length_field(short)
        first, second = answer.prompt_tokens or 0, (await counter._ask(longer)).prompt_tokens or 0
        if not 0 < first < second:
            return counter
        counter = replace(counter, method=Method.USAGE, characters_per_token=100 / (second - first))
        bare = [await counter._tokenize(text) for text in (short, longer)]
        if bare[1] - bare[0] != second - first:
            return counter
        return replace(counter, method=Method.TOKENIZE, num_added_tokens=first - bare[0])

    def request(self, text: str) -> Request:
        is_chat = not isinstance(self.template.prompt, str)
        return replace(self.template, prompt=[{"role": "user", "content": text}] if is_chat else text)

    async def count(self, text: str) -> int:
        if self.method is Method.ESTIMATE:
            return round(len(text) / self.characters_per_token)
        if self.method is Method.TOKENIZE and (num_tokens := await self._tokenize(text)):
            return num_tokens + self.num_added_tokens
        return (await self._ask(text)).prompt_tokens or 0

    async def fit(self, build: Callable[[int], str], num_tokens: int) -> Fit:
        """The number of characters of filler at which `build` gives `num_tokens` tokens, or just under.

        The same server and text always give the same result.
        """
        low, high = Fit(0, await self.count(build(0))), None
        if low.num_tokens > num_tokens:
            raise EndpointError(
                f"the shortest prompt has {low.num_tokens} tokens on this server, more than the {num_tokens} asked "
                "for; choose a greater length"
            )
        is_costly, slope = self.method is Method.USAGE, self.characters_per_token
        for number in range(_MAX_PROBES if is_costly else 4 * _MAX_PROBES):
            missing = num_tokens - low.num_tokens
            if missing <= (_TOLERANCE * num_tokens if is_costly else 0):
                break
            # The slope of a hundred characters is only a hint.
            step = missing * slope * (_CAUTION ** (3 - 2 * number) if is_costly and number < 2 else 1)
            size = low.num_characters + max(1, int(step))
            if high and (size := min(size, high.num_characters - 1)) == low.num_characters:
                break
            probe = Fit(size, await self.count(build(size)))
            if probe.num_tokens > num_tokens:
                high = probe
            elif probe.num_tokens <= low.num_tokens and missing > _WORD_TOKENS:
                break
            else:
                slope = (size - low.num_characters) / (probe.num_tokens - low.num_tokens or 0.5)
                low = probe
            if high:
                slope = (high.num_characters - low.num_characters) / (high.num_tokens - low.num_tokens)
        if num_tokens - low.num_tokens > max(_WORD_TOKENS, _MAX_SHORTFALL * num_tokens):
            raise EndpointError(
                f"the server counts no more than {low.num_tokens:,} tokens of a prompt meant to have {num_tokens:,}, "
                "so it seems to cut long prompts; raise its context size, or choose a shorter length"
            )
        return low

    async def _with_length_field(self, text: str) -> tuple[Self, Answer]:
        """Some servers refuse `max_tokens`, or pass it over, and want OpenAI's newer name for it."""
        newer = replace(self, template=replace(self.template, length_field=_LENGTH_FIELDS[1]))
        try:
            answer = await self._ask(text)
        except HttpError as error:
            if error.status not in (400, 422) or not any(name in str(error) for name in _LENGTH_FIELDS):
                raise
            return newer, await newer._ask(text)
        if _length(answer) > 1:
            with suppress(EndpointError):
                if _length(shorter := await newer._ask(text)) < _length(answer):
                    return newer, shorter
        return self, answer

    async def _ask(self, text: str) -> Answer:
        answer = await self.client.complete(self.request(text))
        for pause_s in _RETRY_PAUSES_S:
            if answer.status == 429 or (answer.status or 0) >= 500:
                await asyncio.sleep(pause_s)
                answer = await self.client.complete(self.request(text))
        # A short answer is for the measurement to report. Its count of the prompt still holds.
        if answer.outcome not in (Outcome.OK, Outcome.TRUNCATED):
            is_refusal = answer.status not in (None, 200)
            raise HttpError(answer.status or 0, answer.problem) if is_refusal else EndpointError(answer.problem)
        if answer.prompt_tokens is None and self.template.stream:
            return await self.client.complete(replace(self.request(text), stream=False))
        return answer

    async def _tokenize(self, text: str) -> int:
        """0 where the server has no such route. vLLM and SGLang read `prompt`, and llama.cpp reads `content`."""
        try:
            found = await self.client.fetch(
                "../tokenize", {"model": self.template.model, "prompt": text, "content": text}
            )
        except HttpError:
            return 0
        tokens = found.get("tokens") if isinstance(found, dict) else found
        return len(tokens) if isinstance(tokens, list) else 0


def _length(answer: Answer) -> int:
    return answer.output_tokens or len(answer.token_times)
