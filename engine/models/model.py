"""The transformer, top to bottom. T is the step's tokens, H the query heads, G the KV heads, D the head size."""

from collections.abc import Callable

import torch
from torch import Tensor

from longwatch.engine.errors import EngineError
from longwatch.engine.models.model_source import ModelSource
from longwatch.engine.models.shard import ONE_RANK, Shard
from longwatch.engine.models.weights import Linear, Weights
from longwatch.engine.phases import PhaseClock
from longwatch.kernels.ops import Backend

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # (layer, q, k, v) -> [T, H, D]


class Model:
    def __init__(
        self, source: ModelSource, backend: Backend, dtype: torch.dtype, device: torch.device, shard: Shard = ONE_RANK
    ) -> None:
        self.config, self._backend = source.config, backend
        self._weights = Weights(source, backend, dtype, device, shard)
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
        rows = self._weights.vocab.look_up(token_ids, lambda ids: self._backend.embed(ids, self._weights.embedding))
        residual = rows * self.config.embedding_multiplier
        return residual, angles.cos() * self._rope_gain, angles.sin() * self._rope_gain

    def run_layers(
        self, residual: Tensor, cos: Tensor, sin: Tensor, wanted: Tensor | None, attend: Attend, clock: PhaseClock
    ) -> Tensor:
        """None wants every row. Compute only through the back end here, or `replay.py` cannot speed decoding up."""
        config, ops, eps = self.config, self._backend, self.config.norm_eps
        x = ops.rms_norm(residual, self._weights.first_gain, eps)
        heads, kv, inner, hidden = self._weights.q, self._weights.kv, self._weights.inner, self._weights.hidden
        head_counts = [len(split.own) // config.head_dim for split in (heads, kv, kv)]

        def linear(x: Tensor, weights: Linear) -> Tensor:
            clock.lap("other")
            results = [ops.linear(x, weight) for weight in weights]
            clock.lap("linear")
            return results[0] if len(results) == 1 else torch.cat(results, 1)

        for number, layer in enumerate(self._weights.layers):
            q, k, v = linear(x, layer.qkv).view(x.shape[0], -1, config.head_dim).split_with_sizes(head_counts, 1)
            if layer.qk_gains:
                q, k = (ops.rms_norm(h, gain, eps) for h, gain in zip((q, k), layer.qk_gains, strict=True))
            ops.rope(q, k, cos, sin)
            x = attend(number, q, k, v).flatten(1)  # [T, H * D]
            del q, k, v  # so that the next layer's can take their memory
            if wanted is not None and number == config.num_layers - 1:  # the other rows only had to give K and V
                x, residual = x[wanted], residual[wanted]
                if not len(wanted):
                    return residual
            x = hidden.gather(linear(heads.gather(x), layer.out))
            x = ops.add_rms_norm(residual, x, config.residual_multiplier, layer.mlp_gain, eps)
            x = hidden.gather(linear(inner.gather(ops.gated_silu(linear(x, layer.gate_up))), layer.down))
            x = ops.add_rms_norm(residual, x, config.residual_multiplier, layer.next_gain, eps)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocabulary]."""
        logits = self._weights.vocab.gather(self._backend.linear(hidden, self._weights.head)).float()
        return logits if self.config.logits_divisor == 1 else logits / self.config.logits_divisor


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
