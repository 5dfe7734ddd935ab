"""The transformer, top to bottom. T is the step's tokens, H the query heads, G the KV heads, D the head size."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from longwatch.engine.errors import EngineError
from longwatch.engine.models.checkpoint import Checkpoint
from longwatch.engine.models.model_source import ModelSource
from longwatch.engine.phases import PhaseClock
from longwatch.kernels.ops import Backend
from longwatch.kernels.weight import Weight

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # (layer, q, k, v) -> [T, H, D]


@dataclass(frozen=True)
class Layer:
    qkv: Weight
    qk_gains: tuple[Tensor, Tensor] | None
    out: Weight
    mlp_gain: Tensor
    gate_up: Weight
    down: Weight
    next_gain: Tensor  # of the next layer's first norm, or the final one: it is fused with this layer's last sum


class Model:
    def __init__(self, source: ModelSource, backend: Backend, dtype: torch.dtype, device: torch.device) -> None:
        self.config, self._backend, self._dtype = source.config, backend, dtype
        checkpoint, shape = Checkpoint(source, device), (self.config.vocab_size, self.config.hidden_size)
        self._embedding = self._head = backend.pack_weight(
            checkpoint.take("model.embed_tokens.weight", *shape), None, dtype
        )
        if "lm_head.weight" in checkpoint or not self.config.tied_embeddings:
            head = backend.pack_weight(checkpoint.take("lm_head.weight", *shape), None, dtype)
            self._head = self._embedding if torch.equal(head.data, self._embedding.data) else head
        self._first_gain = self._load_gain(checkpoint, "model.layers.0.input_layernorm", shape[1])
        self._layers = [self._load_layer(checkpoint, number) for number in range(self.config.num_layers)]
        checkpoint.check_all_taken()
        frequencies, self._rope_gain = _rope_frequencies(source)
        self._frequencies = frequencies.to(device)

    def forward(
        self, token_ids: Tensor, positions: Tensor, wanted: Tensor, attend: Attend, clock: PhaseClock
    ) -> Tensor:
        """The final hidden states of the `wanted` rows."""
        return self.run_layers(*self.prepare(token_ids, positions), wanted, attend, clock)

    def prepare(self, token_ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The embedded tokens, and RoPE's cos and sin."""
        angles = positions.float()[:, None] * self._frequencies  # [T, D/2]
        residual = self._backend.embed(token_ids, self._embedding) * self.config.embedding_multiplier
        return residual, angles.cos() * self._rope_gain, angles.sin() * self._rope_gain

    def run_layers(
        self, residual: Tensor, cos: Tensor, sin: Tensor, wanted: Tensor | None, attend: Attend, clock: PhaseClock
    ) -> Tensor:
        """None wants every row. Compute only through the back end here, or `replay.py` cannot speed decoding up."""
        config, ops, eps = self.config, self._backend, self.config.norm_eps
        x = ops.rms_norm(residual, self._first_gain, eps)
        head_counts = [config.num_heads, config.num_kv_heads, config.num_kv_heads]

        def linear(x: Tensor, weight: Weight) -> Tensor:
            clock.lap("other")
            result = ops.linear(x, weight)
            clock.lap("linear")
            return result

        for number, layer in enumerate(self._layers):
            q, k, v = linear(x, layer.qkv).view(x.shape[0], -1, config.head_dim).split_with_sizes(head_counts, 1)
            if layer.qk_gains:
                q, k = (ops.rms_norm(h, gain, eps) for h, gain in zip((q, k), layer.qk_gains, strict=True))
            ops.rope(q, k, cos, sin)
            x = attend(number, q, k, v).flatten(1)  # [T, H * D]
            del q, k, v  # so that the next layer's can take their memory
            if wanted is not None and layer is self._layers[-1]:  # the other rows were needed only for their K and V
                x, residual = x[wanted], residual[wanted]
                if not len(wanted):
                    return residual
            x = ops.add_rms_norm(residual, linear(x, layer.out), config.residual_multiplier, layer.mlp_gain, eps)
            x = linear(ops.gated_silu(linear(x, layer.gate_up)), layer.down)
            x = ops.add_rms_norm(residual, x, config.residual_multiplier, layer.next_gain, eps)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocabulary]."""
        logits = self._backend.linear(hidden, self._head).float()
        return logits if self.config.logits_divisor == 1 else logits / self.config.logits_divisor

    def _load_layer(self, checkpoint: Checkpoint, number: int) -> Layer:
        config, prefix = self.config, f"model.layers.{number}."
        hidden, inner = config.hidden_size, config.intermediate_size
        q_size, kv_size = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim

        def fused(in_features: int, parts: dict[str, int]) -> Weight:
            weights = [checkpoint.take(f"{prefix}{name}.weight", rows, in_features) for name, rows in parts.items()]
            bias = None
            if any(f"{prefix}{name}.bias" in checkpoint for name in parts):
                bias = torch.cat([checkpoint.take(f"{prefix}{name}.bias", rows) for name, rows in parts.items()])
            return self._backend.pack_weight(torch.cat(weights), bias, self._dtype)

        def head_gain(name: str) -> Tensor:
            return self._load_gain(checkpoint, f"{prefix}self_attn.{name}", config.head_dim)

        gate_up, down = {"mlp.gate_proj": inner, "mlp.up_proj": inner}, {"mlp.down_proj": hidden}
        if f"{prefix}shared_mlp.input_linear.weight" in checkpoint:  # Granite 4's names
            gate_up, down = {"shared_mlp.input_linear": 2 * inner}, {"shared_mlp.output_linear": hidden}
        is_last = number == config.num_layers - 1
        return Layer(
            qkv=fused(hidden, {"self_attn.q_proj": q_size, "self_attn.k_proj": kv_size, "self_attn.v_proj": kv_size}),
            qk_gains=(head_gain("q_norm"), head_gain("k_norm")) if config.has_qk_norm else None,
            out=fused(q_size, {"self_attn.o_proj": hidden}),
            mlp_gain=self._load_gain(checkpoint, f"{prefix}post_attention_layernorm", hidden),
            gate_up=fused(hidden, gate_up),
            down=fused(inner, down),
            next_gain=self._load_gain(
                checkpoint, "model.norm" if is_last else f"model.layers.{number + 1}.input_layernorm", hidden
            ),
        )

    def _load_gain(self, checkpoint: Checkpoint, name: str, size: int) -> Tensor:
        return checkpoint.take(f"{name}.weight", size).to(self._backend.activation_dtype(self._dtype))


def _rope_frequencies(source: ModelSource) -> tuple[Tensor, float]:
    """Radians per position [D/2], and the factor on cos and sin. In float32, as the models were trained."""
    config = source.config
    if config.rope_type == "default":
        return 1 / config.rope_theta ** (torch.arange(0, config.head_dim, 2).float() / config.head_dim), 1.0
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    try:
        return ROPE_INIT_FUNCTIONS[config.rope_type](AutoConfig.from_pretrained(source.folder, trust_remote_code=False))
    except Exception as error:  # transformers' validation has error types of its own
        cause = " ".join(str(error).split())
        raise EngineError(f"The {config.rope_type} RoPE scaling in config.json is not valid ({cause}).") from None
