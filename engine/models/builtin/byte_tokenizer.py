"""The tokenizer of `builtin:tiny`."""

from collections.abc import Mapping, Sequence
from typing import Any

END = 257


class ByteTokenizer:
    """A token is a byte of UTF-8, or one of two markers."""

    eos_token_id: int | None = END
    _START, _END = "<|start|>", "<|end|>"

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # 0xFE and 0xFF never occur in UTF-8, so they can stand for the markers.
        data = text.encode().replace(self._START.encode(), b"\xfe").replace(self._END.encode(), b"\xff")
        return [byte if byte < 0xFE else byte + 2 for byte in data]

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        markers = (b"", b"") if skip_special_tokens else (self._START.encode(), self._END.encode())
        return b"".join(bytes([t]) if t < 256 else markers[t - 256] for t in token_ids).decode(errors="replace")

    def apply_chat_template(
        self, conversation: Sequence[Mapping[str, Any]], *, tokenize: bool = True, add_generation_prompt: bool = False
    ) -> Any:
        text = "".join(f"{self._START}{turn['role']}\n{turn['content']}{self._END}\n" for turn in conversation)
        text += f"{self._START}assistant\n" if add_generation_prompt else ""
        return self.encode(text) if tokenize else text
