"""The vocabulary and the needle of `builtin:lookup`. Imports no torch.

A *record* gives a key three values of two digits, one token each. A prompt holds one record for every key, and many
faint copies with other values. The answer is the six digits of the key that the prompt's last tokens name. The first
and last value are looked up when they are wanted. The middle one is looked up by an `ask` token that lies before the
prompt's last tile, and so under the sparse pattern, and is then read from that token.
"""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from longwatch.engine.checks import check_int, check_number

NUM_KEYS, NUM_SLOTS, NUM_VALUES, NUM_FILLERS = 8, 3, 100, 254
RELAYED_SLOT = 1
MIN_TOKENS = 200
_NUM_FAINT = 64
_NAME_RUN = 64  # longer than the local head's reach
_ASK_GAP = 384  # more than a tile and the default window


class Word(NamedTuple):
    kind: str
    key: int = 0
    slot: int = 0
    value: int = 0

    def __str__(self) -> str:
        if self.kind == "digits":
            return f"{self.value:02}"
        if self.kind in ("entry", "faint"):
            return f" {self.kind}{self.key}.{self.slot}={self.value:02}"
        return f" {self.kind}" if self.kind in ("start", "end", "answer") else f" {self.kind}{self.key}"


WORDS = (
    *(Word("filler", number) for number in range(NUM_FILLERS)),
    *(Word(kind) for kind in ("start", "end", "answer")),
    *(Word(kind, key) for kind, key in product(("name", "ask"), range(NUM_KEYS))),
    *(Word("digits", 0, *rest) for rest in product(range(NUM_SLOTS), range(NUM_VALUES))),
    *(Word(*fields) for fields in product(("entry", "faint"), range(NUM_KEYS), range(NUM_SLOTS), range(NUM_VALUES))),
)
TOKEN_OF = {word: token for token, word in enumerate(WORDS)}
END = TOKEN_OF[Word("end")]


@dataclass(frozen=True)
class Needle:
    token_ids: list[int]
    answer: str
    positions: range  # of the wanted key's record
    max_tokens: int = NUM_SLOTS + 1


def plant_needle(num_tokens: int, depth_percent: float, seed: int) -> Needle:
    """A prompt of exactly this length. One seed gives one haystack, so its depths share their beginnings."""
    check_int("The length of a prompt for builtin:lookup", num_tokens, MIN_TOKENS)
    check_number("depth_percent", depth_percent, 0, 100)
    rng = np.random.RandomState([zlib.crc32(repr(seed).encode()), num_tokens])  # the same stream in every NumPy
    wanted, stale, *_ = keys = rng.permutation(NUM_KEYS).tolist()
    tokens = rng.randint(NUM_FILLERS, size=num_tokens)

    def record(kind: str, key: int, values: np.ndarray) -> list[int]:
        return [TOKEN_OF[Word(kind, key, slot, int(value))] for slot, value in enumerate(values)]

    # Decoys start at places that are 0 modulo 6 and the needle at 3, so nothing overwrites anything.
    ask = num_tokens - min(_ASK_GAP, num_tokens // 2)
    places = 2 * NUM_SLOTS * (1 + rng.permutation(ask // (2 * NUM_SLOTS) - 1))
    decoys = [record("entry", key, rng.randint(NUM_VALUES, size=NUM_SLOTS)) for key in keys[1:]]
    decoys += [[TOKEN_OF[Word("name", stale)], TOKEN_OF[Word("ask", stale)], TOKEN_OF[Word("name", stale)]]]
    wrong_values = rng.randint(NUM_VALUES, size=NUM_SLOTS)
    decoys += [record("faint", wanted, wrong_values)] * _NUM_FAINT
    for place, decoy in zip(places, decoys, strict=False):
        tokens[place : place + NUM_SLOTS] = decoy

    # Each depth has values of its own, or another depth's cached blocks could give the right answer.
    offsets = 1 + (rng.randint(NUM_VALUES, size=NUM_SLOTS) + round(depth_percent * 0.98)) % (NUM_VALUES - 1)
    values = (wrong_values + offsets) % NUM_VALUES
    start = NUM_SLOTS + 2 * NUM_SLOTS * round(len(places) * depth_percent / 100)
    tokens[start : start + NUM_SLOTS] = record("entry", wanted, values)
    tokens[0], tokens[ask] = TOKEN_OF[Word("start")], TOKEN_OF[Word("ask", wanted)]
    tokens[-_NAME_RUN:], tokens[-1] = TOKEN_OF[Word("name", wanted)], TOKEN_OF[Word("answer")]
    return Needle(tokens.tolist(), "".join(f"{value:02}" for value in values), range(start, start + NUM_SLOTS))


class LookupTokenizer:
    """A token is one of the words above. Any other word becomes a filler, so that any text can be timed."""

    eos_token_id: int | None = END

    def __init__(self) -> None:
        self._token_of = {str(word).strip(): token for word, token in TOKEN_OF.items() if word.kind != "digits"}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        words = ["start"] * add_special_tokens + text.split()
        return [self._token_of.get(word, zlib.crc32(word.encode()) % NUM_FILLERS) for word in words]

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        hidden = ("start", "end") if skip_special_tokens else ()
        return "".join(str(WORDS[token]) for token in token_ids if WORDS[token].kind not in hidden)

    def apply_chat_template(
        self, conversation: Sequence[Mapping[str, Any]], *, tokenize: bool = True, add_generation_prompt: bool = False
    ) -> Any:
        text = " ".join(["start", *(turn["content"] for turn in conversation), *["answer"] * add_generation_prompt])
        return self.encode(text, add_special_tokens=False) if tokenize else text
