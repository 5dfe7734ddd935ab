"""Text to tokens and back."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from longwatch.engine.errors import EngineError


class Tokenizer(Protocol):
    """The part of transformers' tokenizers that the engine uses."""

    eos_token_id: int | None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]: ...

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str: ...

    def apply_chat_template(
        self, conversation: Sequence[Mapping[str, Any]], *, tokenize: bool, add_generation_prompt: bool
    ) -> Any: ...


def has_tokenizer(folder: Path) -> bool:
    return any((folder / file).exists() for file in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def read_tokenizer(folder: Path, model_name: str) -> Tokenizer | None:
    if not has_tokenizer(folder):
        return None
    from transformers import AutoTokenizer

    try:
        # The clean-up rewrites text that has already been streamed, and length is the engine's to judge.
        return AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, clean_up_tokenization_spaces=False, model_max_length=sys.maxsize
        )
    except Exception as error:  # the tokenizers library raises plain Exception
        cause = str(error).strip().partition("\n")[0]
        raise EngineError(f"Cannot load the tokenizer of {model_name!r} ({cause}): download it again.") from None
