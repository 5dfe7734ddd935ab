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
from longwatch.measure.console import say
from longwatch.measure.peers.agreement import Reference
from longwatch.measure.peers.cases import DECODE, LLAMA_CPP, MEMORY, OURS, PREFILL, START, Case, Load
from longwatch.measure.peers.engines import Prompts, Setup
from longwatch.measure.peers.limits import LimitMeter, Limits
from longwatch.measure.peers.start_up import first_token
from longwatch.measure.peers.tuning import TRIAL_LAYERS, TRIAL_TOKENS, Settings, best_settings, options
from longwatch.measure.peers.worker import PeerFailure, Worker

DECODE_ROUNDS, DECODE_STEPS = 9, 8  # a round's mean step is one sample
_ROOM = DECODE_ROUNDS * DECODE_STEPS + 2
_SPARSE_FP8 = {"attn_type": "sparse", "kv_cache_dtype": "fp8"}
_WARM_UP_TOKENS, _SPARSE_WARM_UP_TOKENS = 32, 1500


@dataclass(frozen=True)
class EngineResult:
    """One engine's part of a case. `logprob_error` is how far a peer's log-probabilities are from ours."""

    samples: Sequence[float]
    settings: Settings = field(default_factory=dict)
    logprob_error: float | None = None

    @property
    def value(self) -> float:
        return statistics.median(self.samples)


@dataclass(frozen=True)
class CaseResult:
    case: Case
    entries: Mapping[str, EngineResult]
    limits: Limits
    least_time_s: float | None = None
    density: float = 1.0


class Variant(NamedTuple):
    """An engine at some settings, and so one process."""

    engine: str
    settings: tuple[tuple[str, Any], ...]


