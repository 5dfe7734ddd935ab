"""MInference's per-head patterns: vertical-slash, A-shape and block-sparse. H is the query heads."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from longwatch.kernels.layout import Layout
from longwatch.kernels.sparse import HeadKind, Sparsity, empty_scores

NUM_PROBES = 64  # the last queries of a span's first tile
KEYS_AT_ONCE = 8192  # whose logits exist together. It is fixed, so that sums round the same way in every run.
_LEAST_LOG_WEIGHT = -60.0  # an exponential that underflows takes ten times as long on a CPU

# A back end's `score_key_blocks` for the step's queries: (layout, sparsity, scores, first block).
Score = Callable[[Layout, Sparsity, Tensor, int], None]


@dataclass(frozen=True)
class SpanChoice:
    """The keys that a span's first tile chose for all of the span's tiles."""

    start: int
    blocks: Tensor  # bool [H, key blocks up to that tile's end]
    sliding: Tensor | None = None  # the same, but moving on with the tile; it starts one tile before position 0
    columns: Tensor | None = None  # int64 [H, max columns], ascending but for -1

    def mark(self, keep: Tensor, shift: int, step: int) -> None:
        """Set the blocks in keep [tiles, H, blocks]. Its tiles are `step` blocks apart, from `shift` after ours."""
        keep[..., : self.blocks.shape[-1]] |= self.blocks
        if self.sliding is not None:
            num_tiles, _, width = keep.shape
            last_shift = shift + (num_tiles - 1) * step
            # Windows one tile apart show the mask from the last tile back to the first.
            views = pad(self.sliding, (last_shift, last_shift))[:, step:].unfold(-1, width, step)[:, :num_tiles]
            keep |= views.flip(1).transpose(0, 1)


class HeadBudgets:
    """One layer's patterns, as [H, 1] tensors that are 0 for the heads of another kind."""

    def __init__(self, sparsity: Sparsity, layer: int, device: torch.device) -> None:
        self._sparsity, heads, key_block = sparsity, sparsity.heads[layer], sparsity.key_block

        def sizes(kind: HeadKind) -> Tensor:
            # Clipped to what any position can reach, so that a file's huge number cannot overflow.
            rows = [(min(h.fixed, 2**40), min(h.sliding, 2**40)) if h.kind == kind else (0, 0) for h in heads]
            return torch.tensor(rows).T[..., None]

        columns, diagonals = sizes("vertical_and_slash")
        sinks, window = sizes("stream_llm")
        blocks = sizes("block_sparse")[0]
        whole_until = torch.maximum(torch.maximum(columns, diagonals), blocks * key_block)
        probing = [int(until) for until in whole_until if until]
        self.probe_from = min(probing, default=None)
        # What the settings keep anyway counts against a head's budget.
        self.num_forced_diagonals = max(sparsity.window - sparsity.tile, 0)
        free = [(columns - sparsity.sinks).clamp(min=0), (diagonals - self.num_forced_diagonals).clamp(min=0), blocks]
        self._most = [int(counts.max()) for counts in free]
        # Only now one rank's heads: `topk` breaks ties by `_most`, which must not depend on the number of ranks.
        own = list(sparsity.own_heads or range(len(heads)))
        self._budgets = [counts[own].to(device) for counts in free]
        self._sinks, self._window, self._whole_until = (each[own].to(device) for each in (sinks, window, whole_until))
        self.max_recent_blocks = (blocks - (columns + diagonals) // -key_block)[own].to(device)
        # For kernels, int32 [H, 7]. No context has 2**30 keys.
        by_head = [*self._budgets, self._sinks, self._window, self._whole_until, self.max_recent_blocks]
        self.table, self.max_columns = torch.cat(by_head, 1).clamp(max=2**30).int(), self._most[0]

    def kept_by_position(self, block_starts: Tensor, tile_stops: Tensor) -> Tensor:
        """bool [tiles, H, blocks]: sinks and windows, and everything while a head's budget covers all keys."""
        first_seen = tile_stops - self._sparsity.tile + 1 - self._window  # by the tile's first query
        first_seen = torch.where(tile_stops <= self._whole_until, 0, first_seen)
        return (block_starts < self._sinks) | (block_starts + self._sparsity.key_block > first_seen)

    def must_probe(self, span: range) -> bool:
        return self.probe_from is not None and span.stop > self.probe_from

    def empty_columns(self, num_tiles: int, max_stop: int) -> Tensor:
        shape = (num_tiles, len(self._sinks), max(min(self._most[0], max_stop), 1))
        return torch.full(shape, -1, device=self._sinks.device)

    def choose(self, first: Layout, score: Score) -> SpanChoice:
        """Rank columns, diagonals and blocks by the probes of the layout's one tile."""
        sparsity, stop = self._sparsity, first.sparse.max_stop
        tile, key_block, num_heads = sparsity.tile, sparsity.key_block, len(self._sinks)
        by_column, by_diagonal, by_block = self._measure(first, score)
        by_column[:, : sparsity.sinks] = -1
        by_diagonal[:, max(stop - self.num_forced_diagonals, 0) :] = -1
        columns, diagonals, blocks = (
            _top(values, counts, most)
            for values, counts, most in zip((by_column, by_diagonal, by_block), self._budgets, self._most, strict=True)
        )

        def mask(chosen: Tensor, size: int) -> Tensor:
            """-1 lands in a spare first place."""
            marks = torch.zeros(num_heads, size + 1, dtype=torch.bool, device=chosen.device)
            return marks.scatter_(-1, chosen + 1, True)[:, 1:]

        # A diagonal that meets the tile's last query at key j meets its first at j + 1 - tile.
        offsets = torch.arange(0, tile + 1, key_block, device=diagonals.device).clamp(max=tile - 1)
        crossed = torch.where(diagonals[..., None] < 0, -1, (diagonals[..., None] + 1 + offsets) // key_block)
        sliding = mask(crossed.flatten(1), (stop + tile) // key_block)
        return SpanChoice(stop - tile, mask(blocks, stop // key_block), sliding, columns.sort().values)

    def _measure(self, first: Layout, score: Score) -> tuple[Tensor, Tensor, Tensor]:
        """Summed probability by column and by diagonal [H, keys], and mean logit by block [H, blocks].

        A diagonal is numbered by the key at which it meets the last probe. A block's mean logit is the product of the
        pooled probes and its pooled keys.
        """
        sparsity, stop, num_heads = self._sparsity, first.sparse.max_stop, len(self._sinks)
        count, key_block = min(NUM_PROBES, sparsity.tile), sparsity.key_block
        table = first.sparse.table.clone()
        table[:, 1:3] += sparsity.tile - count
        table[:, 3] = count
        probes = replace(first, sparse=replace(first.sparse, table=table, max_length=count))
        every_query = replace(sparsity, tile=count, probe_stride=1)
        single_keys = replace(every_query, key_block=1)

        scores = empty_scores(probes, num_heads, every_query)
        score(probes, every_query, scores, 0)
        log_sums = scores[0].logsumexp(-1, keepdim=True)
        by_column, by_diagonal = scores.new_empty(num_heads, stop), scores.new_zeros(num_heads, stop + count)
        by_block = scores.new_zeros(num_heads, stop // key_block)
        step = KEYS_AT_ONCE // key_block * key_block
        for start in range(0, stop, step):
            size = min(step, stop - start)
            padded = empty_scores(probes, num_heads, single_keys, count + size + count)
            score(replace(probes, keys=range(start, start + size)), single_keys, padded, start - count)
            own = padded[0, :, :, count:-count]
            if self._most[2]:
                pooled = own.mean(1).unflatten(-1, (-1, key_block)).mean(-1)
                by_block[:, start // key_block : (start + size) // key_block] = pooled
            padded.sub_(log_sums).clamp_(min=_LEAST_LOG_WEIGHT).exp_()
            by_column[:, start : start + size] = own.sum(1)
            # Each probe's row is read from one key later than the row above, which lines the diagonals up.
            skewed = padded.as_strided((num_heads, count, size + count - 1), (own.stride(0), own.stride(1) + 1, 1), 1)
            by_diagonal[:, start : start + size + count - 1] += skewed.sum(1)
        return by_column, by_diagonal[:, :stop], by_block


def _top(values: Tensor, counts: Tensor, most: int) -> Tensor:
    """The places of each row's `counts` largest values, and then -1."""
    places = values.topk(min(most, values.shape[-1])).indices
    return places.masked_fill(torch.arange(places.shape[-1], device=places.device) >= counts, -1)
