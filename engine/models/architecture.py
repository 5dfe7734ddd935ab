"""A model's shape, read from its config.json. What the engine cannot compute exactly is refused by name.

The file is read here rather than through transformers so that a refusal comes at once, before any import of torch
or download of weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from longwatch.engine.checks import check_int, check_number
from longwatch.engine.errors import EngineError
from longwatch.engine.models.quantization import Quantization

# Each model type, with transformers' values for the keys that a file may leave out.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072},
    "qwen2": {"sliding_window": 4096, "num_key_value_heads": 32, "max_position_embeddings": 32768},
    "qwen3": {"sliding_window": 4096, "num_key_value_heads": 32, "max_position_embeddings": 32768, "head_dim": 128},
    "granite": {},
    "granitemoehybrid": {"num_local_experts": 8, "shared_intermediate_size": 1024, "layer_types": ["mamba"]},
}
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
MAX_HEAD_DIM = 256


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_length: int
    attention_scale: float
    norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    rope_type: str = "default"
    tied_embeddings: bool = False
    has_qk_norm: bool = False
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_divisor: float = 1.0
    checkpoint_dtype: str = "float32"
    quantization: Quantization = Quantization()  # noqa: RUF009 (it is frozen)


def read_architecture(fields: Mapping[str, Any]) -> ModelConfig:
    family = fields.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        experts = ", with experts," if fields.get("num_local_experts") or fields.get("num_experts") else ""
        raise EngineError(f"The model type {family!r}{experts} is not supported: use one of {', '.join(FAMILIES)}.")
    fields = {"max_position_embeddings": 2048, **FAMILIES[family], **fields}
    rope = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise EngineError(f"rope_scaling in config.json must be an object, not {rope!r}.")

    def size(key: str, default: int | None = None) -> int:
        return check_int(f"{key} in config.json", fields.get(key) or default)

    def number(key: str, default: float) -> float:
        return check_number(f"{key} in config.json", rope.get(key, fields.get(key, default)))

    num_heads, is_granite = size("num_attention_heads"), family.startswith("granite")
    head_dim = size("head_dim", size("hidden_size") // num_heads)
    rope_type = str(rope.get("rope_type", rope.get("type", "default")))
    max_length = size("max_position_embeddings")
    if rope_type == "yarn" and rope.get("factor"):  # such files often keep the length from before the scaling
        max_length = max(max_length, int(number("factor", 1) * number("original_max_position_embeddings", max_length)))
    config = ModelConfig(
        vocab_size=size("vocab_size"),
        hidden_size=size("hidden_size"),
        intermediate_size=size("shared_intermediate_size" if family == "granitemoehybrid" else "intermediate_size"),
        num_layers=size("num_hidden_layers"),
        num_heads=num_heads,
        num_kv_heads=size("num_key_value_heads", num_heads),
        head_dim=head_dim,
        max_length=max_length,
        attention_scale=number("attention_multiplier", 1.0) if is_granite else head_dim**-0.5,
        norm_eps=number("rms_norm_eps", 1e-6),
        rope_theta=number("rope_theta", 10_000.0),
        rope_type=rope_type,
        tied_embeddings=bool(fields.get("tie_word_embeddings")),
        has_qk_norm=family == "qwen3",
        embedding_multiplier=number("embedding_multiplier", 1.0) if is_granite else 1.0,
        residual_multiplier=number("residual_multiplier", 1.0) if is_granite else 1.0,
        logits_divisor=number("logits_scaling", 1.0) if is_granite else 1.0,
        checkpoint_dtype=str(fields.get("dtype") or fields.get("torch_dtype") or "float32"),
    )
    if feature := _unsupported_feature(fields, config, number("partial_rotary_factor", 1.0)):
        raise EngineError(f"This model uses {feature}, which is not supported: choose another model.")
    return config


def _unsupported_feature(fields: Mapping[str, Any], config: ModelConfig, rotary_share: float) -> str | None:
    family = fields["model_type"]
    window = fields.get("sliding_window") if family == "mistral" or fields.get("use_sliding_window") else None
    if window is not None and check_int("sliding_window in config.json", window) < config.max_length:
        return f"a sliding window (sliding_window={window})"
    if fields.get("num_local_experts"):
        return f"experts (num_local_experts={fields['num_local_experts']})"
    for layer_type in fields.get("layer_types") or ():
        if layer_type not in ("attention", "full_attention"):
            return f"{layer_type!r} layers (layer_types)"
    if family == "granitemoehybrid" and fields.get("position_embedding_type") != "rope":
        return f"position_embedding_type={fields.get('position_embedding_type')!r}"
    if fields.get("hidden_act", "silu") not in ("silu", "swish"):
        return f"the activation {fields['hidden_act']!r} (hidden_act)"
    if config.rope_type not in ROPE_TYPES:
        return f"{config.rope_type!r} RoPE scaling (rope_type)"
    if rotary_share != 1:
        return f"partial_rotary_factor={rotary_share}"
    if config.head_dim % 2 or config.head_dim > MAX_HEAD_DIM:
        return f"a head size that is odd or above {MAX_HEAD_DIM} (head_dim={config.head_dim})"
    if config.num_heads % config.num_kv_heads:
        return f"{config.num_heads} query heads over {config.num_kv_heads} KV heads (num_key_value_heads)"
    return None
