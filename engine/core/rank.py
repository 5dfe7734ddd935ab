"""The process of one rank: its share of the model and the cache, and its link to the other ranks."""

import os
import pickle
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor, distributed

from longwatch.engine.config import EngineConfig
from longwatch.engine.core.memory import MemoryPlan, free_bytes
from longwatch.engine.core.runner import Runner, Usage
from longwatch.engine.core.sampler import Sample, SampleSpec
from longwatch.engine.core.scheduler import Step
from longwatch.engine.errors import EngineError
from longwatch.engine.models.model import Model
from longwatch.engine.models.model_source import ModelSource
from longwatch.engine.models.shard import Shard
from longwatch.engine.phases import PhaseClock
from longwatch.kernels.ops import load_backend

EXCHANGE_TIMEOUT = timedelta(minutes=10)  # for a rank that is busy and never arrives


@dataclass(frozen=True)
class Failure:
    at_s: float  # the earliest is the cause: the other ranks then lose their link
    error: Exception


class Rank:
    def __init__(self, config: EngineConfig, rank: int, num_threads: int, use_events: bool) -> None:
        self._shard = Shard(rank, config.tensor_parallel_size, self._all_gather)
        self._config = config.of_rank(self._shard)
        self._clock = PhaseClock(use_events, communicates=True, has_experts=bool(config.model.experts.layers))
        self._carried: dict[str, dict[int, Any]] = {}
        self._group: Any = None  # never the default group, which belongs to the user's program
        self._on_gpu = config.device.type == "cuda"
        # Otherwise gloo's thread preempts this one, and then spins for milliseconds on a lock that this one holds.
        with suppress(AttributeError, OSError):  # Linux only
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        torch.set_num_threads(num_threads)
        if self._on_gpu:
            torch.cuda.set_device(self._config.device)

    def answer(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self, method)(*arguments)
        except EngineError as error:
            failure = Failure(time.monotonic(), error)
        except Exception as error:
            if self._on_gpu or "Timed out" in str(error):  # only this process's end can free the other ranks
                raise
            cause = f"Rank {self._shard.rank} failed with {type(error).__name__}: {error}"
            failure = Failure(time.monotonic(), RuntimeError(cause))
        self._group = None  # which closes its sockets, so that no rank waits for this one
        return failure

    def connect(self, path: str) -> None:
        """The ranks meet in a file, since torch's TCP store would listen on every address."""
        members = (distributed.FileStore(path, self._shard.num_ranks), self._shard.rank, self._shard.num_ranks)
        gloo: Any = distributed.ProcessGroupGloo  # its options are missing from torch's stubs
        options: Any = distributed.ProcessGroupNCCL.Options() if self._on_gpu else gloo._Options()
        options._timeout = EXCHANGE_TIMEOUT
        if self._on_gpu:
            self._group = distributed.ProcessGroupNCCL(*members, options)
        else:
            options._devices = [gloo.create_device("127.0.0.1", lazy_init=False)]
            self._group = gloo(*members, options)
        self._shard.split(self._shard.num_ranks).gather(torch.zeros(1, 1, device=self._config.device))  # NCCL is lazy

    def load(self, source: ModelSource) -> int:
        """Returns the device's free bytes."""
        config = self._config
        self._model = Model(source, load_backend(config.backend), config.dtype, config.device, self._shard)
        return free_bytes(self._config.device)

    def allocate(self, plan: MemoryPlan) -> Usage:
        self._runner = Runner(self._config, plan, self._model, self._clock)
        return self.usage()

    def run(
        self, step: Step, specs: Sequence[Sequence[SampleSpec]], running: Sequence[str]
    ) -> tuple[list[Sample], Mapping[str, float], Usage]:
        self._carried = {name: self._carried.get(name, {}) for name in running}
        self._clock.seconds = dict.fromkeys(self._clock.seconds, 0.0)
        self._clock.start()
        samples = self._runner.run(step, specs, self._carried)
        self._clock.stop()
        return samples if self._shard.rank == 0 else [], self._clock.seconds, self.usage()

    def usage(self) -> Usage:
        usage = self._runner.usage()
        if self._shard.rank:  # all ranks route alike, so the first counts for them
            usage = usage._replace(expert_tokens=0, expert_reads=0)
        return usage._replace(rank_device_bytes=torch.cuda.max_memory_allocated() if self._on_gpu else 0)

    def _all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        self._clock.lap("other")
        x, rank = x.contiguous(), self._shard.rank
        parts = [x if other == rank else x.new_empty(len(x), width) for other, width in enumerate(widths)]
        if self._on_gpu:
            transfers = [self._group.allgather([parts], [x])]
        else:  # gloo's own all-gather needs equal widths, and takes twice as long
            others = [other for other in range(len(parts)) if other != rank]
            transfers = [self._group.recv([parts[other]], other, 0) for other in others]
            transfers += [self._group.send([x], other, 0) for other in others]
        for transfer in transfers:
            transfer.wait()
        whole = torch.cat(parts, 1)
        self._clock.lap("communication")
        return whole


def serve(config: EngineConfig, number: int, num_threads: int, use_events: bool, pipe: Connection) -> None:
    rank = Rank(config, number, num_threads, use_events)
    while True:
        pipe.send(rank.answer(*pickle.loads(pipe.recv())))
