"""Decodes by replaying a step that the back end has captured, which saves a third of a small model's step.

The first step of a shape runs the model as usual, on buffers that stay. Later steps copy their inputs over that
step's, and replay it. The kernels are the same, and so are the results, to the last bit.
"""

from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from longwatch.engine.core.kv_cache import Batch, KVCache
from longwatch.engine.models.model import Model
from longwatch.engine.phases import PhaseClock
from longwatch.kernels.layout import Layout
from longwatch.kernels.ops import Backend, Graph

_LENGTH_STEP = 1024  # a captured step serves contexts up to the next multiple of this
Shape = tuple[int, int]  # the number of rows, and the longest context rounded up


@dataclass(frozen=True)
class _CapturedStep:
    shape: Shape
    inputs: list[Tensor]
    layouts: list[Layout]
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

    def forward(self, token_ids: Tensor, layouts: list[Layout]) -> Tensor:
        """Every row's final hidden state, which the next call may overwrite. Each group of layers has a layout."""
        inputs, step = self._model.prepare(token_ids, layouts[0].positions), self._step
        num_blocks = len(layouts[-1].block_tables)  # no group's tables are longer than the last's
        if step is None or step.shape != _shape(layouts[0]) or num_blocks > len(step.layouts[-1].block_tables):
            return self._capture(inputs, layouts)
        for fixed, fresh in zip(step.inputs, inputs, strict=True):
            fixed.copy_(fresh)
        for captured, layout in zip(step.layouts, layouts, strict=True):
            captured.slots.copy_(layout.slots)
            captured.decode.table.copy_(layout.decode.table)
            captured.block_tables[: len(layout.block_tables)] = layout.block_tables
        for phase, seconds in step.graph.replay().items():
            self._clock.charge(phase, seconds)
        return step.hidden

    def _capture(self, inputs: list[Tensor], current: list[Layout]) -> Tensor:
        num_rows, length = shape = _shape(current[0])
        layouts = []
        for now in current:
            tables = now.block_tables.new_zeros(len(current[-1].block_tables) + num_rows * _LENGTH_STEP)
            tables[: len(now.block_tables)] = now.block_tables
            decode = replace(now.decode, max_stop=length)
            layouts.append(replace(now, block_tables=tables, decode=decode, keys=range(length)))
        attend = partial(self._cache.attend, [[Batch(slice(num_rows), layout, layout, None)] for layout in layouts])
        layers = partial(self._model.run_layers, inputs, None, attend, self._clock)
        # Checking slows a step, so each shape is checked once.
        hidden, graph = self._backend.capture(layers, check=shape not in self._can_replay)
        self._can_replay[shape] = graph is not None
        self._step = None if graph is None else _CapturedStep(shape, inputs, layouts, hidden, graph)
        return hidden


def _shape(layout: Layout) -> Shape:
    return layout.decode.count, -(-layout.decode.max_stop // _LENGTH_STEP) * _LENGTH_STEP
