"""`--trace`: Mooncake's format, which has each request's time, lengths and shared prefixes, but no text."""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256, shake_128
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
import numpy as np

from longwatch.measure.load.errors import MAX_TOKENS, EndpointError
from longwatch.measure.load.prompts import WORDS
from longwatch.measure.load.recorded.file import DIGEST_CHARACTERS, BadRecord, Spool, read_records
from longwatch.measure.load.tokens import TokenCounter
from longwatch.measure.load.traffic import Chat

_BLOCK_TOKENS = 512
_ADVICE = """each line needs {"timestamp": 0, "input_length": 600, "output_length": 20, "hash_ids": [0, 1]}"""
_NUM_WORDS = 128
_WORD_OF_BYTE = np.array([f" {WORDS[byte % _NUM_WORDS]}" for byte in range(256)], "S5")
_MIN_WORDS = 2
_CUT_SHARE, _CUT_TOKENS = 0.9, 32  # A count below this share of the length, less so many, is no error of ours.


class _Entry(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]
    input_length: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
    hash_ids: list[int | str] = []


@dataclass(frozen=True)
class Trace:
    """`order` has the earliest of the file's `num_requests`, and `times_s` their times from the first.

    `longest_prompt` and `longest_request`, which includes the answer, are theirs before scaling.
    """

    entries: Spool[_Entry]
    order: Sequence[int]
    times_s: Sequence[float]
    num_requests: int
    digest: str
    length_scale: float
    longest_prompt: int
    longest_request: int

    @classmethod
    def read(cls, path: Path, most: int | None, length_scale: float = 1) -> Self:
        entries, digest = Spool[_Entry](), sha256()
        times, prompts, answers = array("d"), array("q"), array("q")
        for entry in read_records(path, _entry, _ADVICE):
            entries.append(entry)
            digest.update(
                repr([entry.timestamp, entry.input_length, entry.output_length, *map(str, entry.hash_ids)]).encode()
            )
            times.append(entry.timestamp / 1000)
            prompts.append(entry.input_length)
            answers.append(entry.output_length)
        if not entries:
            raise EndpointError(f"{path} has no requests; {_ADVICE}")
        # A log is often written as the answers end.
        order = np.argsort(times, kind="stable")[:most]
        return cls(
            entries,
            array("q", order),
            array("d", np.take(times, order) - min(times)),
            len(entries),
            digest.hexdigest()[:DIGEST_CHARACTERS],
            length_scale,
            int(np.take(prompts, order).max()),
            int(np.add(prompts, answers)[order].max()),
        )

    def __len__(self) -> int:
        return len(self.order)

    def mean_rate(self, time_scale: float) -> float | None:
        """Requests a second, to three digits. None where all arrive at once."""
        return float(f"{(len(self) - 1) / self.times_s[-1] / time_scale:.3g}") if self.times_s[-1] else None

    async def writer(self, counter: TokenCounter, output_tokens: int, is_fixed: bool) -> Callable[[int, str], Chat]:
        """From a request's index and a tag, on which all its text depends. Unless `is_fixed`, its own length holds."""
        one, more = [await counter.count(" ".join([WORDS[0], *WORDS[:count]])) for count in (0, _NUM_WORDS)]
        if more <= one:
            raise EndpointError("the server counts no more tokens for a longer prompt, so a trace cannot be sized")
        word_tokens = (more - one) / _NUM_WORDS
        block_words = _BLOCK_TOKENS * self.length_scale / word_tokens

        def write(index: int, tag: str) -> Chat:
            entry = self.entries[self.order[index]]
            num_tokens = round(entry.input_length * self.length_scale)
            num_words = max(1 + round((num_tokens - one) / word_tokens), _MIN_WORDS)
            names = [f"{tag} shared {name}" for name in entry.hash_ids]
            ends = [min(round(number * block_words), num_words) for number in range(len(names) + 1)]
            blocks = zip([*names, f"{tag} own {index}"], ends, [*ends[1:], num_words], strict=True)
            text = "".join(_words(name, end - start) for name, start, end in blocks).lstrip()
            length = output_tokens if is_fixed else max(round(entry.output_length * self.length_scale), 1)
            request = replace(counter.request(text), max_tokens=length)
            return Chat(request, num_tokens, min_tokens=round(_CUT_SHARE * num_tokens) - _CUT_TOKENS)

        return write


def _words(name: str, count: int) -> str:
    """Words of one token each, so that a block can end anywhere. One name always gives the same ones."""
    choices = np.frombuffer(shake_128(name.encode(errors="replace")).digest(count), np.uint8)
    return _WORD_OF_BYTE.take(choices).tobytes().decode()


def _entry(record: dict[str, Any]) -> _Entry:
    if "input_length" not in record and record.keys() & {"prompt", "messages", "conversations"}:
        raise BadRecord("this is a line of a dataset, for which the flag is --dataset")
    entry = msgspec.convert(record, _Entry, strict=False)
    num_blocks = entry.input_length / _BLOCK_TOKENS
    # A short last block may have no id.
    if entry.hash_ids and len(entry.hash_ids) not in (math.floor(num_blocks), math.ceil(num_blocks)):
        raise BadRecord(
            f"{entry.input_length:,} tokens are {math.ceil(num_blocks):,} blocks of {_BLOCK_TOKENS}, "
            f"but `hash_ids` has {len(entry.hash_ids):,}"
        )
    return entry
