"""One layer's attention on this machine's back end, taking turns with torch's fused attention on the same inputs."""

import math
import os
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from longwatch.kernels import ops
from longwatch.kernels.fp8 import FORMATS
from longwatch.kernels.layout import Chunk, Layout, build_layout
from longwatch.kernels.paged import PagedKV
from longwatch.kernels.sparse import SparseIndex, Sparsity

from ..suite import Bench, Params, Reading, Unsupported
from .device import clock_s
from .kernel_inputs import HEAD_DIM, NUM_HEADS, NUM_KV_HEADS, Heads, structured_heads
from .output_check import Shapes, output_error

BLOCK_SIZE = 16
CHUNK = 8192
SCALE = HEAD_DIM**-0.5
MAX_CPU_PREFILL = 4096
MAX_CPU_DECODE = 2**16  # over the batch
MIN_SAMPLE_S = 0.05  # shorter calls are repeated, queued back to back as a model's layers are


def present_shapes(kv_cache_dtype: str, sparsity: Sparsity | None = None, backend_name: str | None = None) -> Shapes:
    interpreted = backend_name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    device = torch.device("cuda" if torch.cuda.is_available() and not interpreted else "cpu")
    backend = ops.load_backend(backend_name or ops.default_backend(device))
    half = torch.float16 if _lacks_flash_attention(device) else torch.bfloat16
    dtype = backend.activation_dtype(half if device.type == "cuda" else torch.float32)
    kv_dtype = FORMATS.get(kv_cache_dtype, dtype)
    return Shapes(backend, device, dtype, kv_dtype, NUM_HEADS, NUM_KV_HEADS, HEAD_DIM, BLOCK_SIZE, sparsity)


