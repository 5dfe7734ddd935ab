"""Turns a request's prompts into token ids, and refuses those that cannot fit."""

import inspect
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from longwatch.engine.text.prompts import Conversation, chat_prompt, read_prompt
from longwatch.engine.text.tokenizer import Tokenizer
from longwatch.server.errors import ApiError
from longwatch.server.limits import MAX_ANSWER_BYTES
from longwatch.server.messages import CompletionRequest

Prompts = list[list[int]]
# Each choice has its own copy of its prompt, and making the copies holds up the next step.
_MAX_REQUEST_TOKENS = 2**21
_LONG_TEXT_CHARACTERS, _PIECE_CHARACTERS = 2**20, 2**15
_COUNTING_ERROR = 0.01  # far more than the few tokens that a cut between pieces adds
_NOT_VARIABLES = ("self", "messages", "conversations", "chat_template")


@dataclass(frozen=True)
class InputProcessor:
    """Runs on side threads, so it has no access to the engine."""

    tokenizer: Tokenizer | None
    vocab_size: int
    max_model_len: int
    context_length: int  # less than `max_model_len` where the pool is smaller

    def encode(self, request: CompletionRequest) -> Prompts:
        encoded, total = [], 0
        tokenizer: Any = self.tokenizer
        if tokenizer is not None:
            tokenizer = _RequestTokenizer(
                tokenizer, partial(self._check_estimate, request), _variables(request, tokenizer)
            )
        prompt: Any
        for prompt in request.prompts:
            if request.is_chat:
                prompt = chat_prompt(prompt, tokenizer, request.add_generation_prompt)
            elif not isinstance(prompt, str):
                self._check_length(request, len(prompt))  # before a huge list is walked through
                prompt = {"prompt_token_ids": prompt}
            encoded.append(token_ids := read_prompt(prompt, tokenizer, self.vocab_size)[1])
            self._check_length(request, len(token_ids))
            total += request.n * len(token_ids)
            if total > _MAX_REQUEST_TOKENS and request.num_choices > 1:
                message = (
                    f"The choices' prompts come to over {_MAX_REQUEST_TOKENS} tokens: send them as separate requests."
                )
                raise ApiError(400, message, request.prompt_field)
        if request.echo_bytes(sum(map(len, encoded))) > MAX_ANSWER_BYTES:
            message = (
                f"The prompts' log-probabilities would take more than the limit of {MAX_ANSWER_BYTES >> 20} MiB: "
                "lower logprobs or n, or send fewer or shorter prompts."
            )
            raise ApiError(400, message, "echo", "answer_too_large")
        return encoded

    def _check_estimate(self, request: CompletionRequest, length: int) -> None:
        if length * (1 - _COUNTING_ERROR) > self.context_length:
            self._check_length(request, length, "about ")

    def _check_length(self, request: CompletionRequest, length: int, hedge: str = "") -> None:
        max_tokens = request.params.max_tokens if "max_tokens" in request.given else None
        if length + (max_tokens or 1) <= self.context_length:
            return
        cause = " (all that its KV pool holds)" if self.context_length < self.max_model_len else ""
        answer = f"asks for {max_tokens} more, {length + max_tokens} in all" if max_tokens else "needs room to answer"
        fix = f"shorten the {request.prompt_field}{' or lower max_tokens' if length < self.context_length else ''}"
        raise ApiError(
            400,
            f"This model's maximum context length is {self.context_length} tokens{cause}, "
            f"but the request has {hedge}{length} tokens and {answer}: {fix}.",
            request.prompt_field,
            "context_length_exceeded",
        )


def _variables(request: CompletionRequest, tokenizer: Tokenizer) -> dict[str, Any]:
    """They share a call with the tokenizer's own arguments, through which a client could run a template of its own."""
    if not request.template_variables:
        return {}
    arguments = inspect.signature(tokenizer.apply_chat_template).parameters
    if taken := sorted(request.template_variables.keys() & {*arguments, *_NOT_VARIABLES}):
        message = f"chat_template_kwargs cannot set {taken[0]}, which is no variable of the template: leave it out."
        raise ApiError(400, message, "chat_template_kwargs", "invalid_value")
    # A built-in model's template has no variables.
    return request.template_variables if any(one.kind is one.VAR_KEYWORD for one in arguments.values()) else {}


@dataclass(frozen=True)
class _RequestTokenizer:
    """Gives the chat template a request's variables, and counts a long text piece by piece before it encodes it.

    Encoding many megabytes at once takes gigabytes, and keeps the interpreter from the engine for seconds.
    """

    tokenizer: Tokenizer
    check_count: Callable[[int], None]
    variables: dict[str, Any]

    def apply_chat_template(self, conversation: Conversation, **options: Any) -> Any:
        return self.tokenizer.apply_chat_template(conversation, **options, **self.variables)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if len(text) > _LONG_TEXT_CHARACTERS:
            count = 0
            for start in range(0, len(text), _PIECE_CHARACTERS):
                count += len(self.tokenizer.encode(text[start : start + _PIECE_CHARACTERS], add_special_tokens=False))
                time.sleep(0.002)  # the engine's turn
            self.check_count(count)
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tokenizer, name)
