"""Runs cases: the engines take turns, each at its best settings, once its logits have been held against ours."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from longwatch.engine.errors import EngineError
from longwatch.engine.source import ModelSource, resolve_model
from longwatch.kernels.cpu.product import has_bf16
from longwatch.measure.console import say
from longwatch.measure.peers.agreement import TOLERANCE, TOLERANCE_4_BITS, Reference
from longwatch.measure.peers.cases import (
    BFLOAT16,
    DECODE,
    LLAMA_CPP,
    MEMORY,
    OPENVINO,
    OURS,
    PREFILL,
    START,
    Case,
    Load,
    engine_of,
)
from longwatch.measure.peers.limits import LimitMeter, Limits
from longwatch.measure.peers.setup import Prompts, Settings, Setup
from longwatch.measure.peers.start_up import first_token
from longwatch.measure.peers.tuning import TRIAL_LAYERS, TRIAL_TOKENS, best_settings, options
from longwatch.measure.peers.variants import Variant, variants_of
from longwatch.measure.peers.worker import PeerFailure, Worker, busy_process

DECODE_ROUNDS, DECODE_STEPS = 9, 8  # a round's mean step is one sample
_ROOM = DECODE_ROUNDS * (1 + DECODE_STEPS) + 2
_WARM_UP_TOKENS, _SPARSE_WARM_UP_TOKENS = 32, 1500


@dataclass(frozen=True)
class EngineResult:
    """One engine's part of a case. It is `logprob_error` from us on a short prompt, and `kl` on the case's own."""

    samples: Sequence[float]
    settings: Settings = field(default_factory=dict)
    logprob_error: float | None = None
    kl: float | None = None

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


@dataclass
class CaseRunner:
    """`folder` takes the GGUF files. `start_worker` gives something with a `TimedEngine`'s methods."""

    num_threads: int
    folder: Path
    start_worker: Callable[[str], Any] = Worker
    _workers: dict[tuple[str, int], Any] = field(default_factory=dict)

    def run(self, cases: Sequence[Case]) -> Iterator[CaseResult]:
        """Gives each result as soon as it is known."""
        sources = {model: resolve_model(model) for model in {case.load.model for case in cases}}
        by_load = defaultdict(list)
        for case in cases:
            _check_model(sources[case.load.model], case.load)
            if case.precision == BFLOAT16 and not has_bf16():
                say(f"{case.name}: not measured, since this processor has no bf16 instructions")
            else:
                by_load[case.load].append(_with_able_peers(case, sources[case.load.model]))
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
        tune = cache(partial(self._tune, source, load, prompts))
        variants = {case: variants_of(case, tune) for case in cases}

        def taking_part(*metrics: str) -> list[Variant]:
            return list(dict.fromkeys(v for case in cases if case.metric in metrics for v in variants[case].values()))

        scored = {variants[case][entry] for case in cases for entry in case.kl_of if entry in variants[case]}
        checked = {
            one: self._check(one, one in scored, load, reference) for one in taking_part(PREFILL, DECODE, MEMORY)
        }
        if taking_part(MEMORY):  # a process's peak never falls, so trials, checks and compiling happen in others
            self._close_workers()
        workers: dict[Variant, Any] = {}
        for variant in checked:
            workers[variant] = self._load(
                variant, sum(one.engine == variant.engine for one in workers), load, reference
            )
        samples: dict[tuple[str, Variant], list[float]] = defaultdict(list)

        def results(metric: str) -> Iterator[CaseResult]:
            for case in (case for case in cases if case.metric == metric):
                own = {
                    name: replace(checked[one], samples=samples[metric, one]) for name, one in variants[case].items()
                }
                density = workers[variants[case][OURS]].density() if metric == PREFILL else 1.0
                yield CaseResult(case, own, meter.best, meter.best.least_time_s(case, source.config, density), density)

        def prefill(variant: Variant) -> None:
            samples[PREFILL, variant].append(seconds := workers[variant].prefill_s(prompts))
            say(f"{load}: {variant}: {seconds:.2f} s")

        for number in range(max((case.repeats for case in cases if case.metric == PREFILL), default=0)):
            for variant in _in_turn(taking_part(PREFILL), number):
                meter.measure()
                prefill(variant)
        yield from results(PREFILL)
        for variant in taking_part(DECODE, MEMORY):
            if not samples[PREFILL, variant]:
                prefill(variant)
        for number in range(DECODE_ROUNDS if taking_part(DECODE) else 0):
            meter.measure()
            for variant in _in_turn(taking_part(DECODE), number):
                with busy_process() if variant.beside_busy_process else nullcontext():
                    _waking_s, *steps_s = workers[variant].decode_s(1 + DECODE_STEPS)
                samples[DECODE, variant].append(statistics.mean(steps_s))
        yield from results(DECODE)
        for variant in taking_part(MEMORY):
            samples[MEMORY, variant].append(workers[variant].peak_bytes())
        yield from results(MEMORY)

    def _tune(
        self, source: ModelSource, load: Load, prompts: Prompts, peer: str, precision: str
    ) -> dict[str, Settings]:
        say(f"{load}: trying settings of {peer} in {precision}")
        choices = options(peer, load, precision, source.config.head_dim)
        return best_settings(choices, partial(self._trial, engine_of(peer), source, prompts))

    def _trial(self, peer: str, source: ModelSource, prompts: Prompts, settings: Settings) -> dict[str, float]:
        prompts = [prompt[: TRIAL_TOKENS // len(prompts)] for prompt in prompts]
        worker, load = self._worker(peer, 0), Load(source.name, len(prompts[0]), len(prompts))
        worker.load(self._setup(peer, settings, source, load, TRIAL_LAYERS))
        worker.prefill_s(prompts if peer == OPENVINO else [prompt[:_WARM_UP_TOKENS] for prompt in prompts])
        return {PREFILL: worker.prefill_s(prompts), DECODE: min(worker.decode_s(DECODE_STEPS))}

    def _check(self, variant: Variant, with_kl: bool, load: Load, reference: Reference) -> EngineResult:
        """Its distances from our dense float32, as yet without samples."""
        worker, settings, error = self._load(variant, 0, load, reference), dict(variant.settings), None
        if variant.engine != OURS:
            tolerance = TOLERANCE_4_BITS if settings.get("weights") == "q4_0" else TOLERANCE
            error = reference.check(str(variant), worker.first_logits, load, tolerance)
        return EngineResult((), settings, error, reference.kl(worker.logits_at, load.length) if with_kl else None)

    def _load(self, variant: Variant, number: int, load: Load, reference: Reference) -> Any:
        """That worker of the variant's engine, warm."""
        worker, settings = self._worker(variant.engine, number), dict(variant.settings)
        worker.load(self._setup(variant.engine, settings, reference.source, load))
        length = _SPARSE_WARM_UP_TOKENS if "attn_type" in settings else _WARM_UP_TOKENS
        worker.prefill_s(reference.prompts(load.batch_size, min(length, load.length)))
        worker.decode_s(2)
        return worker

    def _setup(
        self, engine: str, settings: Settings, source: ModelSource, load: Load, num_layers: int | None = None
    ) -> Setup:
        model = source.folder
        if engine in (LLAMA_CPP, OPENVINO):
            from longwatch.measure.peers.convert import write_gguf

            weights = settings.get("weights", "f16")
            model = self.folder / f"{Path(source.name).name}-{weights}-{num_layers or 'all'}" / "model.gguf"
            if not model.exists():
                model.parent.mkdir(exist_ok=True)
                write_gguf(source, model, weights, num_layers)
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


def _with_able_peers(case: Case, source: ModelSource) -> Case:
    if OPENVINO not in map(engine_of, case.peers):
        return case
    from longwatch.measure.peers.convert import gguf_architecture

    if gguf_architecture(source.config) == "llama":
        return case
    say(f"{case.name}: {OPENVINO} is left out, since it cannot read {source.name!r} from a GGUF file")
    return replace(case, peers=tuple(peer for peer in case.peers if engine_of(peer) != OPENVINO))


def _in_turn(items: list[Any], number: int) -> list[Any]:
    """Each round starts with another, so that no engine always follows the same one."""
    first = number % max(len(items), 1)
    return items[first:] + items[:first]
