"""Writes tokens as OpenAI's completion objects, whole or as the chunks of a stream."""

import time
from collections.abc import Sequence
from typing import Any

from longwatch.engine.outputs import Logprob
from longwatch.server.messages import CompletionRequest, Echo, TokenOutput

Json = dict[str, Any]
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
# A completion's log-probabilities are columns, with a row for each token.
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_Row = tuple[str, float | None, dict[str, float] | None, int]


class ResponseBuilder:
    """Give it every token, either through `chunk` or through `keep` and then `whole`."""

    def __init__(self, request: CompletionRequest, prompt_lengths: Sequence[int]) -> None:
        self._request, self._created = request, int(time.time())
        self._num_prompt_tokens, self._num_tokens = sum(prompt_lengths), 0
        self._num_cached_tokens = [0] * len(prompt_lengths)
        self._echo_lengths: dict[int, int] = {}  # by choice, in characters
        self._started: set[int] = set()
        self._kept: dict[int, Json] = {}
        self._num_unfinished = request.num_choices

    @property
    def is_complete(self) -> bool:
        return not self._num_unfinished

    def chunk(self, token: TokenOutput) -> Json:
        role = {} if token.choice in self._started else {"role": "assistant"}
        self._started.add(token.choice)
        text = {"delta": {**role, "content": token.text}} if self._request.is_chat else {"text": self._text(token)}
        chunk = self._envelope([self._choice(token) | text])
        if (options := self._request.stream_options).include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return chunk

    def usage_chunk(self) -> Json:
        return self._envelope([]) | {"usage": self._usage()}

    def keep(self, token: TokenOutput) -> None:
        new = self._choice(token) | {"text": [self._text(token)]}
        kept = self._kept.setdefault(token.choice, new)
        if kept is not new:
            _extend(kept, new)

    def whole(self) -> Json:
        choices = [self._kept[index] for index in sorted(self._kept)]
        for choice in choices:
            text = "".join(choice.pop("text"))
            choice |= {"message": {"role": "assistant", "content": text}} if self._request.is_chat else {"text": text}
        return self._envelope(choices) | {"usage": self._usage()}

    def _text(self, token: TokenOutput) -> str:
        return (token.echo.text if token.echo else "") + ("" if self._request.is_prompt_only else token.text)

    def _choice(self, token: TokenOutput) -> Json:
        token_ids = [] if self._request.is_prompt_only else [token.token_id]
        self._num_tokens += len(token_ids)
        self._num_unfinished -= token.finish_reason is not None
        if token.choice % self._request.n == 0:  # a prompt is counted once, however many choices it has
            self._num_cached_tokens[token.choice // self._request.n] = token.num_cached_tokens
        return {
            "index": token.choice,
            "logprobs": self._logprobs(token),
            "finish_reason": token.finish_reason if token_ids else "length",
            "stop_reason": token.stop_reason if token_ids else None,
            **({"token_ids": token_ids} if self._request.return_token_ids else {}),
        }

    def _logprobs(self, token: TokenOutput) -> Json | None:
        if token.logprobs is None:
            return None
        if self._request.is_chat:
            chosen, ranked = _ranked(token.token_id, token.logprobs)
            return {"content": [chosen | {"top_logprobs": ranked[: self._request.params.logprobs]}]}
        rows = []
        if token.echo:
            rows, self._echo_lengths[token.choice] = _echo_rows(token.echo), len(token.echo.text)
        if not self._request.is_prompt_only:
            offset = self._echo_lengths.get(token.choice, 0) + token.logprobs[token.token_id].text_offset
            rows.append(_row(token.token_id, token.logprobs, offset))
        return dict(zip(_COLUMNS, map(list, zip(*rows, strict=True)), strict=True))

    def _envelope(self, choices: list[Json]) -> Json:
        chat_kind = "chat.completion.chunk" if self._request.stream else "chat.completion"
        return {
            "id": self._request.id,
            "object": chat_kind if self._request.is_chat else "text_completion",
            "created": self._created,
            "model": self._request.model_name,
            "choices": choices,
        }

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._num_cached_tokens)},
        }


def _echo_rows(echo: Echo) -> list[_Row]:
    rows: list[_Row] = [(echo.first_token, None, None, 0)]
    for token_id, logprobs in zip(echo.token_ids, echo.logprobs, strict=True):
        offset = min(max(logprobs[token_id].text_offset - echo.lead, 0), len(echo.text))
        rows.append(_row(token_id, logprobs, offset))
    return rows


def _row(token_id: int, logprobs: dict[int, Logprob], offset: int) -> _Row:
    chosen, ranked = _ranked(token_id, logprobs)
    best: dict[str, float] = {}
    # Tokens that leave a character unfinished all read alike, and the likeliest stands for them.
    for entry in ranked:
        best.setdefault(entry["token"], entry["logprob"])
    return chosen["token"], chosen["logprob"], best, offset


def _ranked(token_id: int, logprobs: dict[int, Logprob]) -> tuple[Json, list[Json]]:
    """The chosen token's entry, and all entries with the likeliest first."""
    entries = {one: _entry(one, logprob) for one, logprob in logprobs.items()}
    return entries[token_id], sorted(entries.values(), key=lambda entry: -entry["logprob"])


def _entry(token_id: int, logprob: Logprob) -> Json:
    text = f"token_id:{token_id}" if logprob.decoded_token is None else logprob.decoded_token
    has_bytes = logprob.decoded_token is not None and "\N{REPLACEMENT CHARACTER}" not in text
    return {
        "token": text,
        "logprob": max(logprob.logprob, _LOWEST_LOGPROB),
        "bytes": list(text.encode()) if has_bytes else None,
    }


def _extend(kept: Json, new: Json) -> None:
    """Lists grow, and any other value is replaced."""
    for key, value in new.items():
        if isinstance(value, dict):
            _extend(kept[key], value)
        elif isinstance(value, list):
            kept[key] += value
        else:
            kept[key] = value
