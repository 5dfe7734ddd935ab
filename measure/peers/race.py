"""Runs cases: the engines take turns, each at its best settings, once its logits have been held against ours."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from longwatch.engine.errors import EngineError
from longwatch.engine.source import ModelSource, resolve_model
from longwatch.measure.peers.agreement import Reference
from longwatch.measure.peers.cases import DECODE, LLAMA_CPP, MEMORY, OURS, PREFILL, START, Case, Load
from longwatch.measure.peers.engines import Prompts, Setup
from longwatch.measure.peers.limits import Gauge, Limits
from longwatch.measure.peers.start_up import first_token
from longwatch.measure.peers.tuning import TRIAL_LAYERS, TRIAL_TOKENS, Settings, best_settings, options
from longwatch.measure.peers.worker import PeerFailure, Worker

DECODE_ROUNDS, DECODE_STEPS = 9, 8  # a round's mean step is one sample
_ROOM = DECODE_ROUNDS * DECODE_STEPS + 2
_SPARSE_FP8 = {"attn_type": "sparse", "kv_cache_dtype": "fp8"}
_WARM_UP_TOKENS, _SPARSE_WARM_UP_TOKENS = 32, 1500


@dataclass(frozen=True)
class Entry:
    """One engine's part of a case. `logprob_error` is how far a peer's log-probabilities are from ours."""

    samples: Sequence[float]
    settings: Settings = field(default_factory=dict)
    logprob_error: float | None = None

    @property
    def value(self) -> float:
        return statistics.median(self.samples)


@dataclass(frozen=True)
class Outcome:
    case: Case
    entries: Mapping[str, Entry]
    limits: Limits
    least_time_s: float | None = None
    density: float = 1.0


class Lane(NamedTuple):
    """An engine at some settings, and so one process."""

    engine: str
    settings: tuple[tuple[str, Any], ...]


@dataclass
class Race:
    """`folder` takes the GGUF files. `start_worker` gives something with a `Stopwatch`'s methods."""

    num_threads: int
    folder: Path
    say: Callable[[str], None]
    start_worker: Callable[[str], Any] = Worker
    _workers: dict[tuple[str, int], Any] = field(default_factory=dict)

    def run(self, cases: Sequence[Case]) -> Iterator[Outcome]:
        """Gives each outcome as soon as it is known."""
        by_load = defaultdict(list)
        for case in cases:
            by_load[case.load].append(case)
        sources = {load.model: resolve_model(load.model) for load in by_load}
        for load in by_load:
            _check_model(sources[load.model], load)
        torch.set_num_threads(self.num_threads)
        gauge, reference_for = Gauge(), cache(Reference)
        try:
            for load in sorted(by_load):
                source, own = sources[load.model], by_load[load]
                if own[0].metric == START:
                    yield self._run_commands(own[0], source, gauge)
                else:
                    yield from self._run_load(own, reference_for(source), gauge)
        finally:
            self._close_workers()

    def _run_commands(self, case: Case, source: ModelSource, gauge: Gauge) -> Outcome:
        samples: dict[str, list[float]] = {engine: [] for engine in (OURS, *case.peers)}
        for number in range(1 + case.repeats):  # the first round warms every cache
            self.say(f"{case.name}: round {number} of {case.repeats}")
            gauge.measure()
            texts = {}
            for engine in _in_turn(list(samples), number):
                seconds, texts[engine] = first_token(engine, str(source.folder), self.num_threads)
                samples[engine].append(seconds)
            if len(set(texts.values())) > 1:
                raise PeerFailure(f"the commands' first tokens differ: {texts}")
        return Outcome(case, {engine: Entry(times[1:]) for engine, times in samples.items()}, gauge.best)

    def _run_load(self, cases: list[Case], reference: Reference, gauge: Gauge) -> Iterator[Outcome]:
        load, source = cases[0].load, reference.source
        prompts = reference.prompts(load.batch_size, load.length)
        lanes = self._choose_lanes(cases, source, prompts)
        if any(case.metric == MEMORY for case in cases):
            # A process's peak never falls, so the trials and any compiling of our kernels happen in others.
            self._load_lanes([lanes[case][0] for case in cases if case.metric == MEMORY], load, reference)
            self._close_workers()
        workers, errors = self._load_lanes([lane for own in lanes.values() for lane in own], load, reference)
        samples: dict[tuple[str, Lane], list[float]] = defaultdict(list)

        def lanes_of(*metrics: str) -> list[Lane]:
            return list(dict.fromkeys(lane for case in cases if case.metric in metrics for lane in lanes[case]))

        def outcomes(metric: str) -> Iterator[Outcome]:
            for case in (case for case in cases if case.metric == metric):
                own = {one.engine: Entry(samples[metric, one], dict(one.settings), errors[one]) for one in lanes[case]}
                density = workers[lanes[case][0]].density() if metric == PREFILL else 1.0
                yield Outcome(case, own, gauge.best, gauge.best.least_time_s(case, source.config, density), density)

        def prefill(lane: Lane) -> None:
            gauge.measure()
            samples[PREFILL, lane].append(seconds := workers[lane].prefill_s(prompts))
            self.say(
                f"{load.batch_size} × {load.length:,} tokens: {lane.engine} {dict(lane.settings)}: {seconds:.2f} s"
            )

        for number in range(max((case.repeats for case in cases if case.metric == PREFILL), default=0)):
            for lane in _in_turn(lanes_of(PREFILL), number):
                prefill(lane)
        yield from outcomes(PREFILL)
        for lane in lanes_of(DECODE, MEMORY):
            if not samples[PREFILL, lane]:
                prefill(lane)
        for number in range(DECODE_ROUNDS if lanes_of(DECODE) else 0):
            gauge.measure()
            for lane in _in_turn(lanes_of(DECODE), number):
                samples[DECODE, lane].append(statistics.mean(workers[lane].decode_s(DECODE_STEPS)))
        yield from outcomes(DECODE)
        for lane in lanes_of(MEMORY):
            samples[MEMORY, lane].append(workers[lane].peak_bytes())
        yield from outcomes(MEMORY)

    def _choose_lanes(self, cases: list[Case], source: ModelSource, prompts: Prompts) -> dict[Case, list[Lane]]:
        """Each case's lanes, ours first."""
        load, best = cases[0].load, {}
        for peer in dict.fromkeys(peer for case in cases for peer in case.peers):
            self.say(f"{load.batch_size} × {load.length:,} tokens: trying settings of {peer}")
            choices = options(peer, load, source.config.head_dim)
            best[peer] = best_settings(choices, partial(self._trial, peer, source, prompts))
        return {
            case: [
                Lane(OURS, tuple(_SPARSE_FP8.items()) if case.sparse_fp8 else ()),
                *(Lane(p, tuple(best[p][DECODE if case.metric == DECODE else PREFILL].items())) for p in case.peers),
            ]
            for case in cases
        }

    def _trial(self, peer: str, source: ModelSource, prompts: Prompts, settings: Settings) -> dict[str, float]:
        prompts = [prompt[: TRIAL_TOKENS // len(prompts)] for prompt in prompts]
        worker, load = self._worker(peer, 0), Load(source.name, len(prompts[0]), len(prompts))
        worker.load(self._setup(peer, settings, source, load, TRIAL_LAYERS))
        worker.prefill_s([prompt[:_WARM_UP_TOKENS] for prompt in prompts])
        return {PREFILL: worker.prefill_s(prompts), DECODE: min(worker.decode_s(DECODE_STEPS))}

    def _load_lanes(
        self, lanes: list[Lane], load: Load, reference: Reference
    ) -> tuple[dict[Lane, Any], dict[Lane, float | None]]:
        """Each lane's worker, warm, and a peer's distance from our log-probabilities."""
        workers: dict[Lane, Any] = {}
        errors: dict[Lane, float | None] = dict.fromkeys(lanes)
        for lane in errors:
            settings = dict(lane.settings)
            worker = workers[lane] = self._worker(lane.engine, sum(one.engine == lane.engine for one in workers))
            worker.load(self._setup(lane.engine, settings, reference.source, load))
            if lane.engine != OURS:
                errors[lane] = reference.check(f"{lane.engine} with {settings}", worker.logits, load)
            length = _SPARSE_WARM_UP_TOKENS if settings == _SPARSE_FP8 else _WARM_UP_TOKENS
            worker.prefill_s(reference.prompts(load.batch_size, min(length, load.length)))
            worker.decode_s(2)
        return workers, errors

    def _setup(
        self, engine: str, settings: Settings, source: ModelSource, load: Load, num_layers: int | None = None
    ) -> Setup:
        model = source.folder
        if engine == LLAMA_CPP:
            from longwatch.measure.peers.convert import write_gguf

            model = self.folder / f"{Path(source.name).name}-{settings['weights']}-{num_layers or 'all'}.gguf"
            if not model.exists():
                write_gguf(source, model, settings["weights"], num_layers)
        return Setup(engine, str(model), settings, self.num_threads, load.batch_size, load.length + _ROOM, num_layers)

    def _worker(self, engine: str, number: int) -> Any:
        if (engine, number) not in self._workers:
            self._workers[engine, number] = self.start_worker(engine)
        return self._workers[engine, number]

    def _close_workers(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()


def _check_model(source: ModelSource, load: Load) -> None:
    if source.folder is None:
        raise EngineError(f"The peers cannot load {source.name!r}: name a folder or a model on huggingface.co.")
    if load.length + _ROOM > source.max_length:
        raise EngineError(
            f"{source.name!r} takes {source.max_length:,} tokens, but a case needs {load.length + _ROOM:,}: "
            "choose shorter ones with --cases."
        )


def _in_turn(items: list[Any], number: int) -> list[Any]:
    """Each round starts with another, so that no engine always follows the same one."""
    first = number % max(len(items), 1)
    return items[first:] + items[:first]
