"""Builds a request's text token by token."""

from collections.abc import Sequence
from itertools import filterfalse, islice

from longwatch.engine.text.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CHARACTER_TOKENS = 4  # at most
_MAX_PENDING = 6  # tokens that are held while the text ends in what may be half a character


class Detokenizer:
    """Text only ever grows by whole characters, and never shows the beginning of a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str], skip_special: bool) -> None:
        self._tokenizer, self._stops, self._skip_special = tokenizer, stops, skip_special
        self._held_back = max(map(len, stops), default=1) - 1
        self._text = self._context_text = ""
        self._pending: list[int] = []
        # The last characters as stop strings see them, with skipped special tokens, and each one's place in the text.
        self._tail, self._tail_offsets = "", list[int]()
        # How a token decodes can depend on those before it (a leading space), so some are decoded along with it.
        # One of these contexts starts at a whole character.
        latest = list(islice(filterfalse(self._skipped_name, reversed(prompt[-256:])), 2 * _CHARACTER_TOKENS))
        for length in (*range(_CHARACTER_TOKENS, 2 * _CHARACTER_TOKENS), 0):
            self._set_context(latest[:length][::-1])
            if not self._context_text.endswith(_INCOMPLETE):
                break

    @property
    def text(self) -> str:
        return self._text[: max(len(self._text) - self._held_back, 0)]

    @property
    def offset(self) -> int:
        """Where the next token's text begins."""
        return len(self._text)

    def preview(self, token_id: int, is_last: bool = False) -> str:
        """The text that this token would add. A special token that the text leaves out reads as its name."""
        pending = [*self._pending, token_id]
        piece = self._decode(pending)
        return self._skipped_name(token_id) or (piece if is_last else self._settled(pending, piece)[0])

    def add(self, token_id: int) -> str | None:
        """Take a token; return the stop string that it completed, if any."""
        if name := self._skipped_name(token_id):
            return self._extend(name, is_shown=False)
        pending = [*self._pending, token_id]
        piece = self._decode(pending)
        settled, num_tokens = self._settled(pending, piece)
        if num_tokens:
            self._set_context(pending[:num_tokens])
            if piece != settled:
                self._context_text = self._context_text[:-1]
        self._pending = pending[num_tokens:]
        whole = piece.rstrip(_INCOMPLETE)  # a stop string need not wait for the half character after it
        return self._extend(whole if any(stop in self._tail + whole for stop in self._stops) else settled)

    def finish(self) -> None:
        self._text += self._decode(self._pending)
        self._held_back = 0
        self._set_context([])

    def _settled(self, pending: list[int], piece: str) -> tuple[str, int]:
        """The start of the pending tokens' text that no later token can change, and how many tokens gave it."""
        if not piece.endswith(_INCOMPLETE):
            return piece, len(pending) if piece else 0
        if len(pending) < _MAX_PENDING:
            return "", 0
        # Half a character can spoil the bytes before it too, so the cut with the shortest text is between characters.
        # If every cut is inside one, only the last character is unsure.
        cuts = [(self._decode(pending[:count]), count) for count in range(len(pending), 0, -1)[:_CHARACTER_TOKENS]]
        text, count = min(cuts, key=lambda cut: len(cut[0]))
        return text[:-1], count

    def _extend(self, piece: str, is_shown: bool = True) -> str | None:
        tail = self._tail + piece
        offsets = self._tail_offsets + [self.offset + (number if is_shown else 0) for number in range(len(piece))]
        self._text += piece if is_shown else ""
        if found := [(tail.find(stop), stop) for stop in self._stops if stop in tail]:
            start, stop = min(found)
            self._text = self._text[: offsets[start]]
            self._set_context([])
            return stop
        start = max(len(tail) - self._held_back, 0)
        self._tail, self._tail_offsets = tail[start:], offsets[start:]
        return None

    def _skipped_name(self, token_id: int) -> str:
        is_skipped = self._skip_special and not self._tokenizer.decode([token_id], True)
        return self._tokenizer.decode([token_id]) if is_skipped else ""

    def _decode(self, pending: list[int]) -> str:
        text = self._tokenizer.decode(self._context + pending, self._skip_special)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        return self._tokenizer.decode(pending, self._skip_special)  # a stray byte has spoilt the context too

    def _set_context(self, token_ids: list[int]) -> None:
        self._context, self._pending = token_ids, list[int]()
        self._context_text = self._tokenizer.decode(token_ids, self._skip_special)
