"""The innermost loops over the paged cache, each compiled for one storage type and head size when first wanted.

They read every vector once, where it lies, and ask for later ones ahead of time, since no hardware can guess the next
block. They are plain LLVM, which compiles in a moment; Numba would take seconds for each variant.

A *run* is some consecutive slots of one block and head, as three words: the addresses of its vectors and of its
scales, and their count. A *bundle* is up to BUNDLE query heads that share a KV head; its scores are [keys, BUNDLE].
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from longwatch.kernels.cpu.compiled_cache import address_of_function
from longwatch.kernels.cpu.simd import (
    FLOATS,
    INTS,
    LANES,
    constant,
    emit_fma,
    emit_fold,
    emit_load,
    emit_prefetch,
    emit_shuffle,
    emit_splat,
    emit_store,
)
from longwatch.kernels.cpu.storage import E4M3, E4M3_SHORTFALL, E5M2, ITEM_BYTES, STORED_AS, emit_widen_bits

BUNDLE = 4
RUNS_AHEAD = 2  # a list of runs goes on for so many past its end
_WORD, _FLOAT = ir.IntType(64), ir.FloatType()
_SCORES = ir.VectorType(_FLOAT, BUNDLE)
_LINE_BYTES = 64


class Shape(NamedTuple):
    kind: int
    head_dim: int
    num_members: int = 1  # of a bundle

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


def widen_run(builder: Any, shape: Shape, out: Any, vectors: Any, scales: Any, count: Any, ahead: Any) -> None:
    """out[key] = the key's vector in float32. `ahead` is the address of the run that will be wanted next."""
    with cgutils.for_range(builder, count) as key:
        _fetch(builder, ahead, key.index, shape.row_bytes)
        scale = emit_splat(builder, _scale(builder, shape, scales, key.index))
        for column in shape.columns:
            vector = builder.fmul(_read(builder, shape, vectors, key.index, column), scale)
            emit_store(builder, _at(builder, out, 4 * column, key.index, 4 * shape.columns.stop), vector)


def score_runs(builder: Any, shape: Shape, runs: Any, num_runs: Any, scores: Any, queries: Any) -> None:
    """scores[key, member] = queries[member] · key."""
    with _each_run(builder, runs, num_runs, scores) as run, cgutils.for_range(builder, run.count) as key:
        _fetch(builder, run.ahead, key.index, shape.row_bytes)
        sums = [constant(FLOATS, 0.0)] * BUNDLE
        for column in shape.columns:
            vector = _read(builder, shape, run.vectors, key.index, column)
            for member in range(shape.num_members):
                query = emit_load(builder, _at(builder, queries, 4 * (member * shape.columns.stop + column)))
                sums[member] = emit_fma(builder, query, vector, sums[member])
        a, b, c, d = (emit_fold(builder, one, builder.fadd, BUNDLE) for one in sums)
        totals = _add_pairs(builder, _add_pairs(builder, a, c), _add_pairs(builder, b, d))
        _store_scaled(builder, shape, run, key.index, totals)


def weigh_runs(builder: Any, shape: Shape, runs: Any, num_runs: Any, weights: Any, sums: Any) -> None:
    """sums[member] += weights[key, member] * value, in order of the keys. The weights are spoilt."""
    at_once = BUNDLE // shape.num_members  # enough sums to hide a multiply-add's latency, and few enough for registers
    with _each_run(builder, runs, num_runs, weights) as run:
        if shape.has_scales:
            with cgutils.for_range(builder, run.count) as key:
                unscaled = emit_load(builder, _at(builder, run.scores, 0, key.index, 4 * BUNDLE), _SCORES)
                _store_scaled(builder, shape, run, key.index, unscaled)
        for first in range(0, len(shape.columns), at_once):
            _weigh_columns(builder, shape, run, shape.columns[first : first + at_once], sums)


@cache
def address_of_loop(loop: Callable[..., None], shape: Shape) -> int:
    """One of the loops above as a C function, whose arguments are those after `shape`, all 64-bit integers."""
    name = "_".join(map(str, [loop.__name__, *shape]))
    return address_of_function(name, lambda module: define_loop(module, name, loop, shape))


def define_loop(module: Any, name: str, loop: Callable[..., None], shape: Shape) -> None:
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_WORD] * (loop.__code__.co_argcount - 2)), name)
    function.attributes.add("optsize")  # unrolling gains nothing here, and takes most of the time to compile
    builder = ir.IRBuilder(function.append_basic_block())
    loop(builder, shape, *function.args)
    builder.ret_void()


