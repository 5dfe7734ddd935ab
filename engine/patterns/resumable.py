"""A search from a text to a pattern file. Each layer is saved as it is found, so the same call resumes."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from longwatch.engine.errors import EngineError
from longwatch.engine.lookup_task import plant_needle
from longwatch.engine.source import ModelSource, resolve_model
from longwatch.files import cause_and_fix, write_whole

_DEFAULT_LENGTH = 32_768
_MIN_LENGTH = 2304  # the dense beginning, the queries that judge, and the dense last tile


def search_to_file(
    model: str,
    output: Path,
    length: int | None,
    budget: int,
    prompt_file: Path | None,
    default_text: Callable[[], str],
    device: str,
    on_progress: Callable[[str], None],
) -> float:
    """Returns the mean share of the attention that the heads keep."""
    if output.exists():
        raise EngineError(f"{output} exists: remove it, or choose another --output.")
    source = resolve_model(model)
    length = min(_DEFAULT_LENGTH, source.max_length) if length is None else length
    if not max(_MIN_LENGTH, 2 * budget) <= length <= source.max_length:
        raise EngineError(
            f"--length must be at least {_MIN_LENGTH:,} and twice --budget, and at most the model's "
            f"{source.max_length:,}, but it is {length:,} with a budget of {budget:,}: change one of the two."
        )
    if source.name == "builtin:lookup" and prompt_file is None:
        token_ids = plant_needle(length, 50, 0).token_ids
    else:
        token_ids = _encode(source, _read_text(prompt_file) if prompt_file else default_text(), length)
    partial = output.with_name(output.name + ".partial")
    task = hashlib.sha256(repr((source.name, source.config, budget, token_ids)).encode()).hexdigest()
    found = _resume(partial, task)

    def save(layers: list[Any]) -> None:
        _write(partial, json.dumps({"task": task, "layers": layers}))
        on_progress(f"{len(layers)} of {source.config.num_layers} layers searched.")

    save(found)  # shows at once whether the folder can be written

    from longwatch.engine.patterns.search import PatternSearch  # and torch, once nothing is left to refuse

    layers = PatternSearch(source, token_ids, budget, device).run(found, save)
    _write(output, "[\n" + ",\n".join(map(json.dumps, layers)) + "\n]\n")
    partial.unlink()
    scores = [entry[3] for layer in layers for entry in layer.values()]
    return sum(scores) / len(scores)


def _read_text(file: Path) -> str:
    data = file.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise EngineError(f"{file} is not UTF-8 at byte {error.start:,}: save it as UTF-8.") from None


def _encode(source: ModelSource, text: str, length: int) -> list[int]:
    if (tokenizer := source.load_tokenizer()) is None:
        raise EngineError("This model has no tokenizer: add its tokenizer files to the folder.")
    token_ids = tokenizer.encode(text[: 32 * length])[:length]  # no token is that long on average
    if len(token_ids) < length:
        raise EngineError(f"The text has {len(token_ids):,} tokens, not {length:,}: lower --length or give more text.")
    return token_ids


def _resume(partial: Path, task: str) -> list[Any]:
    if not partial.exists():
        return []
    with suppress(ValueError, KeyError, TypeError):
        saved = json.loads(partial.read_bytes())
        if saved["task"] == task or not saved["layers"]:
            return list(saved["layers"])
    raise EngineError(f"{partial} is from a search with other settings, or damaged: repeat those, or remove it.")


def _write(path: Path, text: str) -> None:
    try:
        write_whole(path, text)
    except OSError as error:
        raise EngineError(f"Cannot write {path}: {cause_and_fix(error, 'choose another --output')}.") from None
