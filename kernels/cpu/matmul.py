"""Linear layers in float32 that read weights in the checkpoint's own precision."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from longwatch.kernels.cpu.buffers import empty
from longwatch.kernels.cpu.jit import Kernel
from longwatch.kernels.cpu.product import product, product_bf16, product_f16
from longwatch.kernels.cpu.simd import LANES, address_of, floats, load, store
from longwatch.kernels.cpu.storage import BF16, F16, F32, KINDS, item_bytes, read_bf16_weights, read_f16_weights
from longwatch.kernels.weight import Matrix, Weight

# A work item is up to ROWS x PANELS. DEPTH of one panel fits the first-level cache, and of the rows the second.
ROWS, PANELS, DEPTH = 144, 6, 288
FEW_ROWS = 24  # up to here, widening a panel ahead of use costs more than it saves


class LinearJob(NamedTuple):
    out: int
    x: int
    panels: int
    kind: int
    num_rows: int
    num_panels: int
    depth: int
    item_panels: int
    bias: int  # 0 for none


def pack_weight(weight: Matrix, bias: Tensor | None, dtype: torch.dtype) -> Weight:
    """Lay the weight out as [panels, in, LANES], so that a product reads it front to back."""
    if not isinstance(weight, Tensor):
        weight = weight.dequantise()
    out_features = len(weight)
    if dtype != torch.float32 or weight.dtype not in (torch.bfloat16, torch.float16):
        weight = weight.to(dtype)
    if padding := -out_features % LANES:
        weight = functional.pad(weight, (0, 0, 0, padding))
    if bias is not None:
        bias = functional.pad(bias.float(), (0, padding))
    if weight.dtype == torch.bfloat16:  # in the order of `emit_read_weights`
        panels = weight.unflatten(0, (-1, 2, LANES // 2)).permute(0, 3, 2, 1).flatten(2)
    else:
        panels = weight.unflatten(0, (-1, LANES)).transpose(1, 2)
    return Weight(panels.contiguous(), bias, out_features)


def embed(token_ids: Tensor, weight: Weight) -> Tensor:
    lanes = token_ids % LANES
    if weight.data.dtype == torch.bfloat16:
        lanes = 2 * lanes % LANES + 2 * lanes // LANES
    return weight.data[token_ids // LANES, :, lanes].float()


def linear(x: Tensor, weight: Weight) -> Tensor:
    num_panels, depth, _ = weight.data.shape
    num_rows = x.shape[0]
    assert x.dtype == torch.float32 and x.is_contiguous() and x.shape[1] == depth
    out = empty(num_rows, num_panels * LANES)
    item_panels = min(PANELS, -(-num_panels // torch.get_num_threads()))
    addresses = (out.data_ptr(), x.data_ptr(), weight.data.data_ptr())
    bias = 0 if weight.bias is None else weight.bias.data_ptr()
    job = LinearJob(*addresses, KINDS[weight.data.dtype], num_rows, num_panels, depth, item_panels, bias)
    num_items = -(-num_rows // ROWS) * -(-num_panels // item_panels)
    _linear(job, num_items, num_rows * num_panels * LANES * depth, DEPTH * LANES)
    return out[:, : weight.out_features].contiguous() if weight.out_features % LANES else out


@Kernel
def _linear(job: LinearJob, item: int, scratch: Any) -> None:
    row_item, panel_item = divmod(item, (job.num_panels + job.item_panels - 1) // job.item_panels)
    first_panel = panel_item * job.item_panels
    num_rows, width = min(ROWS, job.num_rows - row_item * ROWS), job.num_panels * LANES
    line_bytes = LANES * item_bytes(job.kind)
    few_rows = num_rows <= FEW_ROWS
    step = job.depth if few_rows else DEPTH
    for start in range(0, job.depth, step):
        depth = min(step, job.depth - start)
        x = floats(job.x) + (row_item * ROWS * job.depth + start)
        for panel in range(first_panel, min(first_panel + job.item_panels, job.num_panels)):
            out = floats(job.out) + (row_item * ROWS * width + panel * LANES)
            source = job.panels + (panel * job.depth + start) * line_bytes
            if few_rows and job.kind == BF16:
                product_bf16(out, width, x, job.depth, 1, source, LANES, num_rows, depth, False)
            elif few_rows and job.kind == F16:
                product_f16(out, width, x, job.depth, 1, source, LANES, num_rows, depth, False)
            else:
                if job.kind != F32:
                    for line in range(depth):
                        stored = source + line * line_bytes
                        wide = read_bf16_weights(stored) if job.kind == BF16 else read_f16_weights(stored)
                        store(scratch + line * LANES, wide)
                    source = address_of(scratch)
                product(out, width, x, job.depth, 1, source, LANES, num_rows, depth, start > 0)
            if job.bias and start + depth == job.depth:
                for row in range(num_rows):
                    store(out + row * width, load(out + row * width) + load(floats(job.bias) + panel * LANES))
