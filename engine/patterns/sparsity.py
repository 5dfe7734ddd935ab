"""Turns `attn_type`, `sparse_config` and `pattern_path` into the kernels' settings."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from longwatch.engine.checks import check_choice, check_int, check_number
from longwatch.engine.errors import EngineError
from longwatch.engine.patterns.file import read_patterns, warn_of_generic_budget
from longwatch.engine.source import ModelSource
from longwatch.kernels.sparse import HeadPattern, Sparsity

ATTN_TYPES = ("dense", "sparse", "minference", "a_shape", "adaptive")
_THRESHOLD = 0.11
TOP_BLOCKS = 100  # of a block-sparse head. A pattern file does not state it.
_MAX_KEY_BLOCK = 64
_ALL_KEYS = 2**40  # more than any context has, and safe in a tensor
# The keys of `sparse_config`: whole numbers with their least values, and fractions.
_LEAST = {"sinks": 0, "window": 0, "min_length": 0, "tile": 1, "key_block": 1, "probe_stride": 1, "spans": 1}
_FRACTIONS = ("mass", "threshold")
_LEAST_OF_HEADS = {"columns": 0, "diagonals": 0, "top_blocks": 0}


def choose_sparsity(
    attn_type: str, settings: Mapping[str, Any] | None, pattern_path: str | os.PathLike[str] | None, source: ModelSource
) -> Sparsity | None:
    check_choice("attn_type", attn_type, ATTN_TYPES)
    if pattern_path is not None and attn_type != "minference":
        raise EngineError(f"A pattern file is for attn_type='minference', not {attn_type!r}: change one of the two.")
    chosen = _check_settings(settings)
    of_heads = {key: chosen.pop(key) for key in _LEAST_OF_HEADS if key in chosen}
    threshold, tile = chosen.pop("threshold", _THRESHOLD), chosen.get("tile", Sparsity.tile)
    chosen.setdefault("key_block", _largest_divisor(tile, min(_MAX_KEY_BLOCK, tile // 2)))
    chosen.setdefault("probe_stride", _largest_divisor(tile, min(Sparsity.probe_stride, tile // 4)))
    if tile % chosen["key_block"] or tile % chosen["probe_stride"] or chosen["key_block"] > _MAX_KEY_BLOCK:
        raise EngineError(f"key_block (at most {_MAX_KEY_BLOCK}) and probe_stride must divide the tile of {tile}.")
    if attn_type == "dense":
        return None
    # Probing pays from a few windows on, so a smaller window brings the start of sparsity forward with it.
    chosen.setdefault("min_length", min(Sparsity.min_length, 4 * chosen.get("window", Sparsity.window)))
    if attn_type == "a_shape":
        return Sparsity(**{"window": 1024, **chosen, "mass": 0.0})
    if attn_type == "adaptive":
        return Sparsity(**{**chosen, "mass": Sparsity.mass, "threshold": threshold})
    if attn_type == "sparse":
        return Sparsity(**chosen)
    # MInference always keeps the first 30 columns and the nearest 100 diagonals.
    sparsity = Sparsity(**{"sinks": 30, "window": tile + 100, "spans": 16, **chosen})
    return replace(sparsity, heads=_choose_heads(sparsity, of_heads, pattern_path, source))


def _choose_heads(
    sparsity: Sparsity, settings: Mapping[str, int], path: str | os.PathLike[str] | None, source: ModelSource
) -> tuple[tuple[HeadPattern, ...], ...]:
    has_budget = bool(settings.keys() & {"columns", "diagonals"})
    if path is not None and has_budget:
        raise EngineError("The pattern file sets each head's columns and diagonals: take them out of sparse_config.")
    if path is None and source.builtin and not has_budget:
        path = source.builtin.pattern_path
    if path is None:
        if not has_budget and not source.builtin:
            warn_of_generic_budget(source.name)
        unit = min(sparsity.tile, Sparsity.tile) ** 2  # a small tile is for short prompts
        columns, diagonals = settings.get("columns", unit // 32), settings.get("diagonals", unit * 3 // 64)
        head = HeadPattern("vertical_and_slash", columns, diagonals)
        return ((head,) * source.config.num_heads,) * source.config.num_layers
    block_sparse = HeadPattern("block_sparse", settings.get("top_blocks", TOP_BLOCKS))
    return tuple(
        tuple(block_sparse if entry[0] == "block_sparse" else HeadPattern(*entry) for entry in layer)
        for layer in read_patterns(path, source.config)
    )


def _check_settings(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(settings, Mapping | None):
        raise EngineError(f"sparse_config must be a dict such as {{'mass': 0.9}}, not {settings!r}.")
    least, chosen = dict.fromkeys(_FRACTIONS, 0) | _LEAST | _LEAST_OF_HEADS, {}
    for key, value in (settings or {}).items():
        name = f"sparse_config[{check_choice('A key of sparse_config', key, least)!r}]"
        chosen[key] = check_number(name, value, 0, 1) if key in _FRACTIONS else check_int(name, value, least[key])
        if key in ("sinks", "window"):
            chosen[key] = min(chosen[key], _ALL_KEYS)
    return chosen


def _largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, max(limit, 1) + 1) if number % divisor == 0)
