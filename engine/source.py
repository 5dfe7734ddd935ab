"""Finds a model by name, and downloads it if need be. Imports neither torch nor transformers."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from longwatch.engine.checks import check_choice
from longwatch.engine.errors import EngineError
from longwatch.engine.models.architecture import ModelConfig, read_architecture
from longwatch.engine.models.builtin.catalog import BUILTINS
from longwatch.engine.models.model_source import ModelSource
from longwatch.engine.models.quantization import choose_quantization, read_quantization
from longwatch.engine.params import usable_defaults
from longwatch.engine.text.tokenizer import has_tokenizer

_WEIGHTS, _SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
_GENERATION = "generation_config.json"
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_QUANTIZATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


def resolve_model(
    model: str | os.PathLike[str], quantization: str | None = None, load_format: str = "auto"
) -> ModelSource:
    """`model` is a hub name, a folder, or "builtin:NAME". A complete local copy is used without asking the hub."""
    if not isinstance(model, str | os.PathLike) or not (name := os.fspath(model)):
        raise EngineError(f"model must be a hub name, a folder or builtin:NAME, not {model!r}.")
    dummy = check_choice("load_format", load_format, ("auto", "safetensors", "dummy")) == "dummy"
    if name.startswith("builtin:"):
        if name not in BUILTINS:
            raise EngineError(f"Unknown model {name!r}: the built-in ones are {', '.join(BUILTINS)}.")
        source = BUILTINS[name](name)
        config = replace(source.config, quantization=choose_quantization(quantization, source.config.quantization))
        return replace(source, config=config, dummy=dummy)
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return _read_folder(name, Path(path), quantization, dummy)
    if os.path.exists(path) or name.startswith((".", "/", "~")):
        raise EngineError(f"The model {name!r} is not a folder: name the folder that holds config.json.")
    with suppress(EngineError):
        source = _read_folder(name, folder := _snapshot(name, None), quantization, dummy)
        if not (has_tokenizer(folder) and (folder / "tokenizer_config.json").exists()):
            with suppress(EngineError):  # token ids still work offline
                source = _read_folder(name, _snapshot(name, _SMALL_FILES, folder.name), quantization, dummy)
        return source
    # The small files come first, so that an unsupported model is refused before its weights are fetched.
    folder = _snapshot(name, _SMALL_FILES)
    _read_config(folder, quantization)
    if not dummy:
        folder = _snapshot(name, [file.name for file in _weight_files(folder)])
    return _read_folder(name, folder, quantization, dummy)


def read_sampling_defaults(source: ModelSource, choice: str | os.PathLike[str]) -> dict[str, Any]:
    """Fields of `SamplingParams` from generation_config.json. `choice` is "auto", "vllm" for none, or its folder."""
    if choice in ("auto", "vllm"):
        own = source.folder / _GENERATION if choice == "auto" and source.folder else None
        return usable_defaults(_read_json(own)) if own and own.exists() else {}
    if not isinstance(choice, str | os.PathLike) or not (file := Path(choice).expanduser() / _GENERATION).is_file():
        raise EngineError(f'generation_config must be "auto", "vllm" or a folder with {_GENERATION}, not {choice!r}.')
    return usable_defaults(_read_json(file))


def _snapshot(name: str, files: list[str] | None, revision: str | None = None) -> Path:
    """Download these files of a hub model; with None, only look in the local cache."""
    from huggingface_hub import errors, snapshot_download, try_to_load_from_cache

    try:
        if files is not None:
            return Path(snapshot_download(name, revision=revision, allow_patterns=files, ignore_patterns=["*/*"]))
        config = try_to_load_from_cache(name, "config.json")
    except errors.GatedRepoError:
        raise EngineError(
            f"The model {name!r} is gated: accept its terms on huggingface.co and set HF_TOKEN."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise EngineError(
            f"Unknown model {name!r}: it is neither a folder nor a public model on huggingface.co. Check the name."
        ) from None
    except Exception as error:  # the hub client passes on its HTTP library's errors, whose types change with it
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:150]
        raise EngineError(
            f"Cannot download the model {name!r} ({cause}). Check the name and the network, "
            "or use a local folder or builtin:tiny."
        ) from None
    if not isinstance(config, str):
        raise EngineError(f"The model {name!r} has not been downloaded.")
    return Path(config).parent


def _read_config(folder: Path, quantization: str | None) -> ModelConfig:
    fields = _read_json(folder / "config.json")
    stored = fields.get("quantization_config") or fields.get("compression_config") or fields.get("quantization") or {}
    for file, method in _QUANTIZATION_FILES.items():  # older libraries describe their work only there
        if isinstance(stored, dict) and (folder / file).exists():
            stored = {"quant_method": method} | _read_json(folder / file) | stored
    return replace(read_architecture(fields), quantization=choose_quantization(quantization, read_quantization(stored)))


def _read_folder(name: str, folder: Path, quantization: str | None, dummy: bool) -> ModelSource:
    fields = _read_json(folder / "config.json")
    config, files = _read_config(folder, quantization), () if dummy else _weight_files(folder)
    for file in files:
        if not file.is_file():
            raise EngineError(
                f"The model {name!r} lacks {file.name}: weights must be complete and in safetensors format."
            )
    generation = folder / _GENERATION
    eos_token_ids: set[int] = set()
    for settings in (fields, _read_json(generation) if generation.exists() else {}):
        eos = settings.get("eos_token_id")
        eos_token_ids.update(token for token in (eos if isinstance(eos, list) else [eos]) if isinstance(token, int))
    return ModelSource(name, config, frozenset(eos_token_ids), folder, files, dummy=dummy)


def _weight_files(folder: Path) -> tuple[Path, ...]:
    if (folder / _WEIGHTS).exists():
        return (folder / _WEIGHTS,)
    if not (folder / _SHARD_INDEX).exists():
        described = folder / "quantize_config.json"  # AutoGPTQ gives its file a name of its own
        stem = described.exists() and _read_json(described).get("model_file_base_name")
        return (folder / Path(f"{stem or 'model'}.safetensors").name,)
    shards = _read_json(folder / _SHARD_INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(f, str) and f == Path(f).name for f in shards.values()):
        raise EngineError(f"{folder / _SHARD_INDEX} needs a weight_map from tensor names to files of that folder.")
    return tuple(folder / file for file in sorted(set(shards.values())))


def _read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise EngineError(f"Cannot read {path} ({error.strerror}): is this a transformers checkpoint?") from None
    except (ValueError, RecursionError) as error:
        raise EngineError(f"{path} is not valid JSON ({error}): restore or download it again.") from None
    if not isinstance(fields, dict):
        raise EngineError(f"{path} must hold a JSON object: restore or download it again.")
    return fields