@dataclass
class CaseRunner:
    """`folder` takes the GGUF files. `start_worker` gives something with a `TimedEngine`'s methods."""

    num_threads: int
    folder: Path
    start_worker: Callable[[str], Any] = Worker
    _workers: dict[tuple[str, int], Any] = field(default_factory=dict)

    def run(self, cases: Sequence[Case]) -> Iterator[CaseResult]:
        """Gives each result as soon as it is known."""
        by_load = defaultdict(list)
        for case in cases:
            by_load[case.load].append(case)
        sources = {load.model: resolve_model(load.model) for load in by_load}
        for load in by_load:
            _check_model(sources[load.model], load)
        torch.set_num_threads(self.num_threads)
        meter, reference_for = LimitMeter(), cache(Reference)
        try:
            for load in sorted(by_load):
                source, own = sources[load.model], by_load[load]
                if own[0].metric == START:
                    yield self._run_commands(own[0], source, meter)
                else:
                    yield from self._run_load(own, reference_for(source), meter)
        finally:
            self._close_workers()

    def _run_commands(self, case: Case, source: ModelSource, meter: LimitMeter) -> CaseResult:
        samples: dict[str, list[float]] = {engine: [] for engine in (OURS, *case.peers)}
        for number in range(1 + case.repeats):  # the first round warms every cache
            say(f"{case.name}: round {number} of {case.repeats}")
            meter.measure()
            texts = {}
            for engine in _in_turn(list(samples), number):
                seconds, texts[engine] = first_token(engine, str(source.folder), self.num_threads)
                samples[engine].append(seconds)
            if len(set(texts.values())) > 1:
                raise PeerFailure(f"the commands' first tokens differ: {texts}")
        return CaseResult(case, {engine: EngineResult(times[1:]) for engine, times in samples.items()}, meter.best)

    def _run_load(self, cases: list[Case], reference: Reference, meter: LimitMeter) -> Iterator[CaseResult]:
        load, source = cases[0].load, reference.source
        prompts = reference.prompts(load.batch_size, load.length)
        variants = self._choose_variants(cases, source, prompts)
        if any(case.metric == MEMORY for case in cases):
            # A process's peak never falls, so the trials and any compiling of our kernels happen in others.
            self._load_variants([variants[case][0] for case in cases if case.metric == MEMORY], load, reference)
            self._close_workers()
        workers, errors = self._load_variants(
            [variant for own in variants.values() for variant in own], load, reference
        )
        samples: dict[tuple[str, Variant], list[float]] = defaultdict(list)

        def variants_of(*metrics: str) -> list[Variant]:
            return list(
                dict.fromkeys(variant for case in cases if case.metric in metrics for variant in variants[case])
            )

        def results(metric: str) -> Iterator[CaseResult]:
            for case in (case for case in cases if case.metric == metric):
                own = {
                    one.engine: EngineResult(samples[metric, one], dict(one.settings), errors[one])
                    for one in variants[case]
                }
                density = workers[variants[case][0]].density() if metric == PREFILL else 1.0
                yield CaseResult(case, own, meter.best, meter.best.least_time_s(case, source.config, density), density)

        def prefill(variant: Variant) -> None:
            meter.measure()
            samples[PREFILL, variant].append(seconds := workers[variant].prefill_s(prompts))
            say(f"{load}: {variant.engine} {dict(variant.settings)}: {seconds:.2f} s")

        for number in range(max((case.repeats for case in cases if case.metric == PREFILL), default=0)):
            for variant in _in_turn(variants_of(PREFILL), number):
                prefill(variant)
        yield from results(PREFILL)
        for variant in variants_of(DECODE, MEMORY):
            if not samples[PREFILL, variant]:
                prefill(variant)
        for number in range(DECODE_ROUNDS if variants_of(DECODE) else 0):
            meter.measure()
            for variant in _in_turn(variants_of(DECODE), number):
                samples[DECODE, variant].append(statistics.mean(workers[variant].decode_s(DECODE_STEPS)))
        yield from results(DECODE)
        for variant in variants_of(MEMORY):
            samples[MEMORY, variant].append(workers[variant].peak_bytes())
        yield from results(MEMORY)

    def _choose_variants(self, cases: list[Case], source: ModelSource, prompts: Prompts) -> dict[Case, list[Variant]]:
        """Each case's variants, ours first."""
        load, best = cases[0].load, {}
        for peer in dict.fromkeys(peer for case in cases for peer in case.peers):
            say(f"{load}: trying settings of {peer}")
            choices = options(peer, load, source.config.head_dim)
            best[peer] = best_settings(choices, partial(self._trial, peer, source, prompts))
        return {
            case: [
                Variant(OURS, tuple(_SPARSE_FP8.items()) if case.sparse_fp8 else ()),
                *(Variant(p, tuple(best[p][DECODE if case.metric == DECODE else PREFILL].items())) for p in case.peers),
            ]
            for case in cases
        }

    def _trial(self, peer: str, source: ModelSource, prompts: Prompts, settings: Settings) -> dict[str, float]:
        prompts = [prompt[: TRIAL_TOKENS // len(prompts)] for prompt in prompts]
        worker, load = self._worker(peer, 0), Load(source.name, len(prompts[0]), len(prompts))
        worker.load(self._setup(peer, settings, source, load, TRIAL_LAYERS))
        worker.prefill_s([prompt[:_WARM_UP_TOKENS] for prompt in prompts])
        return {PREFILL: worker.prefill_s(prompts), DECODE: min(worker.decode_s(DECODE_STEPS))}

    def _load_variants(
        self, variants: list[Variant], load: Load, reference: Reference
    ) -> tuple[dict[Variant, Any], dict[Variant, float | None]]:
        """Each variant's worker, warm, and a peer's distance from our log-probabilities."""
        workers: dict[Variant, Any] = {}
        errors: dict[Variant, float | None] = dict.fromkeys(variants)
        for variant in errors:
            settings = dict(variant.settings)
            worker = workers[variant] = self._worker(
                variant.engine, sum(one.engine == variant.engine for one in workers)
            )
            worker.load(self._setup(variant.engine, settings, reference.source, load))
            if variant.engine != OURS:
                errors[variant] = reference.check(f"{variant.engine} with {settings}", worker.logits, load)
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
