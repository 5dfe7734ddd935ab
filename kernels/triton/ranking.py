"""Finds the largest values of a row without sorting it, as steps of a kernel. Of equal values the first ones win.

A row lies in memory and is read `lanes` values at a time, so its sums are made in an order that only its own length
decides. A value weighs itself `by_mass`, and otherwise 1. The winners are the fewest whose weights reach the `goal`.
"""

import triton
import triton.language as tl

from longwatch.kernels.triton.softmax import NO_LOGIT, TINY

_SIGN = tl.constexpr(2**31)


@triton.jit
def find_cut(row: tl.tensor, count: tl.tensor, goal: tl.tensor, by_mass: tl.constexpr, lanes: tl.constexpr) -> tl.tuple:
    """The least winner's bits, found four at a time, and the weight of all that is larger."""
    cut, above = tl.full([], 0, tl.uint32), tl.full([], 0.0, tl.float32)
    digits = tl.arange(0, 16).to(tl.uint32)
    for turn in range(8):
        shift = tl.cast(28 - 4 * turn, tl.uint32)
        bounds = (cut | (digits << shift))[:, None]
        weights = tl.full([16, lanes], 0.0, tl.float32)
        for start in range(0, count, lanes):
            places = start + tl.arange(0, lanes)
            values = tl.load(row + places, places < count, 0).to(tl.float32)
            own = values if by_mass else (places < count).to(tl.float32)
            weights += tl.where(_ordered_bits(values)[None, :] >= bounds, own[None, :], 0.0)
        totals = tl.sum(weights, 1)
        cut |= tl.max(tl.where(totals >= goal, digits, 0), 0) << shift
        above = tl.maximum(above, tl.max(tl.where(totals < goal, totals, 0.0), 0))
    return cut, above


@triton.jit
def find_winners(
    row: tl.tensor,
    places: tl.tensor,
    count: tl.tensor,
    goal: tl.tensor,
    found: tl.tuple,
    num_ties: tl.tensor,
    by_mass: tl.constexpr,
) -> tl.tuple:
    """Which of the next `places` win, given `find_cut`'s result and the ties so far; and the ties with these."""
    cut, above = found
    values = tl.load(row + places, places < count, 0).to(tl.float32)
    bits = _ordered_bits(values)
    ties = ((places < count) & (bits == cut)).to(tl.int32)
    before = (num_ties + tl.cumsum(ties, 0) - ties).to(tl.float32)
    has_room = above + (before * values if by_mass else before) < goal
    return (places < count) & ((bits > cut) | ((bits == cut) & has_room)), num_ties + tl.sum(ties, 0)


@triton.jit
def append(entries: tl.tensor, length: tl.tensor, values: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Store the wanted values after the list's `length` entries, and return its new length."""
    ones = wanted.to(tl.int32)
    tl.store(entries + length + tl.cumsum(ones, 0) - 1, values, wanted)
    return length + tl.sum(ones, 0)


@triton.jit
def load_budget(budgets: tl.tensor, head: tl.tensor) -> tl.tuple:
    """A head's row of `HeadBudgets.table`."""
    row = budgets + 7 * head
    chosen = tl.load(row), tl.load(row + 1), tl.load(row + 2)
    return chosen, tl.load(row + 3), tl.load(row + 4), tl.load(row + 5), tl.load(row + 6)


@triton.jit
def load_scores(
    scores: tl.tensor, width: tl.tensor, blocks: tl.tensor, count: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """[probes, blocks] of one head's scores, with -inf for what it lacks."""
    probes = tl.arange(0, spec.padded_probes)[:, None]
    inside = (probes < spec.num_probes) & (blocks < count)[None, :]
    return tl.load(scores + probes * width + blocks[None, :], inside, -float("inf"))


@triton.jit
def softmax_terms(scores: tl.tensor, width: tl.tensor, count: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """Each probe's highest score, and its sum of exp(score - highest)."""
    highest = tl.full([spec.padded_probes], NO_LOGIT, tl.float32)
    total = tl.full([spec.padded_probes], 0.0, tl.float32)
    for start in range(0, count, spec.score_lanes):
        own = load_scores(scores, width, start + tl.arange(0, spec.score_lanes), count, spec)
        higher = tl.maximum(highest, tl.max(own, 1))
        total = total * tl.exp(highest - higher) + tl.sum(tl.exp(own - higher[:, None]), 1)
        highest = higher
    return highest, tl.maximum(total, TINY)


@triton.jit
def _ordered_bits(values: tl.tensor) -> tl.tensor:
    """uint32 that compare as the floats do."""
    bits = values.to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) | -_SIGN)).to(tl.uint32, bitcast=True)
