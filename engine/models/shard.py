"""One rank's share of a model. Matrices are split by output features and results are gathered, so no sum is split."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor

from longwatch.engine.models.architecture import ModelConfig
from longwatch.kernels.weight import QuantisedMatrix

Rows = TypeVar("Rows", bound=Tensor | QuantisedMatrix)


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    num_ranks: int = 1
    # (this rank's columns, each rank's number of columns) -> all of them. Every rank must make the same calls.
    all_gather: Callable[[Tensor, Sequence[int]], Tensor] | None = None

    def union(self, marks: Tensor) -> Tensor:
        """bool [N]: the places that any rank has marked."""
        return self.split(self.num_ranks).gather(marks[:, None].byte()).bool().any(1)

    def split(self, total: int) -> "Split":
        return Split(self, _deal(range(total), self.num_ranks))

    def split_heads(self, config: ModelConfig, width: int = 1) -> tuple["Split", "Split"]:
        """The query heads and the KV heads, `width` features each.

        The kernels need equally many query heads for each KV head. So a rank has whole KV heads with all their query
        heads; or, with more ranks than KV heads, a copy of one and some of its query heads.
        """
        group = config.num_heads // config.num_kv_heads
        heads: list[range] = []
        for part in _deal(range(config.num_kv_heads), min(self.num_ranks, config.num_kv_heads)):
            num_sharing = max(len(range(part.start, self.num_ranks, config.num_kv_heads)), 1)
            heads += _deal(range(part.start * group, part.stop * group), num_sharing)
        kv_heads = [range(own.start // group, -(-own.stop // group)) for own in heads]
        q, kv = ([range(own.start * width, own.stop * width) for own in parts] for parts in (heads, kv_heads))
        return Split(self, q), Split(self, kv)


ONE_RANK = Shard()


@dataclass(frozen=True)
class Split:
    """Which of some features each rank computes."""

    shard: Shard
    parts: Sequence[range]

    @property
    def own(self) -> range:
        return self.parts[self.shard.rank]

    @property
    def total(self) -> int:
        return self.parts[-1].stop

    def take(self, whole: Rows) -> Rows:
        """This rank's rows: a copy, since a view would keep the others alive."""
        return whole if len(self.parts) == 1 else whole[torch.arange(self.own.start, self.own.stop)]  # type: ignore[return-value]

    def gather(self, x: Tensor) -> Tensor:
        """[T, own features] -> [T, all features]."""
        return self.shard.all_gather(x, [len(part) for part in self.parts]) if self.shard.all_gather else x

    def look_up(self, ids: Tensor, own_rows: Callable[[Tensor], Tensor]) -> Tensor:
        """Rows of a table that is split so. Each rank looks every id up, and the owner's result is kept."""
        if not self.shard.all_gather:
            return own_rows(ids)
        rows = own_rows((ids - self.own.start).clamp(0, len(self.own) - 1))
        by_rank = self.shard.all_gather(rows, [rows.shape[1]] * len(self.parts)).unflatten(1, (len(self.parts), -1))
        owners = sum(ids >= part.stop for part in self.parts)
        return by_rank[torch.arange(len(ids), device=ids.device), owners]


def _deal(items: range, count: int) -> list[range]:
    return [items[start:stop] for start, stop in pairwise(len(items) * n // count for n in range(count + 1))]
