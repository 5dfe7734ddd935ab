"""The innermost loops over the paged cache, each compiled for one storage type and head size when first wanted.

They read every vector once, where it lies, and ask for later ones ahead of time, since no hardware can guess the next
block. They are plain LLVM, which compiles in a moment; Numba would take seconds for each variant.

A *run* is some consecutive slots of one block and head, as three words: the addresses of its vectors and of its
scales, and their count. A *bundle* is up to BUNDLE query heads that share a KV head; its scores are [keys, BUNDLE].
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import zip_longest
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from longwatch.kernels.cpu.compiled_cache import address_of_function
from longwatch.kernels.cpu.product import BLOCK, Arithmetic, define_function, emit_round
from longwatch.kernels.cpu.simd import (
    FLOATS,
    LANES,
    WORD,
    constant,
    emit_address,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_shuffle,
    emit_splat,
    emit_store,
)
from longwatch.kernels.cpu.storage import E4M3, E4M3_SHORTFALL, E5M2, ITEM_BYTES, STORED_AS, emit_widen_bits

BUNDLE = 4
MAX_RUN = 16  # keeps the look ahead short where blocks are long
RUNS_AHEAD = 4  # a list of runs goes on for so many past its end
NUM_SUMS = BLOCK.rows * BLOCK.panels  # vectors that stay in registers beside the operands
_BYTES_AHEAD = 4096
_KEYS = LANES // BUNDLE  # whose scores fill a vector
_FLOAT = ir.FloatType()
_LINE_BYTES = 64


class Shape(NamedTuple):
    kind: int
    head_dim: int
    num_members: int = 1  # of a bundle
    arithmetic: Arithmetic = Arithmetic.FLOAT32  # of a copy

    @property
    def row_bytes(self) -> int:
        return self.head_dim * ITEM_BYTES[self.kind]

    @property
    def columns(self) -> range:
        """Where a row's vectors start. In float32 a row is padded with zeros to the range's stop."""
        return range(0, -(-self.head_dim // LANES) * LANES, LANES)

    @property
    def has_scales(self) -> bool:
        return self.kind in (E4M3, E5M2)


def copy_run(builder: Any, shape: Shape, out: Any, vectors: Any, scales: Any, count: Any) -> None:
    """out[key] = the key's vector as words of the shape's arithmetic. It may spoil half a line after them."""
    with cgutils.for_range(builder, count) as key:
        lines = [vector for _, vector in _read(builder, shape, vectors, key.index, shape.columns)]
        if shape.has_scales:
            scale = _read_scales(builder, shape, scales, key.index, 1)
            lines = [builder.fmul(line, scale) for line in lines]
        row_bytes = 4 * shape.columns.stop
        if shape.arithmetic != Arithmetic.FLOAT32:
            pairs = zip_longest(lines[::2], lines[1::2], fillvalue=constant(FLOATS, 0.0))
            lines = [emit_round(builder, shape.arithmetic, *pair, interleave=False) for pair in pairs]
            row_bytes //= 2
        for number, line in enumerate(lines):
            emit_store(builder, emit_address(builder, out, (key.index, row_bytes), (number, _LINE_BYTES)), line)


def score_runs(builder: Any, shape: Shape, runs: Any, num_runs: Any, scores: Any, queries: Any) -> None:
    """scores[key, member] = queries[member] · key. It may spoil the vector that follows the scores."""
    zero, members = constant(FLOATS, 0.0), range(shape.num_members)
    with _each_run(builder, shape, runs, num_runs, scores) as run:
        for first, count in _in_fours(builder, run.count):
            sums = [[zero] * _KEYS for _ in members]
            for number in range(count):
                key = builder.add(first, WORD(number))
                _fetch(builder, run.ahead, key, shape.row_bytes)
                for column, vector in _read(builder, shape, run.vectors, key, shape.columns):
                    for member, own in enumerate(sums):
                        query = emit_load(
                            builder, emit_address(builder, queries, (member * shape.columns.stop + column, 4))
                        )
                        own[number] = emit_fma(builder, query, vector, own[number])
            by_member = [_add_lanes(builder, own, 4) for own in sums] + [zero] * (BUNDLE - shape.num_members)
            totals = _add_lanes(builder, by_member, 1)
            if shape.has_scales:
                totals = builder.fmul(totals, _read_scales(builder, shape, run.scales, first, count))
            emit_store(builder, emit_address(builder, run.scores, (first, 4 * BUNDLE)), totals)


def weigh_runs(builder: Any, shape: Shape, runs: Any, num_runs: Any, weights: Any, sums: Any) -> None:
    """sums[member] += weights[key, member] * value, in order of the keys. The weights are spoilt."""
    at_once = 1 << (NUM_SUMS // shape.num_members).bit_length() - 1
    with _each_run(builder, shape, runs, num_runs, weights) as run:
        for first, count in _in_fours(builder, run.count) if shape.has_scales else ():
            place = emit_address(builder, run.scores, (first, 4 * BUNDLE))
            scaled = builder.fmul(emit_load(builder, place), _read_scales(builder, shape, run.scales, first, count))
            emit_store(builder, place, emit_shuffle(builder, scaled, scaled, range(count * BUNDLE)))
        for first in range(0, len(shape.columns), at_once):
            _weigh_columns(builder, shape, run, shape.columns[first : first + at_once], sums)


@cache
def address_of_loop(loop: Callable[..., None], variant: tuple[int, ...] | int) -> int:
    """`loop(builder, variant, ...)` as a C function, whose arguments are the further ones, all 64-bit integers."""
    name = "_".join([loop.__name__, *(f"{n:d}" for n in (variant if isinstance(variant, tuple) else [variant]))])
    return address_of_function(name, lambda module: define_loop(module, name, loop, variant))


def define_loop(module: Any, name: str, loop: Callable[..., None], variant: tuple[int, ...] | int) -> None:
    define_function(module, name, loop.__code__.co_argcount - 2, lambda builder, *rest: loop(builder, variant, *rest))


class _Run(NamedTuple):
    vectors: Any
    scales: Any
    count: Any
    ahead: Any  # the vectors of a later run
    scores: Any  # of this run's first key


@contextmanager
def _each_run(builder: Any, shape: Shape, runs: Any, num_runs: Any, scores: Any) -> Iterator[_Run]:
    cursor = cgutils.alloca_once_value(builder, scores)
    lead = min(-(-_BYTES_AHEAD // (MAX_RUN * shape.row_bytes)), RUNS_AHEAD)
    with cgutils.for_range(builder, num_runs) as run:
        vectors, scales, count, ahead, scales_ahead = (
            emit_load(builder, emit_address(builder, runs, (run.index, 24), (word, 8)), WORD)
            for word in (0, 1, 2, 3 * lead, 3 * lead + 1)
        )
        if shape.has_scales:
            emit_prefetch(builder, emit_address(builder, scales_ahead))
        own_scores = builder.load(cursor)
        builder.store(builder.add(own_scores, builder.mul(count, WORD(4 * BUNDLE))), cursor)
        yield _Run(vectors, scales, count, ahead, own_scores)


def _in_fours(builder: Any, num_keys: Any) -> Iterator[tuple[Any, int]]:
    """Emits a loop over whole fours of keys, and one over the rest. Yields each one's first key and count."""
    whole = builder.and_(num_keys, WORD(-_KEYS))
    for start, stop, count in ((WORD(0), whole, _KEYS), (whole, num_keys, 1)):
        with cgutils.for_range_slice(builder, start, stop, WORD(count)) as (first, _):
            yield first, count


