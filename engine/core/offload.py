"""The host tier of the KV cache, and the fixed window through which attention reads it."""

import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from longwatch.engine.config import EngineConfig
from longwatch.engine.core.memory import MemoryPlan, spill_folder
from longwatch.kernels.layout import Chunk, Layout, upload
from longwatch.kernels.ops import Backend
from longwatch.kernels.paged import PagedKV
from longwatch.kernels.sparse import SparseIndex
from longwatch.kernels.transfer import HostLink, copy_rows


@dataclass(frozen=True)
class StreamedChunk:
    """A chunk with some of its blocks on the host. Rows count from the chunk's first token."""

    start: int
    block_table: np.ndarray
    device_rows: Tensor
    device_slots: Tensor
    host_rows: Tensor
    host_slots: np.ndarray


class HostTier:
    def __init__(self, config: EngineConfig, plan: MemoryPlan, device_layers: Sequence[PagedKV]) -> None:
        num_groups = len(config.layer_groups)
        self._config, self._first, self._device_layers = config, plan.num_blocks * num_groups, device_layers
        self._block_bytes = config.block_bytes // num_groups
        self._file, self._reserved_bytes = None, 0
        num_bytes = plan.num_host_blocks * config.block_bytes
        if plan.host_in_file:
            with spill_folder() as folder:
                # The file has no name, so the system reclaims it however the process ends.
                self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
                self._file.truncate(num_bytes)
                memory = torch.frombuffer(mmap.mmap(self._file.fileno(), num_bytes), dtype=torch.uint8)
        else:
            # Only the staging buffers are pinned: pinning the tier would claim all of it at once, and up to double.
            memory = torch.empty(num_bytes, dtype=torch.uint8)
        # Block after block, so that the used part of the file is its beginning.
        likes = device_layers[0].tensors
        parts = memory.view(plan.num_host_blocks * num_groups, len(device_layers), -1).split(
            [t[0].nbytes for t in likes], -1
        )
        # Keys, values and their scales, each [blocks, layers, ...].
        self._tensors = [
            part.view(like.dtype).unflatten(-1, like.shape[1:]) for part, like in zip(parts, likes, strict=True)
        ]
        self._layers = [[part[:, layer] for part in self._tensors] for layer in range(len(device_layers))]

        self._unit = unit = math.lcm(config.block_size, config.sparsity.key_block if config.sparsity else 1)
        self._window_blocks = -(-plan.offload_window // unit) * unit // config.block_size
        self._window = self._config.empty_kv(self._window_blocks)
        self._link = HostLink(config.device)

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copy blocks from one tier to the other, as (source, target) in order, about a window's bytes at a time."""
        self._reserve(max(target for _, target in moves))
        batch: dict[int, int] = {}  # by target
        for source, target in moves:
            if source in batch or len(batch) * len(self._device_layers) >= self._window_blocks:
                self._move_together(batch)
                batch = {}
            batch[target] = source
        self._move_together(batch)

    def _move_together(self, batch: dict[int, int]) -> None:
        """Every block is read before any is written."""
        targets, sources = np.array(list(batch.items())).T
        leaves, by_kind = sources < self._first, list(zip(*(kv.tensors for kv in self._device_layers), strict=True))
        leaving, arriving = upload([sources[leaves], targets[~leaves]], self._config.device)
        fetched = self._link.fetch(self._tensors, sources[~leaves] - self._first) if len(arriving) else []
        if len(leaving):
            evicted = [torch.stack([layer.index_select(0, leaving) for layer in layers], 1) for layers in by_kind]
            self._link.store(self._tensors, (targets[leaves] - self._first,), evicted)
        for layers, blocks in zip(by_kind, fetched, strict=False):
            for layer, own in zip(layers, blocks.unbind(1), strict=True):
                copy_rows(layer, arriving, own)

    def plan(self, chunk: Chunk) -> StreamedChunk:
        block_size, device, first = self._config.block_size, self._config.device, self._first
        table = np.array(chunk.block_table)[: -(-chunk.positions.stop // block_size)]
        self._reserve(int(table.max()))
        positions = np.array(chunk.positions)
        slots = table[positions // block_size] * block_size + positions % block_size
        near, far = np.flatnonzero(slots < first * block_size), np.flatnonzero(slots >= first * block_size)
        device_rows, device_slots, host_rows = upload([near, slots[near], far], device)
        host_slots = slots[far] - first * block_size
        return StreamedChunk(chunk.positions.start, table, device_rows, device_slots, host_rows, host_slots)

    def write(self, backend: Backend, layer: int, k: Tensor, v: Tensor, chunk: StreamedChunk) -> None:
        if len(chunk.device_rows):
            backend.write_kv(k[chunk.device_rows], v[chunk.device_rows], self._device_layers[layer], chunk.device_slots)
        if count := len(chunk.host_rows):
            # Quantised by the same kernel as on the device, so that a block's bytes never depend on its tier.
            block_size = self._config.block_size
            fresh = self._config.empty_kv(-(-count // block_size))
            backend.write_kv(k[chunk.host_rows], v[chunk.host_rows], fresh, torch.arange(count, device=k.device))
            blocks, offsets = chunk.host_slots // block_size, chunk.host_slots % block_size
            written = [tensor.transpose(1, 2).flatten(0, 1)[:count] for tensor in fresh.tensors]
            self._link.store(self._layers[layer], (blocks, slice(None), offsets), written)

    def stream(
        self, layer: int, chunk: StreamedChunk, layout: Layout, index: SparseIndex | None, with_values: bool
    ) -> Iterator[tuple[PagedKV, Layout]]:
        """Pass the layout's keys through the window; with `index`, only the blocks that it names.

        Each stretch ends on a bound of both blocks and key blocks. On a GPU the next is fetched while the last is
        attended to.
        """
        block_size, size, keys = self._config.block_size, self._window_blocks, layout.keys
        first_key = max(keys.start, chunk.start - layout.window + 1) if layout.window else keys.start
        needed = np.arange(first_key // block_size, -(-keys.stop // block_size))
        on_host = needed[chunk.block_table[needed[0] : needed[-1] + 1] >= self._first]
        if not len(on_host):
            yield self._device_layers[layer], layout
            return
        needed = needed if index is None else self._named_blocks(index, chunk)
        start, parts = keys.start, slice(None) if with_values else slice(None, None, 2)
        # A beginning that lies on the device is read there, unless that would split what one window holds.
        if len(needed) > size and (stop := int(on_host[0]) * block_size // self._unit * self._unit) > start:
            yield self._device_layers[layer], replace(layout, keys=range(start, start := stop))
            needed = needed[np.searchsorted(needed, stop // block_size) :]
        # Any `size` blocks that are needed in a row have different places.
        places = np.zeros(len(chunk.block_table), np.int64)
        places[needed] = np.arange(len(needed)) % size
        layout = replace(layout, block_tables=upload([places], self._config.device)[0])
        while len(needed):
            stop = keys.stop if len(needed) <= size else int(needed[size]) * block_size // self._unit * self._unit
            now, needed = np.split(needed, [np.searchsorted(needed, -(-stop // block_size))])
            self._fill(layer, chunk.block_table[now], places[now], parts)
            yield self._window, replace(layout, keys=range(start, start := stop))

    def _named_blocks(self, index: SparseIndex, chunk: StreamedChunk) -> np.ndarray:
        """With those that other ranks' heads need, so that any number of ranks sums over the same stretches."""
        marks = index.mark_blocks(self._config.block_size, len(chunk.block_table))
        return np.flatnonzero(self._config.shard.union(marks).cpu().numpy())

    def _fill(self, layer: int, blocks: np.ndarray, places: np.ndarray, parts: slice) -> None:
        """Copy blocks of either tier to the window. `parts` picks among keys, values and their scales."""
        near, targets = blocks < self._first, self._window.tensors[parts]
        device_blocks, device_places, host_places = upload(
            [blocks[near], places[near], places[~near]], targets[0].device
        )
        if len(host_places):
            fetched = self._link.fetch(self._layers[layer][parts], blocks[~near] - self._first)
            for target, source in zip(targets, fetched, strict=True):
                copy_rows(target, host_places, source)
        if len(device_places):
            for target, stored in zip(targets, self._device_layers[layer].tensors[parts], strict=True):
                copy_rows(target, device_places, stored.index_select(0, device_blocks))

    def _reserve(self, block: int) -> None:
        """Claim disk space up to this block. On a full disk that raises, where a write to the map would be fatal."""
        num_bytes = (block + 1 - self._first) * self._block_bytes
        if self._file and num_bytes > self._reserved_bytes and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._file.fileno(), self._reserved_bytes, num_bytes - self._reserved_bytes)
            self._reserved_bytes = num_bytes
