"""MInference's pattern files: a list with one object a layer, from a head's number to [type, a, b, score]."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from longwatch.engine.errors import EngineError
from longwatch.engine.models.architecture import ModelConfig

KINDS = ("vertical_and_slash", "stream_llm", "block_sparse")
MISSING_HEAD = ("vertical_and_slash", 1000, 6096)
Entry = tuple[Any, int, int]  # type, a, b
# The models for which MInference has published a file, and how its name begins.
_PUBLISHED = {
    r"Llama-3-(\d+B)-Instruct-(Gradient-)?\d+k": r"Llama_3_\1_Instruct_262k",
    r"Llama-3\.1-(8B|70B)-Instruct": r"Llama_3.1_\1_Instruct_128k",
    r"Qwen2\.5-(7B|14B)-Instruct-1M": r"Qwen2.5_\1_Instruct_1M",
    r"(Qwen2|Qwen2\.5)-(7B)-Instruct": r"\1_\2_Instruct_128k",
    r"Qwen2\.5-(32B|72B)-Instruct": r"Qwen2.5_\1_Instruct_128k",
    r"Qwen3-(0\.6B|8B|32B)": r"Qwen3_\1_128k",
    r"Yi-9B-200K": "Yi_9B_200k",
}


def warn_of_generic_budget(model_name: str) -> None:
    found = (match.expand(file) for name, file in _PUBLISHED.items() if (match := re.search(name, model_name, re.I)))
    advice = "a file that `longwatch patterns search` has written for this model"
    if file := next(found, None):
        advice = f"this model's own file, minference/configs/{file}*.json of github.com/microsoft/MInference"
    logging.getLogger(__name__).warning(
        "attn_type='minference' has no pattern_path, so every head gets one generic budget, which may lose answers. "
        "Pass %s.",
        advice,
    )


def read_patterns(path: str | os.PathLike[str], model: ModelConfig) -> list[list[Entry]]:
    """An entry for each of the model's layers and query heads."""
    if not isinstance(path, str | os.PathLike):
        raise EngineError(f"pattern_path must be the path of a JSON file, not {path!r}.")
    try:
        layers = json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise EngineError(f"Cannot read the pattern file {path} ({error.strerror}): check the path.") from None
    except (ValueError, RecursionError) as error:
        raise EngineError(f"The pattern file {path} is not valid JSON ({error}): restore it.") from None
    advice = "use this model's own file, which `longwatch patterns search` can write"
    if not isinstance(layers, list) or not all(isinstance(layer, dict) for layer in layers):
        raise EngineError(f"The pattern file {path} must be a list with one object a layer: {advice}.")
    if len(layers) != model.num_layers:
        raise EngineError(
            f"The pattern file {path} has {len(layers)} layers, but the model has {model.num_layers}: {advice}."
        )
    heads = [str(head) for head in range(model.num_heads)]
    for number, layer in enumerate(layers):
        for head, entry in layer.items():
            if head not in heads:
                raise EngineError(
                    f"The pattern file {path} names head {head[:20]!r} in layer {number}, but the model's heads are "
                    f"0 to {heads[-1]}: {advice}."
                )
            if not _is_entry(entry):
                raise EngineError(
                    f"In the pattern file {path}, head {head} of layer {number} is {json.dumps(entry)[:60]}: make it "
                    f"[type, a, b, score], with whole a and b of at least 0 and a type among {', '.join(KINDS)}."
                )
    return [
        [(kind, int(a), int(b)) for kind, a, b, *_ in (layer.get(head, MISSING_HEAD) for head in heads)]
        for layer in layers
    ]


def _is_entry(entry: object) -> bool:
    return (
        isinstance(entry, list)
        and len(entry) in (3, 4)
        and entry[0] in KINDS
        and all(type(size) in (int, float) and size >= 0 and size % 1 == 0 for size in entry[1:3])
    )
