"""A model's weights, read from its checkpoint and packed for a back end."""

from dataclasses import dataclass

import torch
from torch import Tensor

from longwatch.engine.models.checkpoint import Checkpoint
from longwatch.engine.models.model_source import ModelSource
from longwatch.kernels.ops import Backend
from longwatch.kernels.weight import Matrix, Weight, concatenate

Linear = tuple[Weight, ...]  # side by side; several only where fused layers are quantised differently


@dataclass(frozen=True)
class Layer:
    qkv: Linear
    qk_gains: tuple[Tensor, Tensor] | None
    out: Linear
    mlp_gain: Tensor
    gate_up: Linear
    down: Linear
    next_gain: Tensor  # of the next layer's first norm, or the final one: it is fused with this layer's last sum


class Weights:
    def __init__(self, source: ModelSource, backend: Backend, dtype: torch.dtype, device: torch.device) -> None:
        self._config, self._backend, self._dtype = source.config, backend, dtype
        self._checkpoint = checkpoint = Checkpoint(source, device)
        shape = (self._config.vocab_size, self._config.hidden_size)
        self.embedding = self.head = self._pack(checkpoint.take("model.embed_tokens.weight", *shape))
        if checkpoint.has_matrix("lm_head") or not self._config.tied_embeddings:
            head = self._pack(checkpoint.matrix("lm_head", *shape))
            self.head = self.embedding if torch.equal(head.data, self.embedding.data) else head
        self.first_gain = self._gain("model.layers.0.input_layernorm", shape[1])
        self.layers = [self._layer(number) for number in range(self._config.num_layers)]
        checkpoint.check_all_taken()

    def _layer(self, number: int) -> Layer:
        config, prefix = self._config, f"model.layers.{number}."
        hidden, inner = config.hidden_size, config.intermediate_size
        q_size, kv_size = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim

        def head_gain(name: str) -> Tensor:
            return self._gain(f"{prefix}self_attn.{name}", config.head_dim)

        qkv = {"self_attn.q_proj": q_size, "self_attn.k_proj": kv_size, "self_attn.v_proj": kv_size}
        gate_up, down = {"mlp.gate_proj": inner, "mlp.up_proj": inner}, {"mlp.down_proj": hidden}
        if self._checkpoint.has_matrix(f"{prefix}shared_mlp.input_linear"):  # Granite 4's names
            gate_up, down = {"shared_mlp.input_linear": 2 * inner}, {"shared_mlp.output_linear": hidden}
        is_last = number == config.num_layers - 1
        return Layer(
            qkv=self._linear(prefix, hidden, qkv),
            qk_gains=(head_gain("q_norm"), head_gain("k_norm")) if config.has_qk_norm else None,
            out=self._linear(prefix, q_size, {"self_attn.o_proj": hidden}),
            mlp_gain=self._gain(f"{prefix}post_attention_layernorm", hidden),
            gate_up=self._linear(prefix, hidden, gate_up),
            down=self._linear(prefix, inner, down),
            next_gain=self._gain("model.norm" if is_last else f"model.layers.{number + 1}.input_layernorm", hidden),
        )

    def _linear(self, prefix: str, in_features: int, parts: dict[str, int]) -> Linear:
        """Fuse the layers that `parts` names, each with its number of rows."""
        checkpoint = self._checkpoint
        matrices = concatenate([checkpoint.matrix(prefix + name, rows, in_features) for name, rows in parts.items()])
        if not any(f"{prefix}{name}.bias" in checkpoint for name in parts):
            return tuple(self._pack(matrix) for matrix in matrices)
        bias = torch.cat([checkpoint.take(f"{prefix}{name}.bias", rows) for name, rows in parts.items()])
        return tuple(map(self._pack, matrices, bias.split([len(matrix) for matrix in matrices])))

    def _pack(self, matrix: Matrix, bias: Tensor | None = None) -> Weight:
        return self._backend.pack_weight(matrix, bias, self._dtype)

    def _gain(self, name: str, size: int) -> Tensor:
        return self._checkpoint.take(f"{name}.weight", size).to(self._backend.activation_dtype(self._dtype))