def _weigh_columns(builder: Any, shape: Shape, run: _Run, columns: range, sums: Any) -> None:
    members = range(shape.num_members)
    places = {(m, c): emit_address(builder, sums, (m * shape.columns.stop + c, 4)) for m in members for c in columns}
    totals = {where: cgutils.alloca_once_value(builder, emit_load(builder, place)) for where, place in places.items()}
    # Each pass asks for its share of the later run, front to back, which keeps memory evenly busy.
    share = builder.add(run.ahead, builder.mul(run.count, WORD(columns.start * ITEM_BYTES[shape.kind])))
    with cgutils.for_range(builder, run.count) as key:
        _fetch(builder, share, key.index, LANES * len(columns) * ITEM_BYTES[shape.kind])
        weights = [
            emit_load(builder, emit_address(builder, run.scores, (key.index, 4 * BUNDLE), (m, 4)), _FLOAT)
            for m in members
        ]
        for column, vector in _read(builder, shape, run.vectors, key.index, columns):
            for member, weight in enumerate(weights):
                total = totals[member, column]
                builder.store(emit_fma(builder, emit_splat(builder, weight), vector, builder.load(total)), total)
    for where, place in places.items():
        emit_store(builder, place, builder.load(totals[where]))


def _fetch(builder: Any, address: Any, row: Any, row_bytes: int) -> None:
    for offset in range(0, row_bytes, _LINE_BYTES):
        emit_prefetch(builder, emit_address(builder, address, (row, row_bytes), (offset, 1)))


