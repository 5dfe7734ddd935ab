"""One step's attention: a launch for each kind of tile that the step holds."""

import torch
from torch import Tensor

from longwatch.kernels.layout import Layout
from longwatch.kernels.paged import PagedKV
from longwatch.kernels.sparse import SparseIndex
from longwatch.kernels.triton.card import Card, card_of
from longwatch.kernels.triton.decode import attend_decode
from longwatch.kernels.triton.plan import form_of
from longwatch.kernels.triton.prefill import attend_dense, attend_sparse


def attention(
    q: Tensor, kv: PagedKV, layout: Layout, scale: float, index: SparseIndex | None = None, card: Card | None = None
) -> tuple[Tensor, Tensor]:
    assert scale > 0, "the kernels take a row's maximum before they scale it"
    card = card or card_of(q.device)
    form = form_of(card, q, kv)
    output, log_sums = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
    if layout.dense.count:
        attend_dense(card, form, q, kv, layout, float(scale), output, log_sums)
    if layout.sparse.count:
        assert index is not None
        attend_sparse(card, form, q, kv, layout, float(scale), index, output, log_sums)
    if layout.decode.count:
        attend_decode(card, form, q, kv, layout, float(scale), output, log_sums)
    return output, log_sums
