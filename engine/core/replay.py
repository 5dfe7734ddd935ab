"""Decodes by replaying a step that the back end has captured, which saves a third of a small model's step.

The first step of a shape runs the model as usual, on buffers that stay. Later steps copy their inputs over that
step's, and replay it. The kernels are the same, and so are the results, to the last bit.
"""

from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from longwatch.engine.core.kv_cache import Group, KVCache
from longwatch.engine.models.model import Model
from longwatch.engine.phases import PhaseClock
from longwatch.kernels.layout import Layout
from longwatch.kernels.ops import Backend, Graph

_LENGTH_STEP = 1024  # a captured step serves contexts up to the next multiple of this
Shape = tuple[int, int]  # the number of rows, and the longest context rounded up


@dataclass(frozen=True)
class _CapturedStep:
    shape: Shape
    inputs: tuple[Tensor, ...]
    layout: Layout
    hidden: Tensor
    graph: Graph


class DecodeReplay:
    """Keeps the step of the latest shape. A shape that cannot be replayed takes the engine's ordinary path."""

    def __init__(self, model: Model, cache: KVCache, backend: Backend, clock: PhaseClock) -> None:
        self._model, self._cache, self._backend, self._clock = model, cache, backend, clock
        self._step: _CapturedStep | None = None
        self._can_replay: dict[Shape, bool] = {}

    def takes(self, layout: Layout, wanted: list[int]) -> bool:
        """Whether these are few rows, all of which decode and are wanted."""
        count = layout.decode.count
        few_decode = 0 < count <= self._backend.MAX_CAPTURED_ROWS and count == len(layout.positions)
        return few_decode and wanted == list(range(count)) and self._can_replay.get(_shape(layout), True)

    def forward(self, token_ids: Tensor, layout: Layout) -> Tensor:
        """Every row's final hidden state, which the next call may overwrite."""
        inputs, step = self._model.prepare(token_ids, layout.positions), self._step
        num_blocks = len(layout.block_tables)
        if step is None or step.shape != _shape(layout) or num_blocks > len(step.layout.block_tables):
            return self._capture(inputs, layout)
        for fixed, fresh in zip(step.inputs, inputs, strict=True):
            fixed.copy_(fresh)
        step.layout.slots.copy_(layout.slots)
        step.layout.decode.table.copy_(layout.decode.table)
        step.layout.block_tables[:num_blocks] = layout.block_tables
        for phase, seconds in step.graph.replay().items():
            self._clock.charge(phase, seconds)
        return step.hidden

    def _capture(self, inputs: tuple[Tensor, Tensor, Tensor], now: Layout) -> Tensor:
        num_rows, length = shape = _shape(now)
        tables = now.block_tables.new_zeros(len(now.block_tables) + num_rows * _LENGTH_STEP)
        tables[: len(now.block_tables)] = now.block_tables
        layout = replace(now, block_tables=tables, decode=replace(now.decode, max_stop=length), keys=range(length))
        attend = partial(self._cache.attend, [Group(slice(num_rows), layout, layout, None)])
        layers = partial(self._model.run_layers, *inputs, None, attend, self._clock)
        # Checking slows a step, so each shape is checked once.
        hidden, graph = self._backend.capture(layers, check=shape not in self._can_replay)
        self._can_replay[shape] = graph is not None
        self._step = None if graph is None else _CapturedStep(shape, inputs, layout, hidden, graph)
        return hidden


def _shape(layout: Layout) -> Shape:
    return layout.decode.count, -(-layout.decode.max_stop // _LENGTH_STEP) * _LENGTH_STEP
