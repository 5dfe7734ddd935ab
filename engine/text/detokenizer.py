"""Builds a request's text token by token."""

from collections.abc import Sequence

from longwatch.engine.text.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Text only ever grows by whole characters, and never shows the beginning of a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str], skip_special: bool) -> None:
        self._tokenizer, self._stops, self._skip_special = tokenizer, stops, skip_special
        self._held_back = max(map(len, stops), default=1) - 1
        self._text = ""
        self._pending: list[int] = []
        # How a token decodes can depend on those before it (a leading space), so some are decoded along with it.
        # A character has up to four tokens, so one of these contexts starts at a whole one.
        for length in (4, 5, 6, 7, 0):
            self._set_context(list(prompt[max(len(prompt) - length, 0) :]))
            if not self._context_text.endswith(_INCOMPLETE):
                break

    @property
    def text(self) -> str:
        return self._text[: max(len(self._text) - self._held_back, 0)]

    def add(self, token_id: int) -> str | None:
        """Take a token; return the stop string that it completed, if any."""
        self._pending.append(token_id)
        piece = self._decode_pending()
        whole = piece.rstrip(_INCOMPLETE)
        if stop := self._cut_at_stop(whole):
            return stop
        if piece and piece == whole:
            self._text += piece
            self._set_context(self._pending)
        return None

    def finish(self) -> None:
        if self._pending:
            self._text += self._decode_pending()
        self._pending, self._held_back = [], 0

    def _cut_at_stop(self, piece: str) -> str | None:
        start = max(len(self._text) - self._held_back, 0)
        tail = self._text[start:] + piece
        found = [(tail.find(stop), stop) for stop in self._stops if stop in tail]
        if not found:
            return None
        offset, stop = min(found)
        self._text, self._pending = self._text[:start] + tail[:offset], []
        return stop

    def _decode_pending(self) -> str:
        text = self._tokenizer.decode(self._context + self._pending, self._skip_special)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        return self._tokenizer.decode(self._pending, self._skip_special)  # a stray byte has spoilt the context too

    def _set_context(self, token_ids: list[int]) -> None:
        self._context, self._pending = token_ids, []
        self._context_text = self._tokenizer.decode(token_ids, self._skip_special)
