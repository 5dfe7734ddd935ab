"""Where a model's weights and tokenizer come from: a folder, or code. `engine.source` finds one by its name."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from longwatch.engine.models.architecture import ModelConfig
from longwatch.engine.text.tokenizer import Tokenizer, read_tokenizer


@dataclass(frozen=True)
class Builtin:
    tokenizer: Callable[[], Tokenizer]
    weights: str  # "module:function" that makes them from the config; by name, since it needs torch
    pattern_path: Path | None = None  # for `minference`


@dataclass(frozen=True)
class ModelSource:
    name: str
    config: ModelConfig
    eos_token_ids: frozenset[int]
    folder: Path | None = None  # None for a built-in model
    weight_files: tuple[Path, ...] = ()
    builtin: Builtin | None = None
    dummy: bool = False  # the weights are made up

    @property
    def max_length(self) -> int:
        return self.config.max_length

    def load_tokenizer(self) -> Tokenizer | None:
        if self.builtin:
            return self.builtin.tokenizer()
        assert self.folder
        return read_tokenizer(self.folder, self.name)
