"""Runs one scheduled step on the device."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from longwatch.engine.config import EngineConfig
from longwatch.engine.core.kv_cache import Batch, KVCache
from longwatch.engine.core.memory import MemoryPlan
from longwatch.engine.core.sampler import LOGIT_ROWS, Sample, SampleSpec, sample_tokens, unpack
from longwatch.engine.core.scheduler import Step
from longwatch.engine.models.model import Model
from longwatch.engine.phases import PhaseClock
from longwatch.kernels.layout import Chunk, Layout, upload
from longwatch.kernels.replay import DecodeReplay


class Usage(NamedTuple):
    """Counts that add up over ranks."""

    kv_cache_bytes: int
    attention_pairs: int
    causal_pairs: int
    expert_tokens: int
    expert_reads: int
    rank_device_bytes: int = 0


class Runner:
    def __init__(self, config: EngineConfig, plan: MemoryPlan, model: Model, clock: PhaseClock) -> None:
        self.model, self._clock, self._device = model, clock, config.device
        self.cache = KVCache(config, plan, model.backend, clock)
        if config.kv_cache_dtype != "auto":
            model.centre_keys()
        self._replay = None if config.enforce_eager else DecodeReplay(model.backend, model.routing_counts)
        self._counts = [self.cache.sparse_pairs, model.routing_counts]

    @torch.inference_mode()
    def run(
        self, step: Step, specs: Sequence[Sequence[SampleSpec]], carried: Mapping[str, dict[int, Any]]
    ) -> list[Sample]:
        """A sample for each spec. `specs` has an item for each request of the step; `carried` is by their ids."""
        self._counts = [self.cache.sparse_pairs, self.model.routing_counts]
        streamed = [self.cache.is_streamed(request.block_tables, request.num_computed) for request in step.requests]
        chunks: tuple[list[list[Chunk]], list[list[Chunk]]] = ([], [])
        token_ids: list[int] = []
        first_rows = [0] * len(streamed)  # the row that each request's position 0 would have
        for number in sorted(range(len(streamed)), key=streamed.__getitem__):
            request, start = step.requests[number], step.starts[number]
            positions = range(start, request.num_computed)
            sequence = (request.num_prompt_tokens, request.sparse, carried[request.id], request.first_wanted)
            chunks[streamed[number]].append([Chunk(positions, table, *sequence) for table in request.block_tables])
            first_rows[number] = len(token_ids) - start
            token_ids += request.token_ids[start : positions.stop]
        rows = [first + spec.position - 1 for first, own in zip(first_rows, specs, strict=True) for spec in own]

        hidden = self._forward(token_ids, rows, self.cache.prepare(*chunks, step.moves))
        return self._sample(hidden, [spec for own in specs for spec in own]) if rows else []

    def usage(self) -> Usage:
        num_bytes = sum(tensor.nbytes for layer in self.cache.layers for tensor in layer.tensors)
        sparse_pairs, *routed = torch.cat(self._counts).tolist()
        return Usage(num_bytes, self.cache.dense_pairs + sparse_pairs, self.cache.causal_pairs, *routed)

    def device_is_alive(self) -> bool:
        """After an illegal memory access, every later call into the CUDA context fails too."""
        try:
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
        except RuntimeError:
            return False
        return True

    def _forward(self, token_ids: list[int], rows: list[int], by_group: list[list[Batch]]) -> torch.Tensor:
        tokens, wanted = upload([np.array(token_ids, np.int64), np.array(rows, np.int64)], self._device)
        batches = by_group[0]
        if self._replay and not batches[-1].streamed and self._replay.takes(batches[0].layout, rows):
            inputs = self.model.prepare(tokens, batches[0].layout.positions)
            hidden, seconds = self._replay.run(self._decode, inputs, [batch.layout for (batch,) in by_group])
            self._clock.charge(seconds)
            return hidden
        positions = torch.cat([batch.layout.positions for batch in batches])
        with self.model.backend.step_memory():
            return self.model.forward(tokens, positions, wanted, partial(self.cache.attend, by_group), self._clock)

    def _decode(self, inputs: list[torch.Tensor], layouts: list[Layout]) -> torch.Tensor:
        attend = partial(self.cache.attend, [[Batch(slice(None), layout, layout, None)] for layout in layouts])
        return self.model.run_layers(inputs, None, attend, self._clock)

    def _sample(self, hidden: torch.Tensor, specs: list[SampleSpec]) -> list[Sample]:
        slices = [slice(start, start + LOGIT_ROWS) for start in range(0, len(specs), LOGIT_ROWS)]
        results = []
        kept: list[np.ndarray | None] = []
        self._clock.lap("other")
        for rows in slices:
            logits = self.model.logits(hidden[rows])
            self._clock.lap("linear")
            kept += [
                logits[n].cpu().numpy().copy() if spec.wants_logits else None for n, spec in enumerate(specs[rows])
            ]
            results.append(sample_tokens(logits, specs[rows]))
            self._clock.lap("sampling")
        counts = [tensor.to("cpu", non_blocking=True) for tensor in self._counts]  # so that `usage` need not wait
        values, self._counts = iter(torch.cat(results).tolist()), counts  # the step's one wait for the device
        samples = (sample for rows in slices for sample in unpack(values, specs[rows]))
        return [one if row is None else replace(one, logits=row) for one, row in zip(samples, kept, strict=True)]