class _Run(NamedTuple):
    vectors: Any
    scales: Any
    count: Any
    ahead: Any  # the vectors of a later run
    scores: Any  # of this run's first key


@contextmanager
def _each_run(builder: Any, runs: Any, num_runs: Any, scores: Any) -> Iterator[_Run]:
    cursor = cgutils.alloca_once_value(builder, scores)
    with cgutils.for_range(builder, num_runs) as run:
        vectors, scales, count, ahead, scales_ahead = (
            emit_load(builder, _at(builder, runs, 8 * word, run.index, 24), _WORD)
            for word in (0, 1, 2, 3 * RUNS_AHEAD, 3 * RUNS_AHEAD + 1)
        )
        emit_prefetch(builder, _at(builder, scales_ahead))
        own_scores = builder.load(cursor)
        builder.store(builder.add(own_scores, builder.mul(count, _WORD(4 * BUNDLE))), cursor)
        yield _Run(vectors, scales, count, ahead, own_scores)


def _weigh_columns(builder: Any, shape: Shape, run: _Run, columns: range, sums: Any) -> None:
    members = range(shape.num_members)
    places = {(m, c): _at(builder, sums, 4 * (m * shape.columns.stop + c)) for m in members for c in columns}
    totals = {where: cgutils.alloca_once_value(builder, emit_load(builder, place)) for where, place in places.items()}
    # Each pass asks for its share of the later run, front to back, which keeps memory evenly busy.
    share = builder.add(run.ahead, builder.mul(run.count, _WORD(columns.start * ITEM_BYTES[shape.kind])))
    with cgutils.for_range(builder, run.count) as key:
        _fetch(builder, share, key.index, LANES * len(columns) * ITEM_BYTES[shape.kind])
        for column in columns:
            vector = _read(builder, shape, run.vectors, key.index, column)
            for member in members:
                weight = emit_load(builder, _at(builder, run.scores, 4 * member, key.index, 4 * BUNDLE), _FLOAT)
                total = totals[member, column]
                builder.store(emit_fma(builder, emit_splat(builder, weight), vector, builder.load(total)), total)
    for where, place in places.items():
        emit_store(builder, place, builder.load(totals[where]))


def _at(builder: Any, address: Any, offset: int = 0, index: Any = None, stride: int = 0) -> Any:
    """A pointer to address + offset + index * stride, in bytes."""
    distance = _WORD(offset) if index is None else builder.add(builder.mul(index, _WORD(stride)), _WORD(offset))
    return builder.gep(builder.inttoptr(address, cgutils.voidptr_t), [distance])


def _fetch(builder: Any, address: Any, row: Any, row_bytes: int) -> None:
    for offset in range(0, row_bytes, _LINE_BYTES):
        emit_prefetch(builder, _at(builder, address, offset, row, row_bytes))


def _read(builder: Any, shape: Shape, vectors: Any, key: Any, column: int) -> Any:
    """To be multiplied by `_scale`. Lanes past the end of the row are 0, and their memory is not touched."""
    count = min(shape.head_dim - column, LANES)
    stored_as = ir.VectorType(STORED_AS[shape.kind].element, count)
    source = _at(builder, vectors, column * ITEM_BYTES[shape.kind], key, shape.row_bytes)
    lanes = ir.Constant(INTS, [min(lane, count) for lane in range(LANES)])
    stored = builder.shuffle_vector(emit_load(builder, source, stored_as), ir.Constant(stored_as, None), lanes)
    return emit_widen_bits(builder, stored, shape.kind)


def _scale(builder: Any, shape: Shape, scales: Any, key: Any) -> Any:
    if not shape.has_scales:
        return _FLOAT(1)
    scale = emit_load(builder, _at(builder, scales, 0, key, 4), _FLOAT)
    return builder.fmul(scale, _FLOAT(E4M3_SHORTFALL)) if shape.kind == E4M3 else scale


def _store_scaled(builder: Any, shape: Shape, run: _Run, key: Any, scores: Any) -> None:
    scale = emit_splat(builder, _scale(builder, shape, run.scales, key))
    scaled = builder.fmul(scores, emit_shuffle(builder, scale, scale, range(BUNDLE)))
    emit_store(builder, _at(builder, run.scores, 0, key, 4 * BUNDLE), scaled)


def _add_pairs(builder: Any, a: Any, b: Any) -> Any:
    """[a0 + a2, b0 + b2, a1 + a3, b1 + b3]."""
    return builder.fadd(emit_shuffle(builder, a, b, (0, 4, 1, 5)), emit_shuffle(builder, a, b, (2, 6, 3, 7)))
