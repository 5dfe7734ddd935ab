"""`longwatch patterns search`: writes a pattern file for `attn_type="minference"`."""

import hashlib
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from longwatch.engine.errors import EngineError

if TYPE_CHECKING:
    from longwatch.engine.source import ModelSource

patterns = Typer(help="Pattern files for the minference attention type.", rich_markup_mode=None)
_DEFAULT_LENGTH = 32_768
_MIN_LENGTH = 2304  # the dense beginning, the queries that judge, and the dense last tile


@patterns.command()
def search(
    model: Annotated[str, Argument(metavar="MODEL", help="A hub name, a folder or builtin:NAME.")],
    output: Annotated[Path, Option(metavar="FILE", help="The pattern file to write. It must not exist.")],
    length: Annotated[
        int | None, Option(metavar="N", help="The prompt's tokens. By default 32,768, or the model's most if less.")
    ] = None,
    budget: Annotated[int, Option(metavar="N", min=256, help="The keys that a query may attend to.")] = 2048,
    prompt_file: Annotated[
        Path | None, Option(metavar="FILE", help="UTF-8 text like your prompts. By default, English prose.")
    ] = None,
    device: Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda or cuda:N.")] = "auto",
) -> None:
    """Choose each head's pattern on one long prompt. Run the same command again to resume."""
    from longwatch.engine.source import resolve_model

    if output.exists():
        raise EngineError(f"{output} exists: remove it, or choose another --output.")
    source = resolve_model(model)
    length = min(_DEFAULT_LENGTH, source.max_length) if length is None else length
    if not max(_MIN_LENGTH, 2 * budget) <= length <= source.max_length:
        raise EngineError(
            f"--length must be at least {_MIN_LENGTH:,} and twice --budget, and at most the model's "
            f"{source.max_length:,}, but it is {length:,} with a budget of {budget:,}: change one of the two."
        )
    token_ids = _prompt(source, length, prompt_file)
    partial = output.with_name(output.name + ".partial")
    task = hashlib.sha256(repr((source.name, source.config, budget, token_ids)).encode()).hexdigest()
    found = _resume(partial, task)

    def save(layers: list[Any]) -> None:
        _write(partial, json.dumps({"task": task, "layers": layers}))
        print(f"{len(layers)} of {source.config.num_layers} layers searched.", file=sys.stderr)

    save(found)  # shows at once whether the folder can be written

    from longwatch.engine.patterns.search import PatternSearch

    layers = PatternSearch(source, token_ids, budget, device).run(found, save)
    _write(output, "[\n" + ",\n".join(map(json.dumps, layers)) + "\n]\n")
    partial.unlink()
    scores = [entry[3] for layer in layers for entry in layer.values()]
    print(f"Wrote {output}. Its heads keep {sum(scores) / len(scores):.1%} of the attention.", file=sys.stderr)


def _prompt(source: "ModelSource", length: int, file: Path | None) -> list[int]:
    from longwatch.benchmarks.prose import prose
    from longwatch.engine.lookup_task import plant_needle
    from longwatch.engine.text.tokenizer import load_tokenizer

    if source.name == "builtin:lookup" and file is None:
        return plant_needle(length, 50, 0).token_ids
    try:
        data = file.read_bytes() if file else prose().encode()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise EngineError(f"{file} is not UTF-8 at byte {error.start:,}: save it as UTF-8.") from None
    if (tokenizer := load_tokenizer(source)) is None:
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
    """Whole or not at all."""
    draft = path.with_name(path.name + ".draft")
    try:
        draft.write_text(text)
        draft.replace(path)
    except OSError as error:
        raise EngineError(f"Cannot write {path} ({error.strerror}): choose another --output.") from None