def measure_prefill(params: Params, bench: Bench) -> dict[str, Reading]:
    """A whole prompt in chunks, K and V already stored. The sparse time includes the index's."""
    length, sparsity = params["context_length"], Sparsity()
    shapes = present_shapes(params["kv_cache_dtype"], sparsity, params.get("backend"))
    _require_room(shapes, length, MAX_CPU_PREFILL, vectors_per_token=3 * NUM_HEADS + 4 * NUM_KV_HEADS)
    error = output_error(shapes, length)
    backend, heads = shapes.backend, structured_heads(length, range(length), shapes.device, shapes.dtype)
    kv, (table,) = _stored(shapes, [heads])

    def steps(sparse: range) -> list[tuple[Tensor, Layout]]:
        chunks = (Chunk(range(length)[at : at + CHUNK], table, length, sparse) for at in range(0, length, CHUNK))
        layouts = (build_layout([chunk], BLOCK_SIZE, shapes.device) for chunk in chunks)
        return list(zip(heads.q.split(CHUNK), layouts, strict=True))

    def index(q: Tensor, layout: Layout) -> SparseIndex | None:
        return ops.build_index(backend, q, kv, layout, SCALE, sparsity) if layout.sparse.count else None

    def dense() -> None:
        for q, layout in dense_steps:
            backend.attention(q, kv, layout, SCALE)

    def sparse() -> None:
        for q, layout in sparse_steps:
            backend.attention(q, kv, layout, SCALE, index(q, layout))

    def in_torch() -> None:
        _torch_prefill(heads)

    sparse_starts = sparsity.positions(length)
    dense_steps, sparse_steps = steps(range(0)), steps(sparse_starts)
    causal_pairs = NUM_HEADS * length * (length + 1) // 2
    pairs = causal_pairs - NUM_HEADS * sum(sparsity.tile * (2 * at + sparsity.tile + 1) // 2 for at in sparse_starts)
    pairs += sum(int(kept.count_pairs(sparsity.tile)) for step in sparse_steps if (kept := index(*step)))

    runs = {"dense": dense, "sparse": sparse, "torch": in_torch}
    times = _time_in_turns(runs, shapes.device, bench)
    return {
        **{f"{name}_time": Reading(samples) for name, samples in times.items()},
        "dense_flop_rate": Reading([4 * HEAD_DIM * causal_pairs / time_s for time_s in times["dense"]]),
        "sparse_flop_rate": Reading([4 * HEAD_DIM * pairs / time_s for time_s in times["sparse"]]),
        "density": Reading([pairs / causal_pairs]),
        "output_error": Reading([error]),
    }


def measure_decode(params: Params, bench: Bench) -> dict[str, Reading]:
    """One token for each sequence of a batch. torch reads unpaged, unquantised K and V."""
    length, batch_size = params["context_length"], params["batch_size"]
    shapes = present_shapes(params["kv_cache_dtype"], None, params.get("backend"))
    _require_room(shapes, length * batch_size, MAX_CPU_DECODE, vectors_per_token=7 * NUM_KV_HEADS)
    error = output_error(shapes, length)
    last = range(length - 1, length)
    batch = [structured_heads(length, last, shapes.device, shapes.dtype, seed) for seed in range(batch_size)]
    kv, tables = _stored(shapes, batch)
    layout = build_layout([Chunk(last, table, 0) for table in tables], BLOCK_SIZE, shapes.device)
    q = torch.cat([heads.q for heads in batch])
    k = torch.stack([heads.k.transpose(0, 1) for heads in batch])
    v = torch.stack([heads.v.transpose(0, 1) for heads in batch])

    def ours() -> None:
        shapes.backend.attention(q, kv, layout, SCALE)

    def in_torch() -> None:
        # A group's heads as the queries of one head, so that torch too reads K and V once.
        scaled_dot_product_attention(q.unflatten(1, (NUM_KV_HEADS, -1)), k, v)

    times = _time_in_turns({"ours": ours, "torch": in_torch}, shapes.device, bench)
    read_bytes = batch_size * length * sum(tensor[0, :, 0].nbytes for tensor in kv.tensors)
    return {
        "time": Reading(times["ours"]),
        "torch_time": Reading(times["torch"]),
        "byte_rate": Reading([read_bytes / time_s for time_s in times["ours"]]),
        "output_error": Reading([error]),
    }


def memory_bytes_per_s(device: torch.device) -> float:
    """The best rate at which torch reads, or reads and writes, a buffer far larger than any cache."""
    source = torch.ones(2**28 if device.type == "cuda" else 2**25, device=device)
    target = torch.empty_like(source)
    times = _time_in_turns({"read": source.sum, "copy": lambda: target.copy_(source)}, device, Bench(5))
    return source.nbytes / min(*times["read"], min(times["copy"]) / 2)


def _lacks_flash_attention(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


def _require_room(shapes: Shapes, num_tokens: int, max_cpu_tokens: int, vectors_per_token: int) -> None:
    if shapes.device.type == "cpu":
        if num_tokens > max_cpu_tokens:
            raise Unsupported(f"over {max_cpu_tokens} tokens take too long without a GPU")
        return
    need_bytes = num_tokens * vectors_per_token * HEAD_DIM * shapes.dtype.itemsize
    total_bytes = torch.cuda.get_device_properties(shapes.device).total_memory
    if need_bytes > 0.8 * total_bytes:
        raise Unsupported(f"needs about {need_bytes / 2**30:.0f} GiB of the device's {total_bytes / 2**30:.0f}")


def _stored(shapes: Shapes, batch: list[Heads]) -> tuple[PagedKV, list[list[int]]]:
    """The sequences in shuffled blocks of one pool, and their block tables."""
    length = len(batch[0].k)
    num_blocks = len(batch) * math.ceil(length / BLOCK_SIZE)
    tables = torch.randperm(num_blocks, generator=torch.Generator().manual_seed(0)).view(len(batch), -1).tolist()
    kv = PagedKV.empty(num_blocks, NUM_KV_HEADS, BLOCK_SIZE, HEAD_DIM, shapes.kv_dtype, shapes.device)
    for heads, table in zip(batch, tables, strict=True):
        layout = build_layout([Chunk(range(length), table, length)], BLOCK_SIZE, shapes.device)
        shapes.backend.write_kv(heads.k, heads.v, kv, layout.slots)
    return kv, tables


def _torch_prefill(heads: Heads) -> None:
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (heads.q, heads.k, heads.v))
    if q.numel() < 2**31 and not _lacks_flash_attention(q.device):
        scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return
    # A group at a time: not all of torch's fused kernels take grouped heads, or offsets past 32 bits.
    for head, group in enumerate(q.chunk(NUM_KV_HEADS, 1)):
        keys, values = (tensor[:, head, None].contiguous().expand_as(group) for tensor in (k, v))
        scaled_dot_product_attention(group.contiguous(), keys, values, is_causal=True)


def _time_in_turns(
    runs: Mapping[str, Callable[[], object]], device: torch.device, bench: Bench
) -> dict[str, list[float]]:
    def time_s(run: Callable[[], object], repeats: int) -> float:
        start_s = clock_s(device)
        for _ in range(repeats):
            run()
        return (clock_s(device) - start_s) / repeats

    repeats = dict.fromkeys(runs, 1)
    for name, run in runs.items():
        if bench.num_samples > 1 or device.type == "cuda":  # Triton compiles at a first call
            run()
        if bench.num_samples > 1:  # a lone sample is of a very long call
            repeats[name] = math.ceil(MIN_SAMPLE_S / time_s(run, 1))
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in bench.samples():
        for name, run in runs.items():
            times[name].append(time_s(run, repeats[name]))
    return times
