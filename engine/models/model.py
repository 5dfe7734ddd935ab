"""The transformer, top to bottom. T is the step's tokens, H the query heads, G the KV heads, D the head size.

R is the part of a head that RoPE turns.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from longwatch.engine.errors import EngineError
from longwatch.engine.models.architecture import Rope
from longwatch.engine.models.model_source import ModelSource
from longwatch.engine.models.shard import ONE_RANK, Shard
from longwatch.engine.models.weights import Layer, Linear, Weights
from longwatch.engine.phases import PhaseClock
from longwatch.kernels.fp8 import key_centres
from longwatch.kernels.ops import Backend
from longwatch.kernels.weight import Weight

Attend = Callable[[int, Tensor, Tensor, Tensor, Tensor | None], Tensor]  # (layer, q, k, v, sinks) -> [T, H, D]
Product = Callable[[Tensor, Weight], Tensor]


class Model:
    def __init__(
        self, source: ModelSource, backend: Backend, dtype: torch.dtype, device: torch.device, shard: Shard = ONE_RANK
    ) -> None:
        self.config, self.backend = source.config, backend
        self._weights = Weights(source, backend, dtype, device, shard)
        self._ropes = {rope: _rope_frequencies(source, rope, device) for rope in self.config.ropes if rope}
        self.routing_counts = torch.zeros(2, dtype=torch.int64, device=device)  # see `Backend.route`
        self._key_centres: list[Tensor | None] = [None] * self.config.num_layers

    def centre_keys(self) -> None:
        """For an fp8 cache. A sink's logit would not move with the keys', and a norm hides their bias."""
        config, layers = self.config, self._weights.layers
        biases = [[w.bias[: w.out_features] for w in layer.qkv if w.bias is not None] for layer in layers]
        if all(biases) and len(self._ropes) == 1 and not (config.has_sinks or config.has_qk_norm):
            start, width = len(self._weights.q.own), len(self._weights.kv.own)
            own = torch.stack([torch.cat(parts)[start : start + width].view(-1, config.head_dim) for parts in biases])
            self._key_centres = key_centres(own, next(iter(self._ropes.values()))[0], config.max_length)

    def forward(
        self, token_ids: Tensor, positions: Tensor, wanted: Tensor, attend: Attend, clock: PhaseClock
    ) -> Tensor:
        """The final hidden states of the `wanted` rows."""
        return self.run_layers(self.prepare(token_ids, positions), wanted, attend, clock)

    def prepare(self, token_ids: Tensor, positions: Tensor) -> list[Tensor]:
        """The embedded tokens, and then cos and sin [2, T, R/2] for each kind of RoPE."""
        rows = self._weights.vocab.look_up(token_ids, lambda ids: self.backend.embed(ids, self._weights.embedding))
        inputs = [_scaled(rows, self.config.embedding_multiplier)]
        for frequencies, gain in self._ropes.values():
            angles = torch.outer(positions.float(), frequencies)
            inputs.append(_scaled(torch.stack([angles.cos(), angles.sin()]), gain))
        return inputs

    def run_layers(self, inputs: Sequence[Tensor], wanted: Tensor | None, attend: Attend, clock: PhaseClock) -> Tensor:
        """None wants every row. Compute only through the back end here, or `replay.py` cannot speed decoding up."""
        config, ops, eps = self.config, self.backend, self.config.norm_eps
        residual, *tables = inputs
        cos_sin = {rope: (table[0], table[1]) for rope, table in zip(self._ropes, tables, strict=True)}
        gate: Callable[[Tensor], Tensor] = ops.gated_gelu if config.has_gelu else ops.gated_silu
        if clamp := config.experts.clamped_gate:
            gate = partial(ops.gated_clamped, alpha=clamp[0], limit=clamp[1])
        x = ops.rms_norm(residual, self._weights.first_gain, eps)
        heads, kv, inner, hidden = self._weights.q, self._weights.kv, self._weights.inner, self._weights.hidden
        head_counts = [len(split.own) // config.head_dim for split in (heads, kv, kv)]

        def linear(x: Tensor, weights: Linear, product: Product = ops.linear, phase: str = "linear") -> Tensor:
            clock.lap("other")
            results = [product(x, weight) for weight in weights]
            clock.lap(phase)
            return results[0] if len(results) == 1 else torch.cat(results, 1)

        def gated(x: Tensor, weights: Linear) -> Tensor:
            if len(weights) > 1:
                return gate(linear(x, weights))
            return linear(x, weights, partial(ops.gated_linear, gate=gate))

        def feed_forward(x: Tensor, layer: Layer) -> Tensor:
            dense = linear(inner.gather(gated(x, layer.mlp.gate_up)), layer.mlp.down) if layer.mlp else None
            if not layer.experts:
                assert dense is not None
                return dense
            router, experts = layer.experts
            logits = linear(x, router)
            routing = ops.route(logits, config.experts.per_token, config.experts.normalises, self.routing_counts)
            clock.lap("experts")
            x = gate(linear(x, experts.gate_up, partial(ops.grouped_linear, routing=routing, by_token=True), "experts"))
            x = self._weights.expert_inner.gather(x)  # a row for each token with each of its experts
            x = linear(x, experts.down, partial(ops.grouped_linear, routing=routing, by_token=False), "experts")
            x = ops.mix_experts(x, routing, dense)
            clock.lap("experts")
            return x

        def add_and_norm(x: Tensor, post_gain: Tensor | None, next_gain: Tensor) -> Tensor:
            x = x if post_gain is None else ops.rms_norm(x, post_gain, eps)
            return ops.add_rms_norm(residual, x, config.residual_multiplier, next_gain, eps)

        for number, (layer, rope) in enumerate(zip(self._weights.layers, config.ropes, strict=True)):
            q, k, v = linear(x, layer.qkv).view(x.shape[0], -1, config.head_dim).split_with_sizes(head_counts, 1)
            if layer.qk_gains:
                q, k = (ops.rms_norm(h, gain, eps) for h, gain in zip((q, k), layer.qk_gains, strict=True))
            if rope:
                ops.rope(q, k, *cos_sin[rope])
            if (centre := self._key_centres[number]) is not None:
                ops.centre_keys(k, centre)
            x = attend(number, q, k, v, layer.sinks).flatten(1)  # [T, H * D]
            del q, k, v  # so that the next layer's can take their memory
            if wanted is not None and number == config.num_layers - 1:  # the other rows only had to give K and V
                x, residual = x[wanted], residual[wanted]
                if not len(wanted):
                    return residual
            x = hidden.gather(linear(heads.gather(x), layer.out))
            x = add_and_norm(x, layer.out_gain, layer.mlp_gain)
            x = add_and_norm(hidden.gather(feed_forward(x, layer)), layer.down_gain, layer.next_gain)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocabulary]."""
        logits = self._weights.vocab.gather(self.backend.linear(hidden, self._weights.head)).float()
        if cap := self.config.logits_cap:
            logits = torch.tanh(logits / cap) * cap
        return logits if self.config.logits_divisor == 1 else logits / self.config.logits_divisor


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _rope_frequencies(source: ModelSource, rope: Rope, device: torch.device) -> tuple[Tensor, float]:
    """Radians per position [R/2], and the factor on cos and sin. In float32, as the models were trained."""
    if rope.type == "default":
        size = int(source.config.head_dim * rope.share)
        return (1 / rope.theta ** (torch.arange(0, size, 2).float() / size)).to(device), 1.0
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    try:
        config = AutoConfig.from_pretrained(source.folder, trust_remote_code=False).get_text_config()
        frequencies, gain = ROPE_INIT_FUNCTIONS[rope.type](config, layer_type=rope.layer_type)
    except Exception as error:  # transformers' validation has error types of its own
        cause = " ".join(str(error).split())
        raise EngineError(f"The {rope.type} RoPE scaling in config.json is not valid ({cause}).") from None
    return frequencies.to(device), gain
