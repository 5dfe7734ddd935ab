"""The tensors behind the block pool, and a step's attention over them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from longwatch.engine.config import EngineConfig, LayerGroup
from longwatch.engine.core.memory import MemoryPlan
from longwatch.engine.core.offload import HostTier, StreamedChunk
from longwatch.engine.phases import PhaseClock
from longwatch.kernels.indexer import Indexer
from longwatch.kernels.layout import Chunk, Layout, build_layout, retile
from longwatch.kernels.ops import Backend, choose_keys, merge_attention
from longwatch.kernels.paged import PagedKV
from longwatch.kernels.transfer import Mirror


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of a step: all chunks that lie wholly on the device, or one chunk that does not.

    Each group of layers has batches of its own, since it has its own blocks.
    """

    rows: slice
    layout: Layout
    last_layout: Layout  # for the last layer, where a query whose logits nobody wants need not attend
    streamed: StreamedChunk | None


class KVCache:
    def __init__(self, config: EngineConfig, plan: MemoryPlan, backend: Backend, clock: PhaseClock) -> None:
        self._config, self._backend, self._clock = config, backend, clock
        model, self._num_blocks = config.model, plan.num_blocks * len(config.layer_groups)
        self.layers = [config.empty_kv(self._num_blocks) for _ in range(config.group_size)]
        # Each layer's group, and its place there. Layers in the same place share a tensor, but no block of it.
        self._places = {
            layer: (number, place)
            for number, group in enumerate(config.layer_groups)
            for place, layer in enumerate(group.layers)
        }
        self.host = HostTier(config, plan, self.layers) if plan.num_host_blocks else None
        self._indexers = []
        if config.sparsity:
            self._indexers = [
                Indexer(config.sparsity, n, model.num_heads, config.device) for n in range(model.num_layers)
            ]
        self._mirrors = {group: Mirror(config.device) for group in config.layer_groups}  # of the block tables
        self.causal_pairs = self.dense_pairs = 0
        self.sparse_pairs = torch.zeros(1, dtype=torch.int64, device=config.device)

    def is_streamed(self, block_tables: Iterable[Sequence[int]], stop: int) -> bool:
        """Whether any key before `stop` is on the host. A prompt holds all its blocks from its first chunk on."""
        if self.host is None:
            return False
        count = -(-stop // self._config.block_size)
        return any(np.asarray(table)[:count].max() >= self._num_blocks for table in block_tables)

    def prepare(
        self, resident: Sequence[Sequence[Chunk]], streamed: Sequence[Sequence[Chunk]], moves: Sequence[tuple[int, int]]
    ) -> list[list[Batch]]:
        """Each request comes with a chunk for each group of layers, and the result has each group's batches."""
        if self.host and moves:
            self.host.move(moves)
        return [
            self._lay_out(group, [chunks[number] for chunks in resident], [chunks[number] for chunks in streamed])
            for number, group in enumerate(self._config.layer_groups)
        ]

    def _lay_out(self, group: LayerGroup, resident: list[Chunk], streamed: list[Chunk]) -> list[Batch]:
        """A chunk's `first_attending` applies to the last layer only."""
        config, batches, row = self._config, [], 0
        has_last = config.model.num_layers - 1 in group.layers
        for chunks in filter(None, (resident, *([chunk] for chunk in streamed))):
            plan = self.host.plan(chunks[0]) if self.host and chunks is not resident else None
            if group.window and config.sparsity:  # patterns are for the full layers
                chunks = [replace(chunk, sparse=range(0)) for chunk in chunks]
            mirror = None if plan else self._mirrors[group]
            layout = last_layout = build_layout(chunks, config.block_size, config.device, None, group.window, mirror)
            if any(chunk.first_attending > chunk.positions.start for chunk in chunks):
                whole = [replace(chunk, first_attending=0) for chunk in chunks]
                layout = retile(last_layout, whole, config.block_size)
            for chunk in chunks:
                self._count_pairs(chunk, chunk.positions.start, len(group.layers) - has_last, group.window)
                self._count_pairs(chunk, max(chunk.positions.start, chunk.first_attending), has_last, group.window)
            batches.append(Batch(slice(row, row := row + len(layout.positions)), layout, last_layout, plan))
        return batches

    def attend(
        self, by_group: Sequence[Sequence[Batch]], layer: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """Store all of the step's K and V, then attend to them as stored."""
        self._clock.lap("other")
        group, place = self._places[layer]
        batches = by_group[group]
        parts = [(q, k, v)] if len(batches) == 1 else [(q[b.rows], k[b.rows], v[b.rows]) for b in batches]
        for batch, (_, keys, values) in zip(batches, parts, strict=True):
            if self.host and batch.streamed:
                self.host.write(self._backend, place, keys, values, batch.streamed)
            else:
                self._backend.write_kv(keys, values, self.layers[place], batch.layout.slots)
        self._clock.lap("kv_write")
        outputs = [self._attend_batch(batch, layer, part[0], sinks) for batch, part in zip(batches, parts, strict=True)]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _attend_batch(self, batch: Batch, layer: int, q: Tensor, sinks: Tensor | None) -> Tensor:
        layout = batch.last_layout if layer == len(self._places) - 1 else batch.layout
        if not (layout.dense.count or layout.sparse.count or layout.decode.count):
            return q
        scale, place, index = self._config.model.attention_scale, self._places[layer][1], None

        def read_keys(wanted: Layout) -> Iterable[tuple[PagedKV, Layout]]:
            if self.host and batch.streamed:
                return self.host.stream(place, batch.streamed, wanted, None, with_values=False)
            return [(self.layers[place], wanted)]

        if layout.sparse.count:
            index = choose_keys(self._backend, self._indexers[layer], q, read_keys, layout, scale, self.sparse_pairs)
            self._clock.lap("index")
        if self.host and batch.streamed:
            only_named = None if layout.dense.count or layout.decode.count else index
            stretches = self.host.stream(place, batch.streamed, layout, only_named, with_values=True)
            results = (self._backend.attention(q, kv, part, scale, index) for kv, part in stretches)
            output, log_sum = merge_attention(results)
            output = output.to(q.dtype)
        else:
            output, log_sum = self._backend.attention(q, self.layers[place], layout, scale, index)
        if sinks is not None:
            self._backend.apply_sinks(output, log_sum, sinks)
        self._clock.lap("attention")
        return output

    def _count_pairs(self, chunk: Chunk, start: int, num_layers: int, window: int | None) -> None:
        num_heads, stop = num_layers * self._config.model.num_heads, chunk.positions.stop
        causal = _causal_pairs(start, stop)
        if window:
            causal -= _causal_pairs(max(start - window, 0), stop - window)
        self.causal_pairs += num_heads * causal
        if chunk.sparse:
            causal -= _causal_pairs(max(start, chunk.sparse.start), min(stop, chunk.sparse.stop))
        self.dense_pairs += num_heads * causal


def _causal_pairs(start: int, stop: int) -> int:
    return max(stop - start, 0) * (start + stop + 1) // 2
