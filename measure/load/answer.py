"""A request, and what became of it. `AnswerParser` reads the server's messages and judges whether it is whole."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

Message = Mapping[str, Any]

_CUT_SHORT = ("abort", "aborted", "cancelled", "content_filter", "error")
_TEXT_FIELDS = ("text", "content", "reasoning_content", "reasoning")


class Outcome(StrEnum):
    OK = "ok"
    REJECTED = "rejected"  # HTTP 429
    TRUNCATED = "truncated"
    TIMED_OUT = "timed out"
    ERROR = "error"


@dataclass(frozen=True)
class Request:
    """Text goes to /completions and messages to /chat/completions. In `extra_body`, None removes a field."""

    model: str
    prompt: str | Sequence[Message]
    max_tokens: int
    ignore_eos: bool = False
    stream: bool = True
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    length_field: str = "max_tokens"

    @property
    def route(self) -> str:
        return "completions" if isinstance(self.prompt, str) else "chat/completions"

    def body(self) -> dict[str, Any]:
        fields = {
            "model": self.model,
            "prompt" if isinstance(self.prompt, str) else "messages": self.prompt,
            self.length_field: self.max_tokens,
            "temperature": 0,
            "stream": self.stream,
            "stream_options": {"include_usage": True} if self.stream else None,
            "ignore_eos": self.ignore_eos or None,
            **self.extra_body,
        }
        return {name: value for name, value in fields.items() if value is not None}


@dataclass(frozen=True)
class Answer:
    """Times are on the event loop's clock. The counts are the server's own, and None where it gave none.

    `problem` is one line that is safe to show. `text` has no secret, but may hold any other character.
    """

    outcome: Outcome
    problem: str
    status: int | None
    text: str
    prompt_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    sent_at: float
    token_times: tuple[float, ...]  # One for each message that carried output.
    ended_at: float

    @property
    def ok(self) -> bool:
        return self.outcome is Outcome.OK


class BadMessage(Exception):
    """The server reported an error, or broke the protocol. `quoted` is its own text, not yet safe to show."""

    def __init__(self, complaint: str, quoted: str) -> None:
        super().__init__(complaint)
        self.quoted = quoted


class AnswerParser:
    def __init__(self, max_tokens: int) -> None:
        self.finish_reason: str | None = None
        self.finished_at: float | None = None
        self.prompt_tokens: int | None = None
        self.output_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.num_messages = 0
        self._max_tokens = max_tokens
        self._has_role = self._ends_on_hidden_token = False
        self._texts: list[str] = []
        self._token_times: list[float] = []
        self._silent_times: list[float] = []

    @property
    def text(self) -> str:
        return "".join(self._texts)

    @property
    def token_times(self) -> tuple[float, ...]:
        """Empty messages before the first text are tokens if the answer's count needs them, and else greetings."""
        silent, last = self._silent_times, () if self.finished_at is None else (self.finished_at,)
        if not self._token_times:
            return tuple(silent or last)
        count = self.output_tokens or (self._max_tokens if self.finish_reason == "length" else 0)
        unseen = max(count - len(self._token_times) - self._ends_on_hidden_token, 0)
        # Where messages hold several tokens, the count proves nothing, and the first may be a greeting.
        return (*silent[len(silent) - unseen if unseen <= len(silent) else 1 :], *self._token_times)

    def add(self, data: bytes, now: float) -> None:
        """One event of a stream, or a whole response."""
        self.num_messages += 1
        message = parse_json(data)
        if not isinstance(message, dict):
            raise BadMessage("the server sent something other than a JSON object", data.decode(errors="replace"))
        if message.get("error") or message.get("object") == "error":
            raise BadMessage("the server reported an error", error_text(data))
        choices, usage = message.get("choices"), message.get("usage")
        if isinstance(usage, dict):
            self._add_usage(usage)
        elif not isinstance(choices, list):
            raise BadMessage("the server sent a message with no `choices`", data.decode(errors="replace"))
        if choices and not (isinstance(choices, list) and self._add_choice(choices[0], now)):
            raise BadMessage("the server sent a malformed choice", data.decode(errors="replace"))

    def shortfall(self, request: Request) -> str:
        """Why an answer whose stream ended in good order is not whole, if it is not."""
        if self.finish_reason is None:
            return "the answer ended without a finish reason"
        if self.finish_reason in _CUT_SHORT:
            return f"the answer ended with the finish reason {self.finish_reason}"
        count = self.output_tokens
        if count is None and request.ignore_eos and request.stream:
            count = len(self.token_times)
        if count is None or count >= request.max_tokens or not (request.ignore_eos or self.finish_reason == "length"):
            return ""
        unit = "tokens" if self.output_tokens is not None else "tokens (counted by message, for want of usage)"
        why = "and blames its length"
        if request.ignore_eos and self.finish_reason != "length":
            why = "although ignore_eos was set; for a server that ignores it, pass --no-ignore-eos"
        return f"the answer has {count} of {request.max_tokens} {unit}, {why}"

    def _add_usage(self, usage: Mapping[str, Any]) -> None:
        details = usage.get("prompt_tokens_details")
        self.prompt_tokens = as_count(usage.get("prompt_tokens"))
        self.output_tokens = as_count(usage.get("completion_tokens"))
        self.cached_tokens = as_count(details.get("cached_tokens")) if isinstance(details, dict) else None

    def _add_choice(self, choice: Any, now: float) -> bool:
        part = (choice.get("delta") or choice.get("message") or choice) if isinstance(choice, dict) else None
        if not isinstance(part, dict):
            return False
        texts, reason = [part.get(name) or "" for name in _TEXT_FIELDS], choice.get("finish_reason") or None
        if not all(isinstance(one, str) for one in (*texts, reason or "")):
            return False
        self._texts += texts[:2]
        has_token = any(texts) or _has_token_without_text(choice, part)
        is_greeting, self._has_role = part.get("role") and not self._has_role, self._has_role or bool(part.get("role"))
        if has_token:
            self._token_times.append(now)
        elif reason is None and self.finish_reason is None and not is_greeting:
            # A special token, or the first bytes of a character.
            (self._token_times or self._silent_times).append(now)
        if reason is not None and (has_token or self.finish_reason is None):
            self.finish_reason, self.finished_at = reason, now
            self._ends_on_hidden_token = reason != "length" and not has_token
        return True


def _has_token_without_text(choice: Mapping[str, Any], part: Mapping[str, Any]) -> bool:
    logprobs = choice.get("logprobs")
    has_logprobs = isinstance(logprobs, dict) and (logprobs.get("content") or logprobs.get("tokens"))
    return bool(has_logprobs or choice.get("token_ids") or part.get("tool_calls"))


def parse_json(data: bytes | str) -> Any:
    """None for anything that is not JSON."""
    try:
        return json.loads(data if isinstance(data, str) else data.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None


def as_count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**53 else None


def error_text(body: bytes) -> str:
    """The message in any of the usual shapes of an error, or else the body itself."""
    found = parse_json(body)
    for name in ("error", "detail", "message"):
        if isinstance(found, dict) and found.get(name):
            found = found[name]
    return found if isinstance(found, str) else body.decode(errors="replace")
