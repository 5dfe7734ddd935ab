"""The loops of prefill attention, each compiled for one head size and arithmetic when first wanted.

A *panel* is 16 queries, one a lane. Its scores are [keys, 16], so softmax runs down the lanes, and neither K nor V is
ever transposed. Its state is these lines of 16 words: the scaled queries [width], the weighted sums [width], the peak
score, the total weight, and each query's distance from the start of its tile. The loops take a *band* of panels at
once, which shares each load of K and V.
"""

import math
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from longwatch.kernels.cpu.product import Arithmetic, Block, Operands, emit_product, emit_round
from longwatch.kernels.cpu.simd import (
    EXP2_SERIES,
    FLOATS,
    INTS,
    LANES,
    ROUGH_EXP2_SERIES,
    WORD,
    constant,
    emit_address,
    emit_exp,
    emit_fma,
    emit_load,
    emit_max,
    emit_splat,
    emit_store,
)

SPAN = 64  # keys handled at once
SCORE_LINES = SPAN + 1  # of a panel: keys are weighed in pairs, so an odd count needs one more
_LINE = 4 * LANES


class Band(NamedTuple):
    arithmetic: Arithmetic
    head_dim: int
    rows: int  # of the product's block of sums
    num_panels: int

    @property
    def width(self) -> int:
        return -(-self.head_dim // LANES) * LANES

    @property
    def panel_bytes(self) -> int:
        return (2 * self.width + 3) * _LINE

    @property
    def packing(self) -> int:
        """The numbers in a word."""
        return 1 if self.arithmetic == Arithmetic.FLOAT32 else 2


def score_band(builder: Any, band: Band, state: Any, scores: Any, keys: Any, count: Any) -> None:
    """scores[panel, key] = key · query."""
    out = (scores, _LINE, SCORE_LINES * _LINE)
    left, right = (keys, 4 * band.width // band.packing, 4), (state, _LINE, band.panel_bytes)
    operands = Operands(*out, *left, *right, count, band.num_panels, -(-band.head_dim // band.packing), 0)
    emit_product(builder, band.arithmetic, operands, block=Block(band.rows, band.num_panels))


def mask_band(builder: Any, band: Band, state: Any, scores: Any, count: Any, lead: Any, window: Any) -> None:
    """Hide the keys that a query does not see. The tile's first query is at key number `lead`."""

    def spread(number: Any) -> Any:
        return emit_splat(builder, builder.trunc(number, INTS.element))

    with cgutils.for_range(builder, count) as key:
        for panel in range(band.num_panels):
            distances = emit_load(builder, _state_line(builder, band, state, panel, 2 * band.width + 2), INTS)
            age = builder.add(distances, spread(builder.sub(lead, key.index)))
            seen = builder.icmp_unsigned("<", age, spread(window))  # a future key's age wraps round
            place = _score_line(builder, scores, panel, key.index)
            emit_store(builder, place, builder.select(seen, emit_load(builder, place), constant(FLOATS, -math.inf)))


def weigh_band(builder: Any, band: Band, state: Any, scores: Any, count: Any, values: Any) -> None:
    """One step of the running softmax. It spoils the scores. If `values` is 0, only peaks and totals are updated."""
    panels = range(band.num_panels)
    peak_lines, total_lines = (
        [_state_line(builder, band, state, panel, 2 * band.width + line) for panel in panels] for line in (0, 1)
    )
    peaks = [cgutils.alloca_once_value(builder, emit_load(builder, line)) for line in peak_lines]
    with cgutils.for_range(builder, count) as key:
        for panel, peak in enumerate(peaks):
            score = emit_load(builder, _score_line(builder, scores, panel, key.index))
            builder.store(emit_max(builder, score, builder.load(peak)), peak)
    peaks = [builder.load(peak) for peak in peaks]
    totals = _exponentiate(builder, band, scores, count, peaks)
    decays = [emit_exp(builder, builder.fsub(emit_load(builder, peak_lines[p]), peaks[p])) for p in panels]
    for panel in panels:
        emit_store(builder, peak_lines[panel], peaks[panel])
        total = emit_fma(builder, emit_load(builder, total_lines[panel]), decays[panel], totals[panel])
        emit_store(builder, total_lines[panel], total)
    with builder.if_then(cgutils.is_not_null(builder, values)):
        sums = builder.add(state, WORD(band.width * _LINE))
        for panel, decay in enumerate(decays):
            # Far into a context, peaks seldom rise.
            rose = builder.bitcast(builder.fcmp_unordered("!=", decay, constant(FLOATS, 1.0)), ir.IntType(LANES))
            with (
                builder.if_then(cgutils.is_not_null(builder, rose)),
                cgutils.for_range(builder, WORD(band.head_dim)) as line,
            ):
                place = _state_line(builder, band, sums, panel, line.index)
                emit_store(builder, place, builder.fmul(emit_load(builder, place), decay))
        out, left = (sums, _LINE, band.panel_bytes), (values, 4, 4 * band.width)
        depth = count if band.packing == 1 else _num_pairs(builder, count)
        operands = Operands(*out, *left, scores, _LINE, SCORE_LINES * _LINE, band.head_dim, band.num_panels, depth, 1)
        emit_product(builder, band.arithmetic, operands, block=Block(band.rows, band.num_panels))


def pair_rows(builder: Any, arithmetic: Arithmetic, start: Any, num_rows: Any, width: Any) -> None:
    """Round rows 2i and 2i + 1 of floats to row i of bf16 words. An odd last row is paired with zeros."""
    row_bytes = builder.mul(width, WORD(4))
    with (
        cgutils.for_range(builder, _num_pairs(builder, num_rows)) as pair,
        cgutils.for_range_slice(builder, WORD(0), row_bytes, WORD(_LINE)) as (offset, _),
    ):
        even = builder.add(pair.index, pair.index)
        odd = builder.add(even, WORD(1))
        a, b, target = (emit_address(builder, start, (row, row_bytes), (offset, 1)) for row in (even, odd, pair.index))
        second = builder.select(builder.icmp_signed("<", odd, num_rows), emit_load(builder, b), constant(FLOATS, 0.0))
        emit_store(builder, target, emit_round(builder, arithmetic, emit_load(builder, a), second, interleave=True))


def _exponentiate(builder: Any, band: Band, scores: Any, count: Any, peaks: list[Any]) -> list[Any]:
    """Turn the scores into words of exp(score - peak), and return each panel's total."""
    series = EXP2_SERIES if band.packing == 1 else ROUGH_EXP2_SERIES
    totals = [cgutils.alloca_once_value(builder, constant(FLOATS, 0.0)) for _ in peaks]
    for panel in range(band.num_panels):
        emit_store(builder, _score_line(builder, scores, panel, count), constant(FLOATS, -math.inf))
    with cgutils.for_range(builder, _num_pairs(builder, count)) as pair:
        even = builder.add(pair.index, pair.index)
        for panel, (peak, total) in enumerate(zip(peaks, totals, strict=True)):
            places = [_score_line(builder, scores, panel, key) for key in (even, builder.add(even, WORD(1)))]
            weights = [emit_exp(builder, builder.fsub(emit_load(builder, place), peak), series) for place in places]
            builder.store(builder.fadd(builder.load(total), builder.fadd(*weights)), total)
            if band.packing == 2:
                places = [_score_line(builder, scores, panel, pair.index)]
                weights = [emit_round(builder, band.arithmetic, *weights, interleave=True)]
            for place, weight in zip(places, weights, strict=True):
                emit_store(builder, place, weight)
    return [builder.load(total) for total in totals]


def _num_pairs(builder: Any, count: Any) -> Any:
    return builder.lshr(builder.add(count, WORD(1)), WORD(1))


def _state_line(builder: Any, band: Band, state: Any, panel: int, line: Any) -> Any:
    return emit_address(builder, state, (panel, band.panel_bytes), (line, _LINE))


def _score_line(builder: Any, scores: Any, panel: int, key: Any) -> Any:
    return emit_address(builder, scores, (panel, SCORE_LINES * _LINE), (key, _LINE))
