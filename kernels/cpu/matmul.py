"""Linear layers in float32 that read weights in the checkpoint's own precision."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from longwatch.kernels.cpu.jit import Kernel
from longwatch.kernels.cpu.product import product, product_bf16, product_f16
from longwatch.kernels.cpu.simd import LANES, address_of, floats, store
from longwatch.kernels.cpu.storage import BF16, F16, F32, KINDS, item_bytes, read_as
from longwatch.kernels.weight import Weight

# A work item is ROWS x PANELS. DEPTH of one panel fits the first-level cache, and of the rows the second.
ROWS, PANELS, DEPTH = 144, 6, 192
FEW_ROWS = 24  # up to here, widening a panel ahead of use costs more than it saves


class LinearJob(NamedTuple):
    out: int
    x: int
    panels: int
    kind: int
    num_rows: int
    num_panels: int
    depth: int


def pack_weight(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Weight:
    """Lay the weight out as [panels, in, LANES], so that a product reads it front to back."""
    out_features = len(weight)
    if dtype != torch.float32 or weight.dtype not in (torch.bfloat16, torch.float16):
        weight = weight.to(dtype)
    if out_features % LANES:
        weight = functional.pad(weight, (0, 0, 0, -out_features % LANES))
    panels = weight.unflatten(0, (-1, LANES)).transpose(1, 2).contiguous()
    return Weight(panels, None if bias is None else bias.float(), out_features)


def embed(token_ids: Tensor, weight: Weight) -> Tensor:
    return weight.data[token_ids // LANES, :, token_ids % LANES].float()


def linear(x: Tensor, weight: Weight) -> Tensor:
    num_panels, depth, _ = weight.data.shape
    num_rows = x.shape[0]
    assert x.dtype == torch.float32 and x.is_contiguous() and x.shape[1] == depth
    out = x.new_empty(num_rows, num_panels * LANES)
    kind = KINDS[weight.data.dtype]
    job = LinearJob(out.data_ptr(), x.data_ptr(), weight.data.data_ptr(), kind, num_rows, num_panels, depth)
    num_items = -(-num_rows // ROWS) * -(-num_panels // PANELS)
    _linear(job, num_items, num_rows * num_panels * LANES * depth, DEPTH * LANES)
    if weight.out_features % LANES:
        out = out[:, : weight.out_features].contiguous()
    return out if weight.bias is None else out.add_(weight.bias)


@Kernel
def _linear(job: LinearJob, item: int, scratch: Any) -> None:
    row_item, panel_item = divmod(item, (job.num_panels + PANELS - 1) // PANELS)
    num_rows, width = min(ROWS, job.num_rows - row_item * ROWS), job.num_panels * LANES
    line_bytes = LANES * item_bytes(job.kind)
    few_rows = num_rows <= FEW_ROWS
    step = job.depth if few_rows else DEPTH
    for start in range(0, job.depth, step):
        depth = min(step, job.depth - start)
        x = floats(job.x) + (row_item * ROWS * job.depth + start)
        for panel in range(panel_item * PANELS, min((panel_item + 1) * PANELS, job.num_panels)):
            out = floats(job.out) + (row_item * ROWS * width + panel * LANES)
            source = job.panels + (panel * job.depth + start) * line_bytes
            if few_rows and job.kind == BF16:
                product_bf16(out, width, x, job.depth, 1, source, LANES, num_rows, depth, False)
            elif few_rows and job.kind == F16:
                product_f16(out, width, x, job.depth, 1, source, LANES, num_rows, depth, False)
            else:
                if job.kind != F32:
                    for line in range(depth):
                        store(scratch + line * LANES, read_as(source + line * line_bytes, LANES, job.kind))
                    source = address_of(scratch)
                product(out, width, x, job.depth, 1, source, LANES, num_rows, depth, start > 0)
