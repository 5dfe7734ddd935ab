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


@dataclass(frozen=True)
class StreamedChunk:
    """A chunk with some of its blocks on the host. Rows count from the chunk's first token."""

    start: int
    block_table: np.ndarray
    device_rows: Tensor
    device_slots: Tensor
    host_rows: Tensor
    host_slots: Tensor  # on the host


class HostTier:
    def __init__(self, config: EngineConfig, plan: MemoryPlan, device_layers: Sequence[PagedKV]) -> None:
        num_groups = len(config.layer_groups)
        self._config, self._first, self._device_layers = config, plan.num_blocks * num_groups, device_layers
        self._block_bytes = config.block_bytes // num_groups
        self._file, self._reserved_bytes = None, 0
        num_bytes, on_gpu = plan.num_host_blocks * config.block_bytes, config.device.type == "cuda"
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
        self._copy_stream = torch.cuda.Stream(config.device) if on_gpu else None

    def move(self, source: int, target: int) -> None:
        """Copy a block from one tier to the other."""
        self._reserve(target)
        by_kind = zip(*(layer.tensors for layer in self._device_layers), strict=True)
        for on_host, layers in zip(self._tensors, by_kind, strict=True):
            if source < self._first:
                on_host[target - self._first].copy_(torch.stack([layer[source] for layer in layers]))
            else:
                for layer, block in zip(layers, on_host[source - self._first].to(self._config.device), strict=True):
                    layer[target].copy_(block)

    def plan(self, chunk: Chunk) -> StreamedChunk:
        block_size, device, first = self._config.block_size, self._config.device, self._first
        table = np.array(chunk.block_table)[: -(-chunk.positions.stop // block_size)]
        self._reserve(int(table.max()))
        positions = np.array(chunk.positions)
        slots = table[positions // block_size] * block_size + positions % block_size
        near, far = np.flatnonzero(slots < first * block_size), np.flatnonzero(slots >= first * block_size)
        device_rows, device_slots, host_rows = upload([near, slots[near], far], device)
        host_slots = torch.from_numpy(slots[far] - first * block_size)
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
            for on_host, written in zip(self._layers[layer], fresh.tensors, strict=True):
                on_host[blocks, :, offsets] = written.transpose(1, 2).flatten(0, 1)[:count].cpu()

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
        needed = needed if index is None else self._for_all_ranks(_named_blocks(index, block_size), chunk)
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

    def _for_all_ranks(self, blocks: np.ndarray, chunk: StreamedChunk) -> np.ndarray:
        """With those that other ranks' heads need, so that any number of ranks sums over the same stretches."""
        if self._config.shard.num_ranks == 1:
            return blocks
        (marks,) = upload([np.isin(np.arange(len(chunk.block_table)), blocks)], self._config.device)
        return np.flatnonzero(self._config.shard.union(marks).cpu().numpy())

    def _fill(self, layer: int, blocks: np.ndarray, places: np.ndarray, parts: slice) -> None:
        """Copy blocks of either tier to the window. `parts` picks among keys, values and their scales."""
        near, targets = blocks < self._first, self._window.tensors[parts]
        device_blocks, device_places, host_places = upload(
            [blocks[near], places[near], places[~near]], targets[0].device
        )
        if len(host_places):
            fetched = self._fetch(self._layers[layer][parts], torch.from_numpy(blocks[~near] - self._first))
            for target, source in zip(targets, fetched, strict=True):
                _copy_blocks(target, host_places, source)
        if len(device_places):
            for target, stored in zip(targets, self._device_layers[layer].tensors[parts], strict=True):
                _copy_blocks(target, device_places, stored.index_select(0, device_blocks))

    def _fetch(self, tensors: Sequence[Tensor], blocks: Tensor) -> list[Tensor]:
        if self._copy_stream is None:
            return [stored.index_select(0, blocks) for stored in tensors]
        compute_stream, fetched = torch.cuda.current_stream(self._config.device), []
        queued = compute_stream.record_event()
        for stored in tensors:
            staged = torch.empty((len(blocks), *stored.shape[1:]), dtype=stored.dtype, pin_memory=True)
            torch.index_select(stored, 0, blocks, out=staged)
            with torch.cuda.stream(self._copy_stream):
                fetched.append(staged.to(self._config.device, non_blocking=True))
            fetched[-1].record_stream(compute_stream)
        compute_stream.wait_stream(self._copy_stream)
        queued.synchronize()  # keeps the host from running more than one window ahead
        return fetched

    def _reserve(self, block: int) -> None:
        """Claim disk space up to this block. On a full disk that raises, where a write to the map would be fatal."""
        num_bytes = (block + 1 - self._first) * self._block_bytes
        if self._file and num_bytes > self._reserved_bytes and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._file.fileno(), self._reserved_bytes, num_bytes - self._reserved_bytes)
            self._reserved_bytes = num_bytes


def _copy_blocks(target: Tensor, places: Tensor, source: Tensor) -> None:
    """In the widest words that fit, since torch copies element by element."""
    word = next(t for t in (torch.int64, torch.uint8) if target[0].nbytes % t.itemsize == 0)
    target.flatten(1).view(word).index_copy_(0, places, source.flatten(1).view(word))


def _named_blocks(index: SparseIndex, block_size: int) -> np.ndarray:
    """The ascending numbers of the sequence's blocks that hold a key of the index. Waits for the device."""

    def entries(lists: Tensor, counts: Tensor) -> np.ndarray:
        lists = lists[..., : int(counts.max())]
        listed = torch.arange(lists.shape[-1], device=lists.device) < counts[..., None]
        return np.unique(lists[listed].cpu().numpy()).astype(np.int64)

    offsets = np.r_[0 : index.key_block : block_size, index.key_block - 1]
    in_blocks = entries(index.blocks, index.num_blocks)[:, None] * index.key_block + offsets
    return np.union1d(in_blocks // block_size, entries(index.columns, index.num_columns) // block_size)
