"""The tensors behind the block pool, and a step's attention over them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from longwatch.engine.config import EngineConfig
from longwatch.engine.core.memory import MemoryPlan
from longwatch.engine.core.offload import HostTier, StreamedChunk
from longwatch.engine.phases import PhaseClock
from longwatch.kernels.indexer import Indexer
from longwatch.kernels.layout import Chunk, Layout, build_layout, retile
from longwatch.kernels.ops import Backend
from longwatch.kernels.paged import PagedKV
from longwatch.kernels.sparse import SparseIndex, Sparsity


@dataclass(frozen=True)
class Group:
    """Consecutive rows of a step: all chunks that lie wholly on the device, or one chunk that does not."""

    rows: slice
    layout: Layout
    last_layout: Layout  # for the last layer, where a query whose logits nobody wants need not attend
    streamed: StreamedChunk | None


class KVCache:
    def __init__(self, config: EngineConfig, plan: MemoryPlan, backend: Backend, clock: PhaseClock) -> None:
        self._config, self._backend, self._clock = config, backend, clock
        model, self._num_blocks = config.model, plan.num_blocks
        self.layers = [config.empty_kv(plan.num_blocks) for _ in range(model.num_layers)]
        self.host = HostTier(config, plan, self.layers) if plan.num_host_blocks else None
        self._indexers = []
        if config.sparsity:
            self._indexers = [
                Indexer(config.sparsity, n, model.num_heads, config.device) for n in range(model.num_layers)
            ]
        self.causal_pairs = 0
        self._dense_pairs = 0
        self._sparse_pairs = torch.zeros((), dtype=torch.int64, device=config.device)

    @property
    def attention_pairs(self) -> int:
        return self._dense_pairs + int(self._sparse_pairs)

    def is_streamed(self, block_table: Sequence[int], stop: int) -> bool:
        """Whether any key before `stop` is on the host. A prompt holds all its blocks from its first chunk on."""
        if self.host is None:
            return False
        return int(np.asarray(block_table)[: -(-stop // self._config.block_size)].max()) >= self._num_blocks

    def prepare(
        self, resident: Sequence[Chunk], streamed: Sequence[Chunk], moves: Sequence[tuple[int, int]]
    ) -> list[Group]:
        """A chunk's `first_attending` applies to the last layer only."""
        config, groups, row = self._config, [], 0
        for source, target in moves:
            assert self.host
            self.host.move(source, target)
        for chunks in filter(None, (resident, *([chunk] for chunk in streamed))):
            layout = last_layout = build_layout(chunks, config.block_size, config.device)
            if any(chunk.first_attending > chunk.positions.start for chunk in chunks):
                whole = [replace(chunk, first_attending=0) for chunk in chunks]
                layout = retile(last_layout, whole, config.block_size)
            for chunk in chunks:
                self._count_pairs(chunk, chunk.positions.start, config.model.num_layers - 1)
                self._count_pairs(chunk, max(chunk.positions.start, chunk.first_attending), 1)
            plan = self.host.plan(chunks[0]) if self.host and chunks is not resident else None
            groups.append(Group(slice(row, row := row + len(layout.positions)), layout, last_layout, plan))
        return groups

    def attend(self, groups: Sequence[Group], layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Store all of the step's K and V, then attend to them as stored."""
        self._clock.lap("other")
        parts = [(q, k, v)] if len(groups) == 1 else [(q[g.rows], k[g.rows], v[g.rows]) for g in groups]
        for group, (_, keys, values) in zip(groups, parts, strict=True):
            if self.host and group.streamed:
                self.host.write(self._backend, layer, keys, values, group.streamed)
            else:
                self._backend.write_kv(keys, values, self.layers[layer], group.layout.slots)
        self._clock.lap("kv_write")
        outputs = [self._attend_group(group, layer, part[0]) for group, part in zip(groups, parts, strict=True)]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _attend_group(self, group: Group, layer: int, q: Tensor) -> Tensor:
        layout = group.last_layout if layer == len(self.layers) - 1 else group.layout
        if not (layout.dense.count or layout.sparse.count or layout.decode.count):
            return q
        index = self._build_index(group, layer, q, layout) if layout.sparse.count else None
        scale = self._config.model.attention_scale
        if self.host and group.streamed:
            only_named = None if layout.dense.count or layout.decode.count else index
            stretches = self.host.stream(layer, group.streamed, layout, only_named, with_values=True)
            output = _merge(self._backend.attention(q, kv, part, scale, index) for kv, part in stretches).to(q.dtype)
        else:
            output, _ = self._backend.attention(q, self.layers[layer], layout, scale, index)
        self._clock.lap("attention")
        return output

    def _build_index(self, group: Group, layer: int, q: Tensor, layout: Layout) -> SparseIndex:
        def score(wanted: Layout, probes: Sparsity, scores: Tensor, first_block: int) -> None:
            stretches: Iterable[tuple[PagedKV, Layout]] = [(self.layers[layer], wanted)]
            if self.host and group.streamed:
                stretches = self.host.stream(layer, group.streamed, wanted, None, with_values=False)
            for kv, part in stretches:
                self._backend.score_key_blocks(q, kv, part, scale, probes, scores, first_block=first_block)

        scale = self._config.model.attention_scale
        index = self._indexers[layer].build(layout, score)
        self._sparse_pairs += index.count_pairs(layout.sparse.max_length)
        self._clock.lap("index")
        return index

    def _count_pairs(self, chunk: Chunk, start: int, num_layers: int) -> None:
        num_heads, stop = num_layers * self._config.model.num_heads, chunk.positions.stop
        causal = _causal_pairs(start, stop)
        self.causal_pairs += num_heads * causal
        if chunk.sparse:
            causal -= _causal_pairs(max(start, chunk.sparse.start), min(stop, chunk.sparse.stop))
        self._dense_pairs += num_heads * causal


def _merge(parts: Iterator[tuple[Tensor, Tensor]]) -> Tensor:
    """Attention over all keys, from its outputs and log-sums over stretches of them."""
    output, log_sum = next(parts)
    # Every query sees a key of its own tile, but maybe none of a given stretch: then both sums can be -inf.
    for part_output, part_log_sum in parts:
        # In float32, its last bit would depend on a value's place in the tensor, and so on the number of heads.
        total = torch.logaddexp(log_sum.double(), part_log_sum.double()).float()
        share = (part_log_sum - total).exp().masked_fill(part_log_sum == -torch.inf, 0)
        output, log_sum = torch.lerp(output.float(), part_output.float(), share[..., None]), total
    return output


def _causal_pairs(start: int, stop: int) -> int:
    return max(stop - start, 0) * (start + stop + 1) // 2
