"""The weights of `builtin:tiny`: seeded noise, shaped so that sparse attention has something to find."""

import numpy as np
import torch
from torch import Tensor

from longwatch.engine.models.architecture import ModelConfig


def tiny_weights(config: ModelConfig) -> dict[str, Tensor]:
    rng = np.random.RandomState(0)  # NumPy keeps this generator's stream the same in every release
    hidden, head_dim = config.hidden_size, config.head_dim
    inner = config.experts.intermediate_size or config.intermediate_size

    def matrix(rows: int, columns: int, gain: float = 1.0) -> np.ndarray:
        return rng.standard_normal((rows, columns)) * gain / columns**0.5

    weights = {
        "model.embed_tokens.weight": matrix(config.vocab_size, hidden, hidden**0.5),
        "model.norm.weight": np.ones(hidden),
        "lm_head.weight": matrix(config.vocab_size, hidden, 2.0),
    }
    for layer in range(config.num_layers):
        # Queries and keys share a bias. RoPE turns the two apart with distance, so attention leans to nearby keys.
        shared_bias = np.full(head_dim, 1.3)
        tensors = {
            "input_layernorm.weight": np.ones(hidden),
            "self_attn.q_proj.weight": matrix(config.num_heads * head_dim, hidden),
            "self_attn.q_proj.bias": np.tile(shared_bias, config.num_heads),
            "self_attn.k_proj.weight": matrix(config.num_kv_heads * head_dim, hidden),
            "self_attn.k_proj.bias": np.tile(shared_bias, config.num_kv_heads),
            "self_attn.v_proj.weight": matrix(config.num_kv_heads * head_dim, hidden),
            "self_attn.v_proj.bias": np.zeros(config.num_kv_heads * head_dim),
            "self_attn.o_proj.weight": matrix(hidden, config.num_heads * head_dim),
            "post_attention_layernorm.weight": np.ones(hidden),
        }
        if count := config.experts.count:
            tensors["mlp.gate.weight"] = matrix(count, hidden)
        for mlp in [f"mlp.experts.{number}" for number in range(count)] or ["mlp"]:
            tensors[f"{mlp}.gate_proj.weight"] = matrix(inner, hidden)
            tensors[f"{mlp}.up_proj.weight"] = matrix(inner, hidden)
            tensors[f"{mlp}.down_proj.weight"] = matrix(hidden, inner)
        weights.update({f"model.layers.{layer}.{name}": array for name, array in tensors.items()})
    return {name: torch.from_numpy(array).float() for name, array in weights.items()}
