"""The engine's entry point."""

import itertools
import logging
import os
import random
import sys
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from longwatch.engine import config as settings
from longwatch.engine.checks import check_choice, check_flag, check_int, check_optional_int
from longwatch.engine.core.block_pool import BlockPool
from longwatch.engine.core.executor import Executor
from longwatch.engine.core.generation import Generation
from longwatch.engine.core.memory import check_weights_fit, check_whole_prompt_fits, plan_memory
from longwatch.engine.core.request import Request
from longwatch.engine.core.runner import Runner
from longwatch.engine.core.scheduler import Policy, Scheduler, Step
from longwatch.engine.errors import EngineDeadError, EngineError
from longwatch.engine.models.model import Model
from longwatch.engine.outputs import EngineStats, RequestOutput
from longwatch.engine.params import SamplingParams
from longwatch.engine.patterns.sparsity import ATTN_TYPES, choose_sparsity
from longwatch.engine.phases import PhaseClock
from longwatch.engine.source import read_sampling_defaults, resolve_model
from longwatch.engine.text.prompts import Conversation, Prompt, chat_prompt, read_prompt
from longwatch.engine.text.tokenizer import Tokenizer
from longwatch.kernels.fp8 import FORMATS
from longwatch.kernels.ops import load_backend

logger = logging.getLogger(__name__)
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Loads a model and generates with it, from one thread at a time. docs/engine.md describes the arguments."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "auto",
        backend: str = "auto",
        quantization: str | None = None,
        load_format: str = "auto",
        kv_cache_dtype: str = "auto",
        attn_type: str = "dense",
        sparse_config: Mapping[str, Any] | None = None,
        pattern_path: str | os.PathLike[str] | None = None,
        max_model_len: int | None = None,
        extend_context: bool = False,
        max_num_batched_tokens: int | None = None,
        max_num_seqs: int = 256,
        block_size: int = 16,
        num_kv_blocks: int | None = None,
        kv_cache_memory_bytes: int | None = None,
        enable_chunked_prefill: bool = True,
        enable_prefix_caching: bool = True,
        kv_cache_cpu: bool = False,
        num_host_blocks: int | None = None,
        offload_window: int = 8192,
        capacity_policy: str = "max_utilization",
        tensor_parallel_size: int = 1,
        generation_config: str | os.PathLike[str] = "auto",
        enforce_eager: bool = False,
        seed: int | None = None,
        time_phases: bool = False,
        verbose: bool = True,
    ) -> None:
        chosen_device = settings.choose_device(device, backend)
        on_gpu = chosen_device.type != "cpu"
        budget = check_optional_int("max_num_batched_tokens", max_num_batched_tokens) or (8192 if on_gpu else 1024)
        check_choice("capacity_policy", capacity_policy, ("max_utilization", "guaranteed_no_evict"))
        check_choice("kv_cache_dtype", kv_cache_dtype, ("auto", *FORMATS))
        window = check_int("offload_window", offload_window) if check_flag("kv_cache_cpu", kv_cache_cpu) else None
        check_choice("attn_type", attn_type, ATTN_TYPES)
        check_flag("extend_context", extend_context)
        self.scheduler_config = policy = Policy(
            block_size=check_int("block_size", block_size),
            budget=budget,
            max_num_seqs=check_int("max_num_seqs", max_num_seqs),
            chunked=check_flag("enable_chunked_prefill", enable_chunked_prefill),
            prefix_caching=check_flag("enable_prefix_caching", enable_prefix_caching),
            reserve_whole_length=capacity_policy == "guaranteed_no_evict",
        )
        source = resolve_model(model, quantization, load_format)
        self.config = config = settings.EngineConfig(
            model=source.config,
            device=chosen_device,
            backend=settings.choose_backend(backend, chosen_device),
            dtype=settings.choose_dtype(dtype, source.config, chosen_device),
            kv_cache_dtype=kv_cache_dtype,
            sparsity=choose_sparsity(attn_type, sparse_config, pattern_path, source),
            block_size=policy.block_size,
            max_model_len=settings.choose_max_length(max_model_len, source.config, extend_context),
            max_num_batched_tokens=budget,
            tensor_parallel_size=settings.check_num_ranks(tensor_parallel_size, source.config, chosen_device),
            # Events cannot time the inside of a graph, and one rank's failed capture would leave the others waiting.
            enforce_eager=check_flag("enforce_eager", enforce_eager)
            or (on_gpu and (time_phases or tensor_parallel_size > 1)),
        )
        self.sampling_defaults = read_sampling_defaults(source, generation_config)
        self._tokenizer = source.load_tokenizer()
        tokenizer_eos = None if self._tokenizer is None else self._tokenizer.eos_token_id
        self._eos_token_ids = source.eos_token_ids | (set() if tokenizer_eos is None else {tokenizer_eos})
        check_weights_fit(config)
        make_plan = partial(plan_memory, config, num_kv_blocks, kv_cache_memory_bytes, window, num_host_blocks)
        self._runner: Runner | Executor
        has_ranks, use_events = config.tensor_parallel_size > 1, time_phases and on_gpu
        self._clock = PhaseClock(use_events and not has_ranks, has_ranks, bool(config.model.experts.layers))
        if has_ranks:
            self._runner = Executor(source, config, make_plan, self._clock, use_events)
            self._plan = plan = self._runner.plan
        else:
            network = Model(source, load_backend(config.backend), config.dtype, config.device)
            self._plan = plan = make_plan()
            self._runner = Runner(config, plan, network, self._clock)
        if verbose:
            print(plan.describe(config) + settings.speed_hint(config), file=sys.stderr)
        windows = [group.window for group in config.layer_groups]
        pool = BlockPool(plan.num_blocks * len(windows), plan.num_host_blocks * len(windows), plan.max_idle_blocks)
        self._scheduler = Scheduler(pool, policy, windows)
        self._generations: dict[str, Generation] = {}
        self._undelivered: dict[str, RequestOutput] = {}  # of `add_request`'s requests that advanced in `generate`
        self._seeds = random.Random(check_optional_int("seed", seed, None))
        self._request_numbers = itertools.count()
        self._num_steps = self._num_computed_tokens = 0
        self._fatal_fault: str | None = None

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. If any prompt is refused, none is run."""
        prompts = list(prompts) if isinstance(prompts, list | tuple) else [prompts]  # type: ignore[list-item]
        all_params = sampling_params if isinstance(sampling_params, Sequence) else [sampling_params] * len(prompts)
        if len(all_params) != len(prompts):
            raise EngineError(f"There are {len(prompts)} prompts but {len(all_params)} SamplingParams: give one each.")
        adders = [partial(self.add_request, prompt=p, params=s) for p, s in zip(prompts, all_params, strict=True)]
        return self._run_to_end(adders, use_tqdm)

    def logits(self, prompt: Prompt, positions: range) -> torch.Tensor:
        """The float32 logits [positions, vocabulary] that these prompt positions give for their next tokens."""
        length = len(read_prompt(prompt, self._tokenizer, self.config.model.vocab_size)[1])
        if not isinstance(positions, range) or not positions or not 0 <= positions[0] <= positions[-1] < length:
            raise EngineError(f"positions must be a rising range within the prompt's {length:,}, not {positions!r}.")
        rows = torch.empty(len(positions), self.config.model.vocab_size)

        def add(request_id: str) -> None:
            self.add_request(request_id, prompt, SamplingParams(temperature=0, max_tokens=1))
            self._generations[request_id].record_logits(positions, rows)

        if error := self._run_to_end([add], use_tqdm=False)[0].outputs[0].error:
            raise RuntimeError(error)
        return rows

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
    ) -> list[RequestOutput]:
        """Answer a conversation, or each of a list of them, through the model's chat template."""
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Any = messages if several else [messages]
        prompts = [chat_prompt(each, self._tokenizer, add_generation_prompt) for each in conversations]
        return self.generate(prompts, sampling_params, use_tqdm)

    def add_request(self, request_id: str, prompt: Prompt, params: SamplingParams | None = None) -> None:
        self._check_alive()
        if request_id in self._generations or request_id in self._undelivered:
            raise EngineError(f"The request id {request_id!r} is in use: choose another, or abort that request.")
        if not isinstance(params, SamplingParams | None):
            raise EngineError(f"Settings must be a SamplingParams, not {type(params).__name__}.")
        params, vocab_size = params or self.get_default_sampling_params(), self.config.model.vocab_size
        params = replace(params, seed=self._seeds.getrandbits(63) if params.seed is None else params.seed)
        params.check_vocabulary(vocab_size)
        if params.stop and self._tokenizer is None:
            raise EngineError("This model has no tokenizer, so it cannot match stop strings: use stop_token_ids.")
        text, token_ids = read_prompt(prompt, self._tokenizer, vocab_size)
        length = len(token_ids)
        if not self._scheduler.policy.chunked:
            check_whole_prompt_fits(self.config, self._plan, length)
        sparsity = self.config.sparsity
        sparse, span = (sparsity.positions(length), sparsity.span) if sparsity else (range(0), None)
        request = Request(request_id, array("i", token_ids), length, self._max_length(length, params), sparse, span)
        self._generations[request_id] = Generation(request, text, params, self._tokenizer, self._eos_token_ids)
        self._scheduler.add(request)

    def abort_request(self, request_id: str | Iterable[str]) -> None:
        """Drop requests and free their blocks. They give no further output; an unknown id is ignored."""
        for each in [request_id] if isinstance(request_id, str | int) else list(request_id):
            self._undelivered.pop(each, None)
            if generation := self._generations.pop(each, None):
                self._scheduler.remove(generation.request)

    def has_unfinished_requests(self) -> bool:
        return bool(self._generations or self._undelivered)

    def step(self) -> list[RequestOutput]:
        """Spend one token budget, and return the requests that gained a token or ended."""
        if self._undelivered:
            outputs, self._undelivered = list(self._undelivered.values()), {}
            return outputs
        self._check_alive()
        if not self._generations:
            self._ping()
            return []
        device = self.config.device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            step = None
            try:
                self._clock.start()
                step = self._scheduler.schedule()
                self._clock.lap("scheduling")
                advanced = self._run(step)
            except Exception as error:
                advanced = self._fail(step, error)
            except BaseException as interruption:  # Ctrl-C: the step is lost, but its requests' ends are reported
                self._undelivered = {out.request_id: out for out in self._deliver(self._fail(step, interruption))}
                raise
        return self._deliver(advanced)

    def stats(self) -> EngineStats:
        scheduler, pool = self._scheduler, self._scheduler.pool
        self._check_alive()
        parts = len(self.config.layer_groups)  # the pool's blocks are one group's, and these are all layers'
        return EngineStats(
            num_blocks=pool.device.size // parts,
            num_free_blocks=pool.device.num_available // parts,
            num_host_blocks=pool.host.size // parts,
            num_free_host_blocks=pool.host.num_available // parts,
            peak_used_blocks=-(-pool.peak_held // parts),
            block_bytes=self.config.block_bytes,
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
            num_preemptions=scheduler.num_preemptions,
            num_steps=self._num_steps,
            num_computed_tokens=self._num_computed_tokens,
            num_cached_tokens=scheduler.num_cached_tokens,
            phase_s=dict(self._clock.seconds),
            rank_pids=self._runner.pids if isinstance(self._runner, Executor) else (),
            **self._runner.usage()._asdict(),
        )

    def max_request_length(self, num_prompt_tokens: int) -> int:
        """The most tokens, with the answer, that the pool has room for. An answer's last token needs none."""
        sparse = self.config.sparsity.positions(num_prompt_tokens) if self.config.sparsity else range(0)
        return self._scheduler.capacity(sparse.step if self._scheduler.policy.chunked else num_prompt_tokens) + 1

    def get_default_sampling_params(self) -> SamplingParams:
        """What a request without params gets."""
        return SamplingParams(**self.sampling_defaults)

    def get_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise EngineError("This model has no tokenizer: add its tokenizer files to the folder.")
        return self._tokenizer

    def reset_prefix_cache(self) -> None:
        self._scheduler.pool.forget_prefixes()

    def _run_to_end(self, adders: Sequence[Callable[[str], None]], use_tqdm: bool) -> list[RequestOutput]:
        """Each adder adds a request under the id that it is given. Other requests' outputs wait for the next `step`."""
        taken = self._generations.keys() | self._undelivered.keys()
        free_ids = (name for number in self._request_numbers if (name := str(number)) not in taken)
        outputs: dict[str, Any] = dict.fromkeys(itertools.islice(free_ids, len(adders)))
        others: dict[str, RequestOutput] = {}
        try:
            for request_id, add in zip(outputs, adders, strict=True):
                add(request_id)
            show = use_tqdm and sys.stderr.isatty()
            with tqdm(total=len(outputs), unit="prompt", delay=2, leave=False) if show else nullcontext() as progress:
                num_finished = 0
                while num_finished < len(outputs):
                    for output in self.step():
                        (outputs if output.request_id in outputs else others)[output.request_id] = output
                        num_finished += output.finished and output.request_id in outputs
                    if progress is not None:
                        progress.update(num_finished - progress.n)
        finally:
            self.abort_request(outputs)
            self._undelivered = others | self._undelivered
        return list(outputs.values())

    def _max_length(self, num_prompt_tokens: int, params: SamplingParams) -> int:
        limit, room = self.config.max_model_len, self.max_request_length(num_prompt_tokens)
        if num_prompt_tokens >= limit:
            hint = " or raise max_model_len" if limit < self.config.model.max_length else self.config.model.length_note
            raise EngineError(
                f"The prompt has {num_prompt_tokens:,} tokens, but max_model_len is {limit:,}, answer included: "
                f"shorten the prompt{hint}."
            )
        max_tokens = params.max_tokens or max(room - num_prompt_tokens, 1)
        max_length = min(num_prompt_tokens + max_tokens, limit)
        if max_length > room:
            need, num_blocks = -(-(max_length - 1) // self.config.block_size), (room - 1) // self.config.block_size
            raise EngineError(
                f"A prompt of {num_prompt_tokens:,} tokens with max_tokens={max_tokens:,} needs {need:,} KV blocks "
                f"({max_length - 1:,} tokens), but the pool has {num_blocks:,} ({room - 1:,} tokens): "
                "shorten it, raise num_kv_blocks, or use kv_cache_dtype='fp8' or kv_cache_cpu=True."
            )
        return max_length

    def _run(self, step: Step) -> list[Generation]:
        generations = [self._generations[request.id] for request in step.requests]
        specs = [generation.sample_specs(start) for generation, start in zip(generations, step.starts, strict=True)]
        carried = {request.id: self._generations[request.id].carried for request in self._scheduler.running}
        samples = iter(self._runner.run(step, specs, carried))
        self._num_steps += 1
        self._num_computed_tokens += sum(request.num_computed for request in step.requests) - sum(step.starts)
        advanced = []
        for generation, own_specs in zip(generations, specs, strict=True):
            for spec, sample in zip(own_specs, samples, strict=False):
                if not generation.finish_reason:
                    generation.accept(spec, sample)
            if generation.finish_reason == "error":
                self.reset_prefix_cache()
            if generation.finish_reason or (own_specs and own_specs[-1].known_token is None):
                advanced.append(generation)
        self._clock.lap("sampling")
        self._clock.stop()
        return advanced

    def _fail(self, step: Step | None, error: BaseException) -> list[Generation]:
        """End the step's requests. Any cached block may be half written or half moved, so all are forgotten."""
        reason = f"{type(error).__name__}: {error}"
        logger.error("A step failed, and its requests end with an error. %s", reason)
        logger.debug("The failed step's traceback:", exc_info=error)
        self.reset_prefix_cache()
        requests = self._scheduler.running if step is None else step.requests
        failed = [self._generations[request.id] for request in requests]
        if not self._runner.device_is_alive():
            self._fatal_fault = reason
        if self._fatal_fault or not failed:  # if nothing could even be scheduled, the queue would wait for ever
            failed = list(self._generations.values())
        for generation in failed:
            generation.fail(reason)
        return failed

    def _deliver(self, generations: list[Generation]) -> list[RequestOutput]:
        self.abort_request([generation.request.id for generation in generations if generation.finish_reason])
        return [generation.output() for generation in generations]

    def _ping(self) -> None:
        """So that an idle server learns of a lost rank."""
        try:
            if isinstance(self._runner, Executor):
                self._runner.ping()
        except EngineDeadError as error:
            logger.error("%s", error)
            self._fatal_fault = str(error)
            raise

    def _check_alive(self) -> None:
        if self._fatal_fault:
            raise EngineDeadError(
                f"The engine is dead: it has lost its device or a rank ({self._fatal_fault}). Restart the process."
            )
