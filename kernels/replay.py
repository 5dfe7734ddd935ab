"""Decodes by replaying a step that the back end has captured: in one native call on a CPU, or as a CUDA graph.

One step of a shape runs the model as usual, on buffers that stay. Later steps copy their inputs over that step's,
and replay it. The block tables need no copy, since they are a `Mirror`'s.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from longwatch.kernels.layout import NOWHERE, Layout, Tiles
from longwatch.kernels.ops import Backend, Graph

Layers = Callable[[list[Tensor], list[Layout]], Tensor]  # the model, from its inputs to every row's hidden state
Shape = tuple[int, int]  # the most rows and the longest context that a captured step serves


@dataclass(frozen=True)
class _CapturedStep:
    inputs: list[Tensor]
    layouts: list[Layout]
    hidden: Tensor
    graph: Graph


class DecodeReplay:
    """A shape that cannot be replayed takes the engine's ordinary path."""

    def __init__(self, backend: Backend, counts: Tensor) -> None:
        """The model adds to `counts` in every step."""
        self._backend, self._counts = backend, counts
        self._steps: dict[Shape, _CapturedStep] = {}
        self._num_seen: dict[Shape, int] = {}
        self._can_replay: dict[Shape, bool] = {}

    def takes(self, layout: Layout, wanted: list[int]) -> bool:
        """Whether these are few rows, all of which decode and are wanted."""
        count = layout.decode.count
        few_decode = 0 < count <= self._backend.MAX_CAPTURED_ROWS and count == len(layout.positions)
        if not few_decode or wanted != list(range(count)):
            return False
        shape = self._shape(layout)
        num_earlier = self._num_seen[shape] = self._num_seen.get(shape, -1) + 1
        return self._can_replay.get(shape, num_earlier >= self._backend.STEPS_BEFORE_CAPTURE)

    def run(self, layers: Layers, inputs: list[Tensor], layouts: list[Layout]) -> tuple[Tensor, Mapping[str, float]]:
        """The hidden states, which the next call may overwrite, and the seconds of any phases that were timed.

        Each input is [..., rows, features], and each group of layers has a layout.
        """
        count, shape = layouts[0].decode.count, self._shape(layouts[0])
        if spare := shape[0] - count:
            inputs = [pad(tensor, (0, 0, 0, spare)) for tensor in inputs]
            layouts = [_padded(layout, spare) for layout in layouts]
        step, seconds = self._steps.get(shape), {}
        if step and all(old.block_tables is new.block_tables for old, new in zip(step.layouts, layouts, strict=True)):
            for fixed, fresh in zip(step.inputs, inputs, strict=True):
                fixed.copy_(fresh)
            for captured, layout in zip(step.layouts, layouts, strict=True):
                captured.slots.copy_(layout.slots)
                captured.decode.table.copy_(layout.decode.table)
            hidden, seconds = step.hidden, dict(step.graph.replay())
        else:
            hidden = self._capture(layers, shape, inputs, layouts)
        return hidden[:count] if spare else hidden, seconds

    def _shape(self, layout: Layout) -> Shape:
        return self._backend.captured_shape(layout.decode.count, layout.decode.max_stop)

    def _capture(self, layers: Layers, shape: Shape, inputs: list[Tensor], layouts: list[Layout]) -> Tensor:
        layouts = [replace(one, decode=replace(one.decode, max_stop=shape[1]), keys=range(shape[1])) for one in layouts]
        hidden, graph = self._backend.capture(
            partial(layers, inputs, layouts),
            check=shape not in self._can_replay,  # checking slows a step, so each shape is checked once
            changed=[*inputs, self._counts],
            beside=next((step.graph for step in self._steps.values()), None),
        )
        self._can_replay[shape] = graph is not None
        self._steps.pop(shape, None)
        if graph is not None:
            self._steps[shape] = _CapturedStep(inputs, layouts, hidden, graph)
        if len(self._steps) > self._backend.MAX_GRAPHS:
            del self._steps[next(iter(self._steps))]
        return hidden


def _padded(layout: Layout, spare: int) -> Layout:
    """With more rows, which store nothing and see no key."""
    tiles, count = layout.decode, layout.decode.count + spare
    table = pad(tiles.table, (0, 0, 0, spare), value=NOWHERE)
    torch.arange(count, out=table[:, 1])
    return replace(layout, slots=pad(layout.slots, (0, spare), value=NOWHERE), decode=Tiles(table, count, 1, 0))