def _read(builder: Any, shape: Shape, vectors: Any, key: Any, columns: range) -> Iterator[tuple[int, Any]]:
    """Each column with its vector, not yet scaled. Lanes past the row's end are 0, and their memory is not touched."""
    for start in columns[::2]:  # two at once, since fp8 is decoded in 16-bit lanes
        num_lanes = min(2 * LANES, columns.stop - start)
        count = min(shape.head_dim - start, num_lanes)
        stored_as = ir.VectorType(STORED_AS[shape.kind].element, count)
        source = emit_address(builder, vectors, (key, shape.row_bytes), (start, ITEM_BYTES[shape.kind]))
        lanes = [min(lane, count) for lane in range(num_lanes)]
        stored = emit_shuffle(builder, emit_load(builder, source, stored_as), ir.Constant(stored_as, None), lanes)
        wide = emit_widen_bits(builder, stored, shape.kind)
        for lane in range(0, num_lanes, LANES):
            yield start + lane, emit_shuffle(builder, wide, wide, range(lane, lane + LANES))


def _read_scales(builder: Any, shape: Shape, scales: Any, first: Any, count: int) -> Any:
    """Those of `count` keys, spread evenly over a vector."""
    own = emit_load(builder, emit_address(builder, scales, (first, 4)), ir.VectorType(_FLOAT, count))
    if shape.kind == E4M3:
        own = builder.fmul(own, constant(own.type, E4M3_SHORTFALL))
    return emit_shuffle(builder, own, own, [lane * count // LANES for lane in range(LANES)])


def _add_lanes(builder: Any, four: list[Any], step: int) -> Any:
    """Sum each vector's lanes in fours that are `step` apart. Vector i's sums take the i-th place of each four."""

    def halve(a: Any, b: Any, places: tuple[tuple[int, ...], ...]) -> Any:
        def pick(chosen: tuple[int, ...]) -> Any:
            """Of each four, these places: a's are 0 to 3, and b's 4 to 7."""
            moves = [(lane // step % 4, chosen[lane // step % 4]) for lane in range(LANES)]
            lanes = [lane + (old % 4 - new) * step + old // 4 * LANES for lane, (new, old) in enumerate(moves)]
            return emit_shuffle(builder, a, b, lanes)

        return builder.fadd(*map(pick, places))

    halves, neighbours = ((0, 1, 4, 5), (2, 3, 6, 7)), ((0, 2, 4, 6), (1, 3, 5, 7))
    return halve(halve(four[0], four[1], halves), halve(four[2], four[3], halves), neighbours)
