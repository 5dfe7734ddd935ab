"""Chooses the keys of sparse tiles. These are the rules, in torch; `triton/choose.py` follows them in a few kernels.

The first tile of a span probes all earlier keys, and its choice serves the whole span. Keys that came after it are
probed by each tile for itself, so a key is never out of every probe's sight.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from longwatch.kernels.heads import HeadBudgets, Score, SpanChoice
from longwatch.kernels.layout import Layout
from longwatch.kernels.sparse import SparseIndex, Sparsity, empty_scores

# Under a threshold, a block takes this much of each neighbour's share: queries between the probes look beside them.
NEIGHBOUR_WEIGHT = 0.1


@dataclass(frozen=True)
class _Stretch:
    """Consecutive sparse tiles of a step: of one span, or else each a span of its own."""

    tiles: slice
    stop: int  # the largest of their end positions
    span: range | None = None
    start: int = 0
    carried: dict[int, Any] | None = None


class Indexer:
    """Builds one layer's indexes."""

    def __init__(self, sparsity: Sparsity, layer: int, num_heads: int, device: torch.device) -> None:
        self.sparsity, self.layer, self._num_heads = sparsity, layer, num_heads
        self.heads = HeadBudgets(sparsity, layer, device) if sparsity.heads else None

    def build(self, layout: Layout, score: Score) -> SparseIndex:
        """The layout's K is already stored. Each chunk's `carried` is read, and updated for the next chunk."""
        sparsity, key_block, device = self.sparsity, self.sparsity.key_block, layout.positions.device
        block_starts = torch.arange(0, layout.sparse.max_stop, key_block, device=device)
        tile_stops = layout.sparse.table[:, 2, None, None] + sparsity.tile
        window = layout.sparse.max_stop if sparsity.mass >= 1 else max(sparsity.window, sparsity.tile)
        keep = (block_starts < sparsity.sinks) | (block_starts + key_block > tile_stops - window)
        keep, columns = keep.repeat(1, self._num_heads, 1), None
        if self.heads:
            keep |= self.heads.kept_by_position(block_starts, tile_stops)
            columns = self.heads.empty_columns(layout.sparse.count, layout.sparse.max_stop)
        for stretch in self._stretches(layout) if sparsity.depends_on_data else ():
            part = layout.only_sparse(stretch.tiles, stretch.stop)
            own = keep[stretch.tiles, :, : stretch.stop // key_block]
            if stretch.span is None:
                own |= self._probe_all(part, score)
            elif not self.heads or self.heads.must_probe(stretch.span):
                choice = self._span_choice(stretch, part, score)
                choice.mark(own, (stretch.start - choice.start) // key_block, sparsity.tile // key_block)
                self._probe_recent(own, part, choice.start, score)
                if columns is not None and choice.columns is not None:
                    columns[stretch.tiles, :, : choice.columns.shape[-1]] = choice.columns
        return SparseIndex.from_mask(key_block, keep & (block_starts < tile_stops), columns)

    def _stretches(self, layout: Layout) -> Iterator[_Stretch]:
        tile, number = self.sparsity.tile, 0
        singles = None  # they need nothing from each other, so one launch serves those of all chunks
        for starts, carried in layout.sparse_runs:
            while starts:
                span = self.sparsity.span(starts.start)
                count = min((span.stop - starts.start) // tile, len(starts))
                tiles, stop = slice(number, number := number + count), starts.start + count * tile
                if len(span) == 1 and not self.heads:
                    singles = singles or _Stretch(tiles, stop)
                    singles = _Stretch(slice(singles.tiles.start, number), max(singles.stop, stop))
                else:
                    if singles:
                        yield singles
                    yield _Stretch(tiles, stop, span, starts.start, carried)
                    singles = None
                starts = starts[count:]
        if singles:
            yield singles

    def _span_choice(self, stretch: _Stretch, part: Layout, score: Score) -> SpanChoice:
        """The carried one; or a new one at a span's start, and for a caller that carries nothing."""
        assert stretch.span
        if stretch.carried is not None and stretch.start != stretch.span.start:
            choice = stretch.carried[self.layer]
            assert choice.start == stretch.span.start, "a request computes a span from its first tile on"
            return choice
        first = part.only_sparse(slice(1), stretch.start + self.sparsity.tile)
        if self.heads:
            choice = self.heads.choose(first, score)
        else:
            choice = SpanChoice(stretch.start, self._probe_all(first, score)[0])
        if stretch.carried is not None:
            stretch.carried[self.layer] = choice
        return choice

    def _probe_all(self, part: Layout, score: Score) -> Tensor:
        scores = empty_scores(part, self._num_heads, self.sparsity)
        score(part, self.sparsity, scores, 0)
        return self._choose(scores)

    def _probe_recent(self, keep: Tensor, part: Layout, start: int, score: Score) -> None:
        """Add the keys from `start` on that matter. The sinks are weighed too, or a head at rest would keep all."""
        sparsity, stop = self.sparsity, part.sparse.max_stop
        if sparsity.mass == 0 or stop - start <= max(sparsity.window, sparsity.tile):
            return
        first = start // sparsity.key_block
        num_sinks = min(-(-sparsity.sinks // sparsity.key_block), first)
        scores = empty_scores(part, self._num_heads, sparsity, num_sinks + keep.shape[-1] - first)
        if num_sinks:
            score(replace(part, keys=range(num_sinks * sparsity.key_block)), sparsity, scores, 0)
        score(replace(part, keys=range(start, stop)), sparsity, scores, first - num_sinks)
        limit = self.heads.max_recent_blocks if self.heads else None
        keep[..., first:] |= self._choose(scores, limit)[..., num_sinks:]

    def _choose(self, scores: Tensor, limit: Tensor | None = None) -> Tensor:
        """bool [tiles, heads, blocks], from scores [tiles, heads, probes, blocks] that begin with the sinks'."""
        threshold = self.sparsity.threshold
        return self._hold_mass(scores, limit) if threshold is None else self._pass_threshold(scores, threshold)

    def _pass_threshold(self, scores: Tensor, threshold: float) -> Tensor:
        """Those whose share of the probes' attention, the sinks' apart, is at least `threshold` / √blocks.

        A head that rests on the sinks still says something with the little that it gives to other keys. The share is
        a root mean square, since a mean would drown the one query that copies from afar.
        """
        num_sinks = -(-self.sparsity.sinks // self.sparsity.key_block)
        num_blocks = (scores[:, :, -1] > -torch.inf).sum(-1, keepdim=True)
        # A probe among the sinks sees nothing else, and gives NaN.
        shares = self._mean(scores[..., num_sinks:].softmax(-1).nan_to_num_().square_()).sqrt_()
        padded = pad(shares, (1, 1))
        shares = shares * (1 - 2 * NEIGHBOUR_WEIGHT) + (padded[..., :-2] + padded[..., 2:]) * NEIGHBOUR_WEIGHT
        return pad(shares * num_blocks.sqrt() >= threshold, (scores.shape[-1] - shares.shape[-1], 0), value=True)

    def _hold_mass(self, scores: Tensor, limit: Tensor | None) -> Tensor:
        """The fewest that hold `mass` of the probes' mean attention, `limit` at most."""
        mass, order = self._mean(scores.softmax(-1)).sort(dim=-1, descending=True, stable=True)
        needed = mass.cumsum(-1) - mass < self.sparsity.mass
        if limit is not None:
            needed &= torch.arange(needed.shape[-1], device=needed.device) < limit
        return torch.empty_like(needed).scatter_(-1, order, needed)

    def _mean(self, by_probe: Tensor) -> Tensor:
        """A running sum adds in a fixed order. `mean` would round with the tensor's width, and so with the batch."""
        return by_probe.cumsum_(-2)[:, :, -1] / self.sparsity.num_probes
