"""`--dataset`: the user's own prompts and chats, or ShareGPT's."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import dropwhile, groupby
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import msgspec

from longwatch.measure.load.answer import Message
from longwatch.measure.load.errors import MAX_TOKENS, EndpointError
from longwatch.measure.load.recorded.file import DIGEST_CHARACTERS, BadRecord, Spool, read_records
from longwatch.measure.load.tokens import USUAL_CHARACTERS_PER_TOKEN, TokenCounter
from longwatch.measure.load.traffic import Chat

_ADVICE = """each line needs {"prompt": "..."} or {"messages": [{"role": "user", "content": "..."}]}"""
_MAX_KEPT = 20_000  # unless --requests asks for more
_SHAREGPT_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "assistant"), "assistant"),
}
_Length = Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)] | None


class _Message(msgspec.Struct):
    role: str
    content: str | list[dict[str, Any]] | None = None


class _Turn(msgspec.Struct):
    speaker: str = msgspec.field(name="from")
    value: str

    @property
    def role(self) -> str:
        if role := _SHAREGPT_ROLES.get(self.speaker.strip().lower()):
            return role
        raise BadRecord(f"`from` must be human, gpt or system, and not {self.speaker[:40]!r}")


class _Line(msgspec.Struct):
    prompt: str | None = None
    text: str | None = None
    messages: list[_Message] | None = None
    conversations: list[_Turn] | None = None
    tools: list[dict[str, Any]] | None = None
    output_tokens: _Length = None
    output_length: _Length = None
    max_tokens: _Length = None
    max_completion_tokens: _Length = None


class _Entry(NamedTuple):
    prompt: str | Sequence[Message]
    output_tokens: int | None = None
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Dataset:
    """It keeps the first entries of the file's `num_requests`. `digest` stands for them all, however they are saved."""

    entries: Spool[_Entry]
    num_requests: int
    num_skipped: int
    digest: str
    length_scale: float
    has_only_chats: bool

    @classmethod
    def read(cls, path: Path, most: int | None, length_scale: float = 1) -> Self:
        entries, digest = Spool[_Entry](), sha256()
        num_requests = num_skipped = 0
        has_only_chats = True
        for entry in read_records(path, _entry, _ADVICE):
            if entry is None:
                num_skipped += 1
                continue
            num_requests += 1
            digest.update(json.dumps(entry, sort_keys=True).encode())
            has_only_chats &= not isinstance(entry.prompt, str)
            if len(entries) < (most or _MAX_KEPT):
                entries.append(entry)
        if not entries:
            raise EndpointError(f"{path} has no requests; {_ADVICE}")
        name = digest.hexdigest()[:DIGEST_CHARACTERS]
        return cls(entries, num_requests, num_skipped, name, length_scale, has_only_chats)

    def __len__(self) -> int:
        return len(self.entries)

    async def writer(self, counter: TokenCounter, output_tokens: int, is_fixed: bool) -> Callable[[int, str], Chat]:
        """From an entry's index and a tag, which goes before its text. Unless `is_fixed`, its own length holds."""

        def write(index: int, tag: str) -> Chat:
            prompt, own, tools = self.entries[index]
            if isinstance(prompt, str):
                request = counter.request(f"{tag}\n{self._cut(prompt)}")
            else:
                first, *rest = (self._cut_message(message) for message in prompt)
                request = replace(counter.template, prompt=[_tagged(first, tag), *rest])
            length = output_tokens if is_fixed or own is None else max(round(own * self.length_scale), 1)
            extra_body = {"tools": tools, **request.extra_body}
            num_tokens = round(_guess_tokens(prompt) * self.length_scale)
            return Chat(replace(request, max_tokens=length, extra_body=extra_body), num_tokens)

        return write

    def _cut(self, text: str) -> str:
        # ShareGPT has halves of surrogate pairs, which servers refuse.
        return text[: math.ceil(len(text) * self.length_scale)].encode(errors="replace").decode()

    def _cut_message(self, message: Message) -> Message:
        content = message.get("content")
        if isinstance(content, list):
            parts = [one | {"text": self._cut(one["text"])} if _is_text(one) else one for one in content]
            return {**message, "content": parts}
        return {**message, "content": self._cut(content)} if content else message


def _entry(record: dict[str, Any]) -> _Entry | None:
    """None for one of ShareGPT's conversations in which no user speaks."""
    if isinstance(record.get("body"), dict):  # OpenAI's batch format
        record = record["body"]
    line = msgspec.convert(record, _Line, strict=False)
    length = line.output_tokens or line.output_length or line.max_completion_tokens or line.max_tokens
    if line.messages is not None:
        if entry := _chat(record["messages"], length):
            return entry._replace(tools=line.tools or None)
        raise BadRecord("`messages` has none from the user")
    if line.conversations is not None:
        # Chat templates want the user to open, and the roles to alternate. These conversations were split anywhere.
        runs = groupby(line.conversations, lambda turn: turn.role)
        turns = [{"role": role, "content": "\n\n".join(turn.value for turn in run)} for role, run in runs]
        return _chat(list(dropwhile(_is_answer, turns)), length)
    if "timestamp" in record and "input_length" in record and not line.prompt:
        raise BadRecord("this is a line of a trace, for which the flag is --trace")
    if not (text := line.prompt or line.text or "").strip():
        raise BadRecord("there is no text to send")
    return _Entry(text, length)


def _chat(messages: list[dict[str, Any]], length: int | None) -> _Entry | None:
    """A recorded last answer is not sent, but gives its length to the new one."""
    if not any(message["role"] == "user" for message in messages):
        return None
    asked = list(dropwhile(_is_answer, reversed(messages)))[::-1]
    return _Entry(asked, length or _guess_tokens(messages[len(asked) :][:1]) or None)


def _is_answer(message: Message) -> bool:
    return bool(message["role"] == "assistant")


def _is_text(part: dict[str, Any]) -> bool:
    return isinstance(part.get("text"), str)


def _guess_tokens(prompt: str | Sequence[Message]) -> int:
    contents = [prompt] if isinstance(prompt, str) else [message.get("content") or "" for message in prompt]
    texts = [
        one if isinstance(one, str) else "".join(part["text"] for part in one if _is_text(part)) for one in contents
    ]
    return math.ceil(sum(map(len, texts)) / USUAL_CHARACTERS_PER_TOKEN)


def _tagged(message: Message, tag: str) -> Message:
    content = message.get("content") or ""
    tagged = f"{tag}\n{content}" if isinstance(content, str) else [{"type": "text", "text": f"{tag}\n"}, *content]
    return {**message, "content": tagged}
