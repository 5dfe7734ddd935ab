"""Decodes on a CPU with all layers in one native call, which saves a third of a small model's step.

The first step of a shape runs the model as usual while its kernels are recorded. Later steps copy their inputs over
that step's, and replay it. The kernels are the same, and so are the results, to the last bit.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor

from longwatch.engine.models.model import Model
from longwatch.engine.phases import PhaseClock
from longwatch.kernels import cpu
from longwatch.kernels.cpu.recording import Recording, TorchWatch
from longwatch.kernels.layout import Layout
from longwatch.kernels.paged import PagedKV

MAX_ROWS = 64  # in a larger step Python's share is slight
_LENGTH_STEP = 1024  # a recording serves contexts up to the next multiple of this
_PHASES = {"linear": "linear", "write_kv": "kv_write", "attend_split": "attention", "merge_splits": "attention"}


class DecodeReplay:
    """Keeps the recording of the latest shape. A shape whose layers need torch takes the engine's ordinary path."""

    def __init__(self, model: Model, caches: list[PagedKV], clock: PhaseClock) -> None:
        self._model, self._caches, self._clock = model, caches, clock
        self._step: _RecordedStep | None = None
        self._needs_torch: dict[tuple[int, int], bool] = {}

    def takes(self, layout: Layout, wanted: list[int]) -> bool:
        """Whether these are few rows, all of which decode and are wanted."""
        count = layout.decode.count
        all_decode = count == len(layout.positions) <= MAX_ROWS and wanted == list(range(count))
        return all_decode and not self._needs_torch.get(_shape(layout))

    def forward(self, token_ids: Tensor, layout: Layout) -> Tensor:
        """Every row's final hidden state, which the next call may overwrite."""
        inputs = self._model.prepare(token_ids, layout.positions)
        if self._step and self._step.fits(layout):
            return self._step.replay(inputs, layout)
        # Watching slows a step, so each shape is watched once.
        shape, watch = _shape(layout), TorchWatch()
        context = nullcontext() if shape in self._needs_torch else watch
        self._step = _RecordedStep(self._model, self._caches, self._clock, inputs, layout, context)
        self._needs_torch[shape] = watch.has_computed
        return self._step.hidden


class _RecordedStep:
    def __init__(
        self,
        model: Model,
        caches: list[PagedKV],
        clock: PhaseClock,
        inputs: tuple[Tensor, Tensor, Tensor],
        now: Layout,
        watch: AbstractContextManager[Any],
    ) -> None:
        _, length = _shape(now)
        tables = now.block_tables.new_zeros(len(now.block_tables) + now.decode.count * _LENGTH_STEP)
        tables[: len(now.block_tables)] = now.block_tables
        layout = replace(now, block_tables=tables, decode=replace(now.decode, max_stop=length), keys=range(length))
        self._inputs, self._layout, self._clock, self._recording = inputs, layout, clock, Recording()

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            clock.lap("other")
            cpu.write_kv(k, v, caches[layer], layout.slots)
            clock.lap("kv_write")
            output, _ = cpu.attention(q, caches[layer], layout, model.config.attention_scale)
            clock.lap("attention")
            return output

        with self._recording.active(), watch:
            self.hidden = model.run_layers(*inputs, None, attend, clock)

    def fits(self, layout: Layout) -> bool:
        return _shape(layout) == _shape(self._layout) and len(layout.block_tables) <= len(self._layout.block_tables)

    def replay(self, inputs: tuple[Tensor, ...], layout: Layout) -> Tensor:
        for recorded, fresh in zip(self._inputs, inputs, strict=True):
            recorded.copy_(fresh)
        self._layout.slots.copy_(layout.slots)
        self._layout.decode.table.copy_(layout.decode.table)
        self._layout.block_tables[: len(layout.block_tables)] = layout.block_tables
        for kernel, seconds in self._recording.replay().items():
            self._clock.charge(_PHASES.get(kernel, "other"), seconds)
        return self.hidden


def _shape(layout: Layout) -> tuple[int, int]:
    """The number of rows, and the longest context rounded up."""
    return layout.decode.count, -(-layout.decode.max_stop // _LENGTH_STEP) * _LENGTH_STEP
