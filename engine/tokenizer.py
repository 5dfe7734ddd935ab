"""Text to tokens and back."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from longwatch.engine.errors import EngineError
from longwatch.engine.lookup_task import LookupTokenizer
from longwatch.engine.source import BUILTIN_EOS, ModelSource


class Tokenizer(Protocol):
    """The part of transformers' tokenizers that the engine uses."""

    eos_token_id: int | None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]: ...

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str: ...

    def apply_chat_template(
        self, conversation: Sequence[Mapping[str, Any]], *, tokenize: bool, add_generation_prompt: bool
    ) -> Any: ...


class ByteTokenizer:
    """The tokenizer of `builtin:tiny`: a token is a byte of UTF-8, or one of two markers."""

    eos_token_id: int | None = BUILTIN_EOS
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


def load_tokenizer(source: ModelSource) -> Tokenizer | None:
    if source.folder is None:
        return LookupTokenizer() if source.name == "builtin:lookup" else ByteTokenizer()
    if not any((source.folder / file).exists() for file in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        return None
    from transformers import AutoTokenizer

    try:
        # The clean-up rewrites text that has already been streamed, and length is the engine's to judge.
        return AutoTokenizer.from_pretrained(
            source.folder, trust_remote_code=False, clean_up_tokenization_spaces=False, model_max_length=sys.maxsize
        )
    except Exception as error:  # the tokenizers library raises plain Exception
        cause = str(error).strip().partition("\n")[0]
        raise EngineError(f"Cannot load the tokenizer of {source.name!r} ({cause}): download it again.") from None
