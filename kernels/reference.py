"""The naive back end, which the others are tested against. `ops.Backend` documents each function."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn import functional

from longwatch.kernels.fp8 import dequantise, quantise
from longwatch.kernels.layout import Layout
from longwatch.kernels.packed import PackedWeight, pack
from longwatch.kernels.paged import PagedKV
from longwatch.kernels.routing import Routing
from longwatch.kernels.sparse import SparseIndex, Sparsity
from longwatch.kernels.weight import Matrix, Weight

MAX_CAPTURED_ROWS = MAX_GRAPHS = STEPS_BEFORE_CAPTURE = 0
step_memory = nullcontext


def captured_shape(num_rows: int, length: int) -> tuple[int, int]:
    return num_rows, length


def capture(step: Callable[[], Tensor], **options: object) -> tuple[Tensor, None]:
    return step(), None


def activation_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype


def pack_weight(weight: Matrix, bias: Tensor | None, dtype: torch.dtype) -> Weight:
    bias = None if bias is None else bias.to(dtype)
    return Weight(weight.to(dtype), bias, len(weight)) if isinstance(weight, Tensor) else pack(weight, bias)


def embed(token_ids: Tensor, weight: Weight) -> Tensor:
    return functional.embedding(token_ids, weight.data)


def linear(x: Tensor, weight: Weight) -> Tensor:
    matrix = weight.unpack().dequantise().to(x.dtype) if isinstance(weight, PackedWeight) else weight.data
    return functional.linear(x, matrix, weight.bias)


def gated_linear(x: Tensor, weight: Weight, gate: Callable[[Tensor], Tensor]) -> Tensor:
    return gate(linear(x, weight))


def route(logits: Tensor, per_token: int, normalise: bool, counts: Tensor) -> Routing:
    """Nothing here waits for the device, so the Triton back end routes this way too."""
    ranked, experts = logits.float().sort(dim=1, descending=True, stable=True)
    shares = ranked[:, :per_token].softmax(1) if normalise else ranked.softmax(1)[:, :per_token].contiguous()
    row_experts, choices = experts[:, :per_token].flatten().sort(stable=True)
    starts = torch.searchsorted(row_experts, torch.arange(logits.shape[1] + 1, device=logits.device), out_int32=True)
    counts += torch.stack([starts[-1], starts.diff().count_nonzero()])
    return Routing(starts, (choices // per_token).int(), choices.argsort().int().view(shares.shape), shares)


def grouped_linear(x: Tensor, experts: Weight, routing: Routing, *, by_token: bool) -> Tensor:
    groups = (x[routing.tokens] if by_token else x).split(routing.starts.diff().tolist())
    return torch.cat([linear(rows, experts.expert(number)) for number, rows in enumerate(groups) if len(rows)])


def mix_experts(results: Tensor, routing: Routing, addend: Tensor | None) -> Tensor:
    mixed = (results[routing.rows] * routing.shares[..., None]).sum(1)
    return (mixed if addend is None else mixed + addend).to(results.dtype)


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype).mul_(gain)


def add_rms_norm(residual: Tensor, x: Tensor, multiplier: float, gain: Tensor, eps: float) -> Tensor:
    return rms_norm(residual.add_(x, alpha=multiplier), gain, eps)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
    cos, sin = cos[:, None], sin[:, None]
    for heads in (q[..., : 2 * cos.shape[-1]], k[..., : 2 * cos.shape[-1]]):
        low, high = heads.float().chunk(2, -1)
        heads.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], -1))


def centre_keys(k: Tensor, centre: Tensor) -> None:
    k.sub_(centre)


def gated_silu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return functional.silu(gate) * up


def gated_gelu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return functional.gelu(gate, approximate="tanh") * up


def gated_clamped(gate_up: Tensor, alpha: float, limit: float) -> Tensor:
    gate, up = gate_up.float().clamp_max(limit).chunk(2, -1)
    return (gate * torch.sigmoid(alpha * gate) * (up.clamp_min(-limit) + 1)).to(gate_up.dtype)


def write_kv(k: Tensor, v: Tensor, kv: PagedKV, slots: Tensor) -> None:
    blocks, offsets = slots // kv.block_size, slots % kv.block_size
    for fresh, stored, scales in ((k, kv.keys, kv.key_scales), (v, kv.values, kv.value_scales)):
        if kv.fp8 and scales is not None:
            stored[blocks, :, offsets], scales[blocks, :, offsets] = quantise(fresh, kv.fp8)
        else:
            stored[blocks, :, offsets] = fresh.to(stored.dtype)


def score_key_blocks(
    q: Tensor, kv: PagedKV, layout: Layout, scale: float, sparsity: Sparsity, scores: Tensor, *, first_block: int = 0
) -> None:
    stride, key_block = sparsity.probe_stride, sparsity.key_block
    for number, tile in enumerate(layout.sparse.table.tolist()):
        logits, _, key_positions = _causal_logits(q, kv, layout, scale, tile)
        if len(key_positions):
            by_block = logits[:, stride - 1 :: stride].unflatten(-1, (-1, key_block)).logsumexp(-1)
            first = layout.keys.start // key_block - first_block
            scores[number, :, :, first : first + by_block.shape[-1]] = by_block


def attention(
    q: Tensor, kv: PagedKV, layout: Layout, scale: float, index: SparseIndex | None = None
) -> tuple[Tensor, Tensor]:
    output = q.new_empty(q.shape)
    log_sum = q.new_empty(q.shape[:2], dtype=torch.float32)
    for tiles in (layout.dense, layout.sparse, layout.decode):
        for number, tile in enumerate(tiles.table.tolist()):
            logits, values, key_positions = _causal_logits(q, kv, layout, scale, tile)
            if tiles is layout.sparse:
                assert index is not None
                skipped = ~_kept(index, number, key_positions)  # such keys need not be there at all
                logits = logits.masked_fill(skipped[:, None], -torch.inf)
                values = values.masked_fill(skipped.T[..., None], 0)
            rows = slice(tile[1], tile[1] + tile[3])
            sums = logits.logsumexp(-1, keepdim=True)
            weights = torch.where(sums == -torch.inf, 0, logits.softmax(-1))
            output[rows] = torch.einsum("hqk,khd->qhd", weights, values)
            log_sum[rows] = sums[..., 0].T
    return output, log_sum


def apply_sinks(output: Tensor, log_sum: Tensor, sinks: Tensor) -> None:
    output.mul_(torch.sigmoid(log_sum - sinks)[..., None])


def _causal_logits(
    q: Tensor, kv: PagedKV, layout: Layout, scale: float, tile: list[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """A tile's logits [H, queries, keys], with the values [keys, H, D] and the positions of those keys."""
    table, row, position, length = tile
    window = layout.window or position + length
    visible = range(max(layout.keys.start, position - window + 1), min(layout.keys.stop, position + length))
    key_positions = visible.start + torch.arange(len(visible), device=q.device)
    blocks, offsets = layout.block_tables[table + key_positions // kv.block_size], key_positions % kv.block_size

    def read(stored: Tensor, scales: Tensor | None) -> Tensor:
        vectors = stored[blocks, :, offsets]
        if kv.fp8 and scales is not None:
            vectors = dequantise(vectors, scales[blocks, :, offsets], kv.fp8)
        return vectors.float().repeat_interleave(q.shape[1] // kv.num_kv_heads, 1)

    logits = scale * torch.einsum("qhd,khd->hqk", q[row : row + length].float(), read(kv.keys, kv.key_scales))
    distances = torch.arange(position, position + length, device=q.device)[:, None] - key_positions
    hidden = (distances < 0) | (distances >= window)
    return logits.masked_fill(hidden, -torch.inf), read(kv.values, kv.value_scales), key_positions


def _kept(index: SparseIndex, tile: int, key_positions: Tensor) -> Tensor:
    """bool [H, keys]."""
    return torch.stack(
        [
            torch.isin(key_positions // index.key_block, blocks[:num_blocks])
            | torch.isin(key_positions, columns[:num_columns])
            for blocks, num_blocks, columns, num_columns in zip(
                index.blocks[tile], index.num_blocks[tile], index.columns[tile], index.num_columns[tile], strict=True
            )
        ]
    )
