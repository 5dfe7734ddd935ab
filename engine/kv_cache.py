"""The tensors behind the block pool, and a step's attention over them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from longwatch.engine.config import EngineConfig
from longwatch.engine.memory import MemoryPlan
from longwatch.engine.offload import HostTier, StreamedChunk
from longwatch.engine.phases import PhaseClock
from longwatch.kernels.layout import Chunk, Layout, build_layout
from longwatch.kernels.ops import Backend
from longwatch.kernels.paged import PagedKV
from longwatch.kernels.sparse import SparseIndex, empty_scores, select_key_blocks

# Gives the stored keys of some queries, in one piece or several.
Stretches = Callable[[], Iterable[tuple[PagedKV, Layout]]]


@dataclass(frozen=True)
class Batch:
    """A step's rows: first the chunks that lie wholly on the device, then each streamed one."""

    resident: Layout | None
    streamed: list[StreamedChunk]

    @property
    def layouts(self) -> list[Layout]:
        return ([self.resident] if self.resident else []) + [chunk.layout for chunk in self.streamed]


class KVCache:
    def __init__(
        self, config: EngineConfig, plan: MemoryPlan, backend: Backend, clock: PhaseClock, window: int
    ) -> None:
        self._config, self._backend, self._clock = config, backend, clock
        model, self._num_blocks = config.model, plan.num_blocks
        shape = (plan.num_blocks, model.num_kv_heads, config.block_size, model.head_dim)
        self.layers = [PagedKV.empty(*shape, config.kv_dtype, config.device) for _ in range(model.num_layers)]
        self.host = HostTier(config, plan, self.layers, window) if plan.num_host_blocks else None
        self.causal_pairs = 0
        self._dense_pairs = 0
        self._sparse_pairs = torch.zeros((), dtype=torch.int64, device=config.device)

    @property
    def attention_pairs(self) -> int:
        return self._dense_pairs + int(self._sparse_pairs)

    def is_streamed(self, block_table: Sequence[int]) -> bool:
        return self.host is not None and max(block_table) >= self._num_blocks

    def prepare(self, resident: Sequence[Chunk], streamed: Sequence[Chunk], moves: Sequence[tuple[int, int]]) -> Batch:
        config = self._config
        num_heads = config.model.num_layers * config.model.num_heads
        for chunk in (*resident, *streamed):
            start, stop = chunk.positions.start, chunk.positions.stop
            causal = _causal_pairs(start, stop)
            self.causal_pairs += num_heads * causal
            if chunk.sparse:
                causal -= _causal_pairs(max(start, chunk.sparse.start), min(stop, chunk.sparse.stop))
            self._dense_pairs += num_heads * causal
        layout = build_layout(resident, config.block_size, config.device) if resident else None
        if self.host is None:
            return Batch(layout, [])
        for source, target in moves:
            self.host.move(source, target)
        return Batch(layout, [self.host.plan(chunk) for chunk in streamed])

    def attend(self, batch: Batch, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Store all of the step's K and V, then attend to them as stored."""
        self._clock.lap("other")
        kv, resident, row = self.layers[layer], batch.resident, 0
        groups: list[tuple[Tensor, Layout, Stretches]] = []
        if resident:
            row = resident.positions.shape[0]
            own_q, own_k, own_v = (q[:row], k[:row], v[:row]) if batch.streamed else (q, k, v)
            self._backend.write_kv(own_k, own_v, kv, resident.slots)
            groups.append((own_q, resident, lambda: [(kv, resident)]))
        for chunk in batch.streamed:
            assert self.host
            rows = slice(row, row := row + len(chunk.layout.positions))
            self.host.write(self._backend, layer, k[rows], v[rows], chunk)
            groups.append((q[rows], chunk.layout, partial(self.host.stream, layer, chunk)))
        self._clock.lap("kv_write")
        outputs = [self._attend_group(*group) for group in groups]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _attend_group(self, q: Tensor, layout: Layout, stretches: Stretches) -> Tensor:
        index = self._build_index(q, layout, stretches) if layout.sparse.count else None
        scale = self._config.model.attention_scale
        parts = (self._backend.attention(q, kv, part, scale, index) for kv, part in stretches())
        output, log_sum = next(parts)
        # Every query sees a key of its own tile, but maybe none of a given stretch: then both sums can be -inf.
        for part_output, part_log_sum in parts:
            total = torch.logaddexp(log_sum, part_log_sum)
            share = (part_log_sum - total).exp().masked_fill(part_log_sum == -torch.inf, 0)
            output, log_sum = torch.lerp(output.float(), part_output.float(), share[..., None]), total
        self._clock.lap("attention")
        return output.to(q.dtype)

    def _build_index(self, q: Tensor, layout: Layout, stretches: Stretches) -> SparseIndex:
        sparsity = self._config.sparsity
        assert sparsity
        scores = empty_scores(layout, q.shape[1], sparsity)
        for kv, part in stretches() if scores.numel() else ():
            self._backend.score_key_blocks(q, kv, part, self._config.model.attention_scale, sparsity, scores)
        index = select_key_blocks(scores, layout, sparsity)
        self._sparse_pairs += index.count_pairs(sparsity.tile)
        self._clock.lap("index")
        return index


def _causal_pairs(start: int, stop: int) -> int:
    return max(stop - start, 0) * (start + stop + 1) // 2
