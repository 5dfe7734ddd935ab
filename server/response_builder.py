"""Writes tokens as OpenAI's completion objects, whole or as the chunks of a stream."""

import time
from collections.abc import Sequence
from typing import Any

from longwatch.engine.outputs import Logprob
from longwatch.server.messages import CompletionRequest, TokenOutput

Json = dict[str, Any]
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class ResponseBuilder:
    """Give it every token, either through `chunk` or through `keep` and then `whole`."""

    def __init__(self, request: CompletionRequest, prompt_lengths: Sequence[int]) -> None:
        self._request, self._created = request, int(time.time())
        self._num_prompt_tokens, self._num_tokens = sum(prompt_lengths), 0
        self._num_cached_tokens = [0] * len(prompt_lengths)
        self._started: set[int] = set()
        self._kept: dict[int, Json] = {}
        self._num_unfinished = request.num_choices

    @property
    def is_complete(self) -> bool:
        return not self._num_unfinished

    def chunk(self, token: TokenOutput) -> Json:
        role = {} if token.choice in self._started else {"role": "assistant"}
        self._started.add(token.choice)
        text = {"delta": {**role, "content": token.text}} if self._request.is_chat else {"text": token.text}
        chunk = self._envelope([self._choice(token) | text])
        if (options := self._request.stream_options).include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return chunk

    def usage_chunk(self) -> Json:
        return self._envelope([]) | {"usage": self._usage()}

    def keep(self, token: TokenOutput) -> None:
        new = self._choice(token) | {"text": [token.text]}
        kept = self._kept.setdefault(token.choice, new)
        if kept is not new:
            _extend(kept, new)

    def whole(self) -> Json:
        choices = [self._kept[index] for index in sorted(self._kept)]
        for choice in choices:
            text = "".join(choice.pop("text"))
            choice |= {"message": {"role": "assistant", "content": text}} if self._request.is_chat else {"text": text}
        return self._envelope(choices) | {"usage": self._usage()}

    def _choice(self, token: TokenOutput) -> Json:
        self._num_tokens += 1
        self._num_unfinished -= token.finish_reason is not None
        if token.choice % self._request.n == 0:  # a prompt is counted once, however many choices it has
            self._num_cached_tokens[token.choice // self._request.n] = token.num_cached_tokens
        return {
            "index": token.choice,
            "logprobs": self._logprobs(token),
            "finish_reason": token.finish_reason,
            "stop_reason": token.stop_reason,
            **({"token_ids": [token.token_id]} if self._request.return_token_ids else {}),
        }

    def _logprobs(self, token: TokenOutput) -> Json | None:
        if token.logprobs is None:
            return None
        entries = {token_id: _entry(token_id, logprob) for token_id, logprob in token.logprobs.items()}
        chosen, ranked = entries[token.token_id], sorted(entries.values(), key=lambda entry: -entry["logprob"])
        if self._request.is_chat:
            return {"content": [chosen | {"top_logprobs": ranked[: self._request.params.logprobs]}]}
        best: dict[str, float] = {}
        for (
            entry
        ) in ranked:  # tokens that leave a character unfinished all read alike, and the likeliest stands for them
            best.setdefault(entry["token"], entry["logprob"])
        return {
            "tokens": [chosen["token"]],
            "token_logprobs": [chosen["logprob"]],
            "top_logprobs": [best],
            "text_offset": [token.logprobs[token.token_id].text_offset],
        }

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
