"""How each linear layer is quantised, read from a `quantization_config` before any weight is fetched."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from longwatch.engine.checks import check_choice, check_int
from longwatch.engine.errors import EngineError

WHOLE_ROW = 2**31  # as a group's size
_METHODS = ("gptq", "awq", "compressed-tensors", "fp8", "mxfp4")
_ROUTER = r".*\.(gate|router|router\.layer)$"  # small, and a rounding there would send tokens elsewhere
_CONTAINERS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")


@dataclass(frozen=True)
class Scheme:
    layout: str  # gptq, gptq_v2, awq, int (compressed-tensors' own) or fp8
    bits: int
    group_size: int  # inputs that share a scale
    group_rows: int = 1  # outputs that share it
    symmetric: bool = False  # so that the zeros need not be stored
    act_order: bool = False


@dataclass(frozen=True)
class Quantization:
    method: str = ""  # the checkpoint's; empty if it is an ordinary one
    schemes: tuple[tuple[str, Scheme], ...] = ()  # by a regular expression on the layer's name; the first match counts
    skipped: tuple[str, ...] = ()  # expressions too. Where there are tensors, they tell which layers were skipped

    def scheme(self, layer: str, skip: bool = True) -> Scheme | None:
        if skip and any(re.match(pattern, layer) for pattern in (_ROUTER, *self.skipped)):
            return None
        return next((scheme for pattern, scheme in self.schemes if re.match(pattern, layer)), None)

    def matrix_bytes(self, layer: str, rows: int, columns: int, plain_itemsize: int) -> int:
        if (scheme := self.scheme(layer)) is None:
            return rows * columns * plain_itemsize
        return rows * (columns * scheme.bits // 8 + 6 * -(-columns // scheme.group_size))  # a scale and a zero a group


# 64 is the smallest group at which int4, with its scales and zeros, takes under 0.3 of 16 bits.
ROUNDINGS = {"int4": Scheme("int", 4, 64), "int8": Scheme("int", 8, 64), "fp8": Scheme("fp8", 8, WHOLE_ROW)}


def choose_quantization(name: str | None, stored: Quantization) -> Quantization:
    """`LLM`'s argument either rounds an ordinary checkpoint or, as in vLLM, names what the checkpoint is."""
    names = dict.fromkeys([*ROUNDINGS, *_METHODS, "gptq_marlin", "awq_marlin"])
    if name is None or check_choice("quantization", name, names).removesuffix("_marlin") == stored.method:
        return stored
    if stored.method or name not in ROUNDINGS:
        found = f"already quantised, with {stored.method}" if stored.method else "not quantised"
        fix = "" if stored.method else ", or round the weights with int4, int8 or fp8"
        raise EngineError(f"quantization is {name!r}, but the checkpoint is {found}: leave it out{fix}.")
    return Quantization("", (("", ROUNDINGS[name]),), ("lm_head",))


def read_quantization(fields: Any) -> Quantization:
    if not fields:
        return Quantization()
    try:
        method = _require("quant_method", str(fields.get("quant_method")).lower(), *_METHODS)
        for key in ("is_marlin_format", "rotation", "adapter", "transform_config", "modules_to_convert"):
            _require(key, bool(fields.get(key)), False)
        rules = _compressed_tensors_rules(fields) if method == "compressed-tensors" else _rules(method, fields)
        for pattern in (*dict(rules[0]), *rules[1]):
            re.compile(pattern)
        return Quantization(method, tuple(rules[0]), tuple(rules[1]))
    except EngineError:
        raise
    except (AttributeError, TypeError, ValueError, OverflowError, re.error) as error:
        raise EngineError(f"The model's quantization_config is malformed ({error}): restore it.") from None


def _rules(method: str, fields: Mapping[str, Any]) -> tuple[list[tuple[str, Scheme]], list[str]]:
    if method == "mxfp4":  # only experts are stored so, and they are kept as fp8, which holds each value exactly
        return [(r".*\.experts\.", Scheme("fp8", 8, 32))], []
    dynamic = fields.get("dynamic") or {}  # GPTQModel's: "-:" skips layers, and "+:" overrides their settings
    overrides = [(key.removeprefix("+:"), own) for key, own in dynamic.items() if not key.startswith("-:")]
    names = fields.get("modules_to_not_convert") or fields.get("ignored_layers") or ()
    skipped = [key[2:] for key in dynamic if key.startswith("-:")] + [rf".*\b{re.escape(name)}\b" for name in names]
    overrides.append(("", {}))
    schemes = [(pattern, _scheme(method, {**fields, **own})) for pattern, own in overrides]
    return schemes, skipped if fields.get("lm_head") else [*skipped, "lm_head"]


def _scheme(method: str, fields: Mapping[str, Any]) -> Scheme:
    if method == "fp8":
        _require("fmt", fields.get("fmt", "e4m3"), "e4m3")
        rows, size = map(_group_size, fields.get("weight_block_size") or (128, 128))
        return Scheme("fp8", 8, size, rows)
    layouts, widths = (("gemm",), (4,)) if method == "awq" else (("gptq", "gptq_v2"), (4, 8))
    key = next((key for key in ("checkpoint_format", "format", "version") if fields.get(key)), "format")
    layout = _require(key, (fields.get(key) or layouts[0]).lower(), *layouts)
    _require("pack_dtype", fields.get("pack_dtype") or "int32", "int32")
    _require("backend", "llm-awq" if fields.get("backend") == "llm-awq" else "auto", "auto")
    bits = _require("bits", fields.get("bits", fields.get("w_bit")), *widths)
    size = _group_size(fields.get("group_size", fields.get("q_group_size", 128)))
    return Scheme(layout.replace("gemm", "awq"), bits, size, act_order=bool(fields.get("desc_act")))


def _compressed_tensors_rules(fields: Mapping[str, Any]) -> tuple[list[tuple[str, Scheme]], list[str]]:
    def pattern(target: str) -> str:
        return "" if target == "Linear" else target[3:] if target.startswith("re:") else re.escape(target) + "$"

    _require("sparsity_config", (fields.get("sparsity_config") or {}).get("format", "dense"), "dense")
    schemes: dict[str, Scheme] = {}
    for group in (fields.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            _require("format", group.get("format") or fields.get("format"), *_CONTAINERS)
            _require("strategy", weights.get("strategy") or "group", "tensor", "channel", "group", "block")
            _require("targets", "Embedding" if "Embedding" in group.get("targets") else "Linear", "Linear")
            kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
            layout = "fp8" if _require("type", kind, "int4", "int8", "float8") == "float8" else "int"
            rows, size = map(_group_size, weights.get("block_structure") or (1, weights.get("group_size") or -1))
            flags = bool(weights.get("symmetric", True)), weights.get("actorder") in (True, "group", "dynamic")
            _require("symmetric", flags[0] or layout == "int", True)
            schemes |= dict.fromkeys(group["targets"], Scheme(layout, int(kind[-1]), size, rows, *flags))
    targets = sorted(schemes, key=lambda target: (target == "Linear", target.startswith("re:"), target))
    return [(pattern(target), schemes[target]) for target in targets], list(map(pattern, fields.get("ignore") or ()))


def _group_size(size: object) -> int:
    return WHOLE_ROW if size == -1 else check_int("A group's size in quantization_config", size)


def _require(key: str, value: Any, *supported: object) -> Any:
    if value not in supported:
        raise EngineError(
            f"Quantised weights with {key}={value!r} are not supported, only with {', '.join(map(str, supported))}: "
            "use another checkpoint, or the unquantised one with quantization='int4'."
        )
    return supported[supported.index(value)]
