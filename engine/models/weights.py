"""A model's weights, read from its checkpoint and packed for a back end."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from longwatch.engine.errors import EngineError
from longwatch.engine.models.checkpoint import Checkpoint, DummyCheckpoint
from longwatch.engine.models.model_source import ModelSource
from longwatch.engine.models.shard import ONE_RANK, Shard, Split
from longwatch.kernels.ops import Backend
from longwatch.kernels.weight import Matrix, Weight, concatenate, stack

Linear = tuple[Weight, ...]  # side by side; several only where fused layers are quantised differently
# An MLP's names: the gate and up, or one for both, and then down.
_MLP, _SHARED_MLP = ["gate_proj", "up_proj", "down_proj"], ["shared_mlp.input_linear", "shared_mlp.output_linear"]
_STACKS = ["experts.gate_up_proj", "experts.down_proj"], ["input_linear", "output_linear"]
_ROUTERS = [f"{block}.{name}" for block in ("mlp", "block_sparse_moe") for name in ("gate", "router", "router.layer")]


@dataclass(frozen=True)
class Mlp:
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Layer:
    qkv: Linear
    qk_gains: tuple[Tensor, Tensor] | None
    sinks: Tensor | None  # float32 [H]
    out: Linear
    out_gain: Tensor | None  # Gemma normalises both results before it adds them
    mlp_gain: Tensor
    mlp: Mlp | None
    experts: tuple[Linear, Mlp] | None  # the router, and stacks of the experts' weights
    down_gain: Tensor | None
    next_gain: Tensor  # of the next layer's first norm, or the final one: it is fused with this layer's last sum


class Weights:
    def __init__(
        self, source: ModelSource, backend: Backend, dtype: torch.dtype, device: torch.device, shard: Shard
    ) -> None:
        self._config, self._backend, self._dtype = source.config, backend, dtype
        self._checkpoint = checkpoint = (DummyCheckpoint if source.dummy else Checkpoint)(source, device)
        shape = (self._config.vocab_size, self._config.hidden_size)
        # The output features that this rank computes, of each kind of matrix.
        self.vocab, self.hidden, self.inner = map(shard.split, (*shape, self._config.intermediate_size))
        self.q, self.kv = shard.split_heads(self._config, self._config.head_dim)
        self.expert_inner = shard.split(self._config.experts.intermediate_size)
        self._heads, _ = shard.split_heads(self._config)
        name = "model.embed_tokens.weight"
        if self._config.tied_embeddings and name not in checkpoint and "lm_head.weight" in checkpoint:
            name = "lm_head.weight"  # a file may keep either of two tied tensors
        self.embedding = self.head = self._pack(self.vocab.take(checkpoint.take(name, *shape)))
        if checkpoint.has_matrix("lm_head") or not self._config.tied_embeddings:
            head = self._pack(self.vocab.take(checkpoint.matrix("lm_head", *shape)))
            self.head = self.embedding if not source.dummy and torch.equal(head.data, self.embedding.data) else head
        self.first_gain = self._gain("model.layers.0.input_layernorm", shape[1])
        self.layers = [self._layer(number) for number in range(self._config.num_layers)]
        checkpoint.check_all_taken(log=shard.rank == 0)

    def _layer(self, number: int) -> Layer:
        config, prefix, hidden = self._config, f"model.layers.{number}.", self.hidden

        def gain(name: str) -> Tensor:
            return self._gain(prefix + name, config.hidden_size)

        def head_gain(name: str) -> Tensor:
            return self._gain(f"{prefix}self_attn.{name}", config.head_dim)

        qkv = {"self_attn.q_proj": [self.q], "self_attn.k_proj": [self.kv], "self_attn.v_proj": [self.kv]}
        is_shared = self._checkpoint.has_matrix(f"{prefix}shared_mlp.input_linear")
        mlp_names = _SHARED_MLP if is_shared else [f"mlp.{name}" for name in _MLP]
        sinks = self._checkpoint.take(f"{prefix}self_attn.sinks", config.num_heads) if config.has_sinks else None
        is_last = number == config.num_layers - 1
        return Layer(
            qkv=self._linear(prefix, hidden, qkv),
            qk_gains=(head_gain("q_norm"), head_gain("k_norm")) if config.has_qk_norm else None,
            sinks=None if sinks is None else self._heads.take(sinks).float(),
            out=self._linear(prefix, self.q, {"self_attn.o_proj": [hidden]}),
            out_gain=gain("post_attention_layernorm") if config.has_post_norms else None,
            mlp_gain=gain("pre_feedforward_layernorm" if config.has_post_norms else "post_attention_layernorm"),
            mlp=self._mlp(prefix, self.inner, mlp_names) if config.has_mlp(number) else None,
            experts=self._experts(prefix) if number in config.experts.layers else None,
            down_gain=gain("post_feedforward_layernorm") if config.has_post_norms else None,
            next_gain=self._gain(
                "model.norm" if is_last else f"model.layers.{number + 1}.input_layernorm", config.hidden_size
            ),
        )

    def _mlp(self, prefix: str, inner: Split, names: list[str]) -> Mlp:
        *gate_up, down = names
        parts = {name: [inner] * (2 // len(gate_up)) for name in gate_up}
        return Mlp(self._linear(prefix, self.hidden, parts), self._linear(prefix, inner, {down: [self.hidden]}))

    def _experts(self, prefix: str) -> tuple[Linear, Mlp]:
        """Every rank has the whole router, and its share of each expert."""
        checkpoint, count = self._checkpoint, self._config.experts.count
        router = next((name for name in _ROUTERS if checkpoint.has_matrix(prefix + name)), _ROUTERS[0])
        block = f"{prefix}{router.partition('.')[0]}."
        own = ["w1", "w3", "w2"] if checkpoint.has_matrix(f"{block}experts.0.w1") else _MLP
        stacks = [f"{name}.{{}}" for pair in _STACKS for name in pair if checkpoint.unstack(block + name)]
        names = stacks if len(stacks) == 2 else [f"experts.{{}}.{name}" for name in own]
        each = [self._mlp(block, self.expert_inner, [name.format(n) for name in names]) for n in range(count)]
        try:
            gate_up = tuple(map(stack, zip(*(one.gate_up for one in each), strict=True)))
            down = tuple(map(stack, zip(*(one.down for one in each), strict=True)))
        except ValueError:
            raise EngineError(
                f"The experts of {block[:-1]} are not all quantised alike: use another checkpoint."
            ) from None
        return self._linear(prefix, self.hidden, {router: [ONE_RANK.split(count)]}), Mlp(gate_up, down)

    def _linear(self, prefix: str, inputs: Split, parts: dict[str, list[Split]]) -> Linear:
        """Fuse this rank's rows of the layers that `parts` names. Each holds one or more kinds of outputs."""
        checkpoint, has_bias = self._checkpoint, any(f"{prefix}{name}.bias" in self._checkpoint for name in parts)
        pieces: list[Matrix] = []
        biases: list[Tensor] = []
        for name, splits in parts.items():
            num_rows = sum(split.total for split in splits)
            pieces += _own_rows(checkpoint.matrix(prefix + name, num_rows, inputs.total), splits)
            biases += _own_rows(checkpoint.take(f"{prefix}{name}.bias", num_rows), splits) if has_bias else []
        matrices = concatenate(pieces)
        del pieces  # before packing makes another copy
        if not has_bias:
            return tuple(self._pack(matrix) for matrix in matrices)
        return tuple(map(self._pack, matrices, torch.cat(biases).split([len(matrix) for matrix in matrices])))

    def _pack(self, matrix: Matrix, bias: Tensor | None = None) -> Weight:
        return self._backend.pack_weight(matrix, bias, self._dtype)

    def _gain(self, name: str, size: int) -> Tensor:
        gain = self._checkpoint.take(f"{name}.weight", size)
        if self._config.gains_less_one:
            return gain.float() + 1  # 16 bits would lose a small gain's digits in the sum
        return gain.to(self._backend.activation_dtype(self._dtype))


def _own_rows(whole: Any, splits: list[Split]) -> Iterator[Any]:
    for split in splits:
        yield whole[split.own.start : split.own.stop]
        whole = whole[split.total :]
