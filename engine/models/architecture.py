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

_MISTRAL = {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768}
_QWEN |= {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
# Each model type, with transformers' values for the keys that a file may leave out. Of the keys about windows, experts
# and layers without RoPE, a type heeds only those that it has here.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "mixtral": _MISTRAL | _EXPERTS | {"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_moe": {"num_key_value_heads": 4, "max_position_embeddings": 32768, "use_sliding_window": False}
    | {"sliding_window": 4096, "num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"norm_topk_prob": False, "decoder_sparse_step": 1, "mlp_only_layers": None},
    "granite": {},
    "granitemoe": _EXPERTS,
    "granitemoeshared": _EXPERTS | {"shared_intermediate_size": 0},
    "granitemoehybrid": {"shared_intermediate_size": 1024, "layer_types": ["mamba"], "position_embedding_type": None}
    | _EXPERTS,
    "gemma3_text": {"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
    | {"max_position_embeddings": 131072, "tie_word_embeddings": True, "hidden_activation": "gelu_pytorch_tanh"}
    | {"sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
    "smollm3": {"num_key_value_heads": 4, "max_position_embeddings": 32768, "tie_word_embeddings": True}
    | {"use_sliding_window": False, "sliding_window": None, "rope_theta": 2e6, "no_rope_layer_interval": 4},
    "gpt_oss": {"num_local_experts": 128, "num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072}
    | {"sliding_window": 128, "sliding_window_pattern": 2, "rope_theta": 150_000.0, "rms_norm_eps": 1e-5}
    | {"num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7.0}
    | {"rope_parameters": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}},
}
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
MAX_HEAD_DIM = 256
# What gives away why another model type cannot run.
_FOREIGN_KEYS = {"kv_lora_rank": "latent attention (MLA)", "linear_num_key_heads": "linear attention"}


@dataclass(frozen=True)
class Rope:
    theta: float = 10_000.0
    type: str = "default"
    share: float = 1.0  # of a head that it turns
    layer_type: str | None = None  # where transformers keeps a RoPE for each kind of layer


@dataclass(frozen=True)
class Experts:
    layers: tuple[int, ...] = ()
    count: int = 0  # in each of those
    per_token: int = 0
    intermediate_size: int = 0
    normalises: bool = True  # a token's shares add up to 1
    beside_mlp: bool = False  # those layers keep an MLP that all tokens share
    clamped_gate: tuple[float, float] | None = None  # gpt-oss's alpha and limit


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
    ropes: tuple[Rope | None, ...]  # each layer's
    window: int | None = None  # the keys that a query sees in the windowed layers, its own included
    windowed_layers: tuple[int, ...] = ()
    norm_eps: float = 1e-6
    tied_embeddings: bool = False
    has_qk_norm: bool = False
    has_sinks: bool = False
    has_gelu: bool = False
    has_post_norms: bool = False
    gains_less_one: bool = False  # as the checkpoint stores them
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_divisor: float = 1.0
    logits_cap: float | None = None
    checkpoint_dtype: str = "float32"
    quantization: Quantization = Quantization()  # noqa: RUF009 (it is frozen)
    experts: Experts = Experts()
    length_note: str = ""  # why `max_length` is less than config.json says

    def has_mlp(self, layer: int) -> bool:
        return self.experts.beside_mlp or layer not in self.experts.layers

    def mlp_size(self, num_experts: float) -> float:
        """The intermediate features of a layer's MLP and of so many of its experts, as a mean over the layers."""
        dense = self.intermediate_size * sum(map(self.has_mlp, range(self.num_layers)))
        return (dense + len(self.experts.layers) * num_experts * self.experts.intermediate_size) / self.num_layers


def read_architecture(fields: Mapping[str, Any]) -> ModelConfig:
    if fields.get("model_type") == "gemma3":  # the text model alone
        fields = {**fields, **_read_object(fields, "text_config"), "model_type": "gemma3_text"}
    family = fields.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        cause = next((f", with {name}," for key, name in _FOREIGN_KEYS.items() if fields.get(key)), "")
        raise EngineError(f"The model type {family!r}{cause} is not supported: use one of {', '.join(FAMILIES)}.")
    alias = {"num_local_experts": fields["num_experts"]} if "num_experts" in fields else {}
    fields = {"max_position_embeddings": 2048, **FAMILIES[family], **alias, **fields}
    rope = _read_object(fields, "rope_scaling") or _read_object(fields, "rope_parameters")

    def size(key: str, default: int | None = None) -> int:
        return check_int(f"{key} in config.json", fields.get(key) or default)

    def number(key: str, default: float) -> float:
        return check_number(f"{key} in config.json", rope.get(key, fields.get(key, default)))

    num_heads, is_granite = size("num_attention_heads"), family.startswith("granite")
    head_dim = size("head_dim", size("hidden_size") // num_heads)
    is_gemma, max_length = family == "gemma3_text", size("max_position_embeddings")
    windowed, without_rope = _read_layer_kinds(fields, size("num_hidden_layers"))
    ropes = tuple(
        None if number in without_rope else _read_rope(fields, number in windowed)
        for number in range(size("num_hidden_layers"))
    )
    # Such files often keep the length from before the scaling. Gemma's do not.
    if rope.get("rope_type", rope.get("type")) in ("linear", "yarn") and rope.get("factor") and not is_gemma:
        max_length = max(max_length, int(number("factor", 1) * number("original_max_position_embeddings", max_length)))
    chunks, note = _read_object(fields, "dual_chunk_attention_config"), ""
    plain = check_int("chunk_size in config.json", chunks.get("chunk_size")) if chunks else max_length
    if plain < max_length:  # within its first chunk_size tokens it is ordinary attention
        max_length, note = plain, " (longer contexts need dual chunk attention, which is not supported)"
    scale = (size("query_pre_attn_scalar") if is_gemma else head_dim) ** -0.5
    multiplier = size("hidden_size") ** 0.5 if is_gemma else 1.0
    experts = _read_experts(fields, size("num_hidden_layers"))
    config = ModelConfig(
        vocab_size=size("vocab_size"),
        hidden_size=size("hidden_size"),
        intermediate_size=size("shared_intermediate_size" if experts.beside_mlp else "intermediate_size"),
        num_layers=size("num_hidden_layers"),
        num_heads=num_heads,
        num_kv_heads=size("num_key_value_heads", num_heads),
        head_dim=head_dim,
        max_length=max_length,
        attention_scale=number("attention_multiplier", 1.0) if is_granite else scale,
        norm_eps=number("rms_norm_eps", 1e-6),
        ropes=ropes,
        window=size("sliding_window") if windowed else None,
        windowed_layers=windowed,
        tied_embeddings=bool(fields.get("tie_word_embeddings")),
        has_qk_norm=family in ("qwen3", "qwen3_moe", "gemma3_text"),
        has_sinks=family == "gpt_oss",
        has_gelu=_activation(fields) == "gelu_pytorch_tanh",
        has_post_norms=is_gemma,
        gains_less_one=is_gemma,
        embedding_multiplier=number("embedding_multiplier", 1.0) if is_granite else multiplier,
        residual_multiplier=number("residual_multiplier", 1.0) if is_granite else 1.0,
        logits_divisor=number("logits_scaling", 1.0) if is_granite else 1.0,
        logits_cap=number("final_logit_softcapping", 0) if is_gemma and fields.get("final_logit_softcapping") else None,
        checkpoint_dtype=str(fields.get("dtype") or fields.get("torch_dtype") or "float32"),
        experts=experts,
        length_note=note,
    )
    if feature := _unsupported_feature(fields, config):
        raise EngineError(f"This model uses {feature}, which is not supported: choose another model.")
    return config


def _read_layer_kinds(fields: Mapping[str, Any], num_layers: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The layers with a sliding window, and those without RoPE."""
    own, layers = {key: fields[key] for key in FAMILIES[fields["model_type"]]}, range(num_layers)

    def last_of_every(key: str) -> list[int]:
        return list(layers[check_int(f"{key} in config.json", own[key]) - 1 :: own[key]])

    def listed(key: str, value: object) -> list[int]:
        if not isinstance(fields[key], list) or len(fields[key]) < num_layers:
            raise EngineError(f"{key} in config.json must be a list with an item for each of the {num_layers} layers.")
        return [number for number in layers if fields[key][number] == value]

    without_rope = list(layers) if own.get("position_embedding_type", "rope") != "rope" else []
    if "no_rope_layer_interval" in own:  # despite its name, no_rope_layers has a 1 for each layer that has RoPE
        has_list = fields.get("no_rope_layers")
        without_rope = listed("no_rope_layers", 0) if has_list else last_of_every("no_rope_layer_interval")
    if "sliding_window" in own and fields.get("layer_types"):
        windowed = listed("layer_types", "sliding_attention")
    elif own.get("sliding_window") is None or not own.get("use_sliding_window", True):
        windowed = []
    elif "sliding_window_pattern" in own:
        windowed = sorted(set(layers) - set(last_of_every("sliding_window_pattern")))
    elif "no_rope_layer_interval" in own:
        windowed = without_rope
    else:
        windowed = list(layers[check_int("max_window_layers in config.json", own.get("max_window_layers", 0), 0) :])
    return tuple(windowed), tuple(without_rope)


def _read_experts(fields: Mapping[str, Any], num_layers: int) -> Experts:
    own = {key: fields[key] for key in FAMILIES[fields["model_type"]]}
    beside_mlp = bool(own.get("shared_intermediate_size"))
    if not own.get("num_local_experts"):
        return Experts(beside_mlp=beside_mlp)

    def size(key: str) -> int:
        return check_int(f"{key} in config.json", fields.get(key))

    count, per_token = size("num_local_experts"), size("num_experts_per_tok")
    if per_token > count:
        raise EngineError(f"num_experts_per_tok in config.json is {per_token}, but there are only {count} experts.")
    if not isinstance(dense := own.get("mlp_only_layers") or [], list):
        raise EngineError(f"mlp_only_layers in config.json must be a list of layers' numbers, not {dense!r}.")
    step = size("decoder_sparse_step") if "decoder_sparse_step" in own else 1
    layers = tuple(number for number in range(step - 1, num_layers, step) if number not in dense)
    inner = size("moe_intermediate_size" if "moe_intermediate_size" in own else "intermediate_size")
    gate = [check_number(f"{key} in config.json", own[key], 0.001) for key in own if key.startswith("swiglu_")]
    normalises = bool(own.get("norm_topk_prob", True))
    return Experts(layers, count, per_token, inner, normalises, beside_mlp, (gate[0], gate[1]) if gate else None)


def _read_rope(fields: Mapping[str, Any], is_windowed: bool) -> Rope:
    scaling, parameters = _read_object(fields, "rope_scaling"), _read_object(fields, "rope_parameters")
    own, layer_type = scaling or parameters, None
    if fields["model_type"] == "gemma3_text":  # older files have only the keys outside rope_parameters
        layer_type = "sliding_attention" if is_windowed else "full_attention"
        own = _read_object(parameters, layer_type)
        own = {"rope_theta": fields["rope_local_base_freq"]} | own if is_windowed else own | scaling
    values = {"rope_theta": 10_000.0, "partial_rotary_factor": 1.0, **fields, **own}
    theta = check_number("rope_theta in config.json", values["rope_theta"])
    share = check_number("partial_rotary_factor in config.json", values["partial_rotary_factor"], 0, 1)
    return Rope(theta, str(own.get("rope_type", own.get("type", "default"))), share, layer_type)


def _read_object(fields: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := fields.get(key) or {}, dict):
        raise EngineError(f"{key} in config.json must be an object, not {value!r}.")
    return value


def _activation(fields: Mapping[str, Any]) -> object:
    return fields.get("hidden_activation" if fields["model_type"] == "gemma3_text" else "hidden_act", "silu")


def _unsupported_feature(fields: Mapping[str, Any], config: ModelConfig) -> str | None:
    if fields.get("num_local_experts") and not config.experts.count:
        return f"experts in a {fields['model_type']!r} model (num_local_experts)"
    for layer_type in fields.get("layer_types") or ():
        if layer_type not in ("attention", "full_attention", *["sliding_attention"] * bool(config.window)):
            return f"{layer_type!r} layers (layer_types)"
    for key in ("attn_logit_softcapping", "use_bidirectional_attention"):
        if fields.get(key):
            return f"{key}={fields[key]}"
    if _activation(fields) not in ("silu", "swish", "gelu_pytorch_tanh"):
        return f"the activation {_activation(fields)!r} (hidden_act)"
    for rope in filter(None, config.ropes):
        if rope.type not in ROPE_TYPES:
            return f"{rope.type!r} RoPE scaling (rope_type)"
        if rope.share < 1 and int(config.head_dim * rope.share) not in range(2, config.head_dim, 2):
            return f"RoPE on an odd or empty part of a head (partial_rotary_factor={rope.share})"
    if config.head_dim % 2 or config.head_dim > MAX_HEAD_DIM:
        return f"a head size that is odd or above {MAX_HEAD_DIM} (head_dim={config.head_dim})"
    if config.num_heads % config.num_kv_heads:
        return f"{config.num_heads} query heads over {config.num_kv_heads} KV heads (num_key_value_heads)"
    return None
