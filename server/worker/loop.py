"""The worker's loop: it takes requests, steps, and reports."""

import os
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from time import perf_counter

import torch

from longwatch.engine.errors import EngineDeadError, EngineError
from longwatch.engine.llm import LLM
from longwatch.engine.outputs import RequestOutput
from longwatch.engine.params import SamplingParams
from longwatch.server.errors import ApiError
from longwatch.server.input_processor import InputProcessor, Prompts
from longwatch.server.messages import (
    HEARTBEAT_S,
    Accepted,
    CompletionRequest,
    Failed,
    Ready,
    StartFailed,
    StepOutput,
    TokenOutput,
    frame,
)
from longwatch.server.settings import EngineSettings
from longwatch.server.worker.admission import Admission, Choice
from longwatch.server.worker.echo import echo_of
from longwatch.server.worker.input_queue import InputQueue

_WARM_UP_TOKENS = 40
_USUAL_ANSWER_TOKENS = 1024


def work(channel: socket.socket, settings: EngineSettings) -> None:
    # A step gives up the interpreter lock at each kernel, and would wait 5 ms for it behind a tokenising thread.
    sys.setswitchinterval(0.0005)
    if settings.num_threads:
        torch.set_num_threads(settings.num_threads)
    try:
        worker = Worker(LLM(settings.model, **settings.arguments))
        worker.warm_up()
    except EngineError as error:
        channel.sendall(frame(StartFailed(str(error))))
        return
    # After a lost device or rank the engine has logged the cause, and only a new process can recover.
    with suppress(EngineDeadError, ConnectionError):
        worker.run(channel)


@dataclass(frozen=True)
class _Job:
    """A request until its last choice ends. The engine knows a choice as "request id/index"."""

    request: CompletionRequest
    prompts: Prompts
    params: SamplingParams
    arrived_at: float
    num_sent: dict[int, int]  # by unfinished choice, the characters sent so far
    waits_s: dict[int, float]  # by started choice, its time before the engine got it


class Worker:
    def __init__(self, llm: LLM) -> None:
        self._llm, tokenizer = llm, None
        with suppress(EngineError):
            tokenizer = llm.get_tokenizer()
        pool_length = llm.max_request_length(llm.config.max_model_len)
        self._context_length = min(llm.config.max_model_len, pool_length)
        self._processor = InputProcessor(
            tokenizer, llm.config.model.vocab_size, llm.config.max_model_len, self._context_length
        )
        self._admission = Admission(llm.scheduler_config.max_num_seqs, llm.scheduler_config.budget, pool_length)
        self._jobs: dict[str, _Job] = {}
        self._num_preemptions = 0

    def warm_up(self) -> None:
        """Compiles or loads the kernels that every request needs, before the server calls itself healthy."""
        length = max(min(_WARM_UP_TOKENS, self._context_length - 2), 1)
        params = SamplingParams(max_tokens=min(2, self._context_length - length), seed=0, ignore_eos=True)
        (output,) = self._llm.generate({"prompt_token_ids": [0] * length}, params, use_tqdm=False)
        if error := output.outputs[0].error:
            raise EngineError(f"The model failed on a trial prompt. {error}")
        self._llm.reset_prefix_cache()

    def run(self, channel: socket.socket) -> None:
        inputs = InputQueue(channel, self._processor.encode)
        channel.sendall(frame(Ready(os.getpid(), self._context_length, self._llm.stats().rank_pids)))
        while True:
            aborted, requests = inputs.take(0 if self._jobs else HEARTBEAT_S)
            for request_id in aborted:
                self._abort(request_id)
            news = [self._queue(request, prompts) for request, prompts in requests]
            if answers := list(filter(None, news + [self._start(choice) for choice in self._admission.take()])):
                channel.sendall(self._step_output([*answers]))  # before the step, which may be long
            events = [self._describe(output) for output in self._llm.step()]
            channel.sendall(self._step_output([event for event in events if event]))

    def _queue(self, request: CompletionRequest, prompts: Prompts | ApiError) -> Failed | None:
        if isinstance(prompts, ApiError):
            return Failed(request.id, prompts)
        defaults = {name: value for name, value in self._llm.sampling_defaults.items() if name not in request.given}
        params, indexes = replace(request.params, **defaults), range(request.num_choices)
        self._jobs[request.id] = _Job(request, prompts, params, perf_counter(), dict.fromkeys(indexes, 0), {})
        choices, can_share = [], self._llm.scheduler_config.prefix_caching and params.prompt_logprobs is None
        for index in indexes:
            length = len(prompts[number := index // request.n])
            most = min(params.max_tokens or request.most_tokens, request.most_tokens, self._context_length - length)
            expected = most if params.max_tokens else min(most, _USUAL_ANSWER_TOKENS)
            choices.append(Choice(request.id, index, number if can_share else index, length, most, expected))
        self._admission.add(choices)
        return None

    def _start(self, choice: Choice) -> Accepted | Failed | None:
        """A request is accepted with its first choice, since the engine may still refuse its settings."""
        job = self._jobs[request_id := choice.request_id]
        number, offset = divmod(choice.index, job.request.n)
        seed = None if job.params.seed is None else job.params.seed + offset
        job.waits_s[choice.index] = perf_counter() - job.arrived_at
        try:
            params = replace(job.params, max_tokens=choice.max_tokens, seed=seed)
            self._llm.add_request(f"{request_id}/{choice.index}", {"prompt_token_ids": job.prompts[number]}, params)
        except EngineError as error:
            self._abort(request_id)
            return Failed(request_id, ApiError(400, str(error)))
        return None if choice.index else Accepted(request_id, [len(token_ids) for token_ids in job.prompts])

    def _abort(self, request_id: str) -> None:
        if job := self._jobs.pop(request_id, None):
            self._llm.abort_request(f"{request_id}/{index}" for index in job.num_sent)
            self._admission.abort(request_id)

    def _describe(self, output: RequestOutput) -> TokenOutput | Failed | None:
        request_id, _, number = output.request_id.rpartition("/")
        index, answer = int(number), output.outputs[0]
        if (job := self._jobs.get(request_id)) is None:  # another of its choices has just failed
            return None
        if answer.finish_reason == "error":
            self._abort(request_id)
            return Failed(request_id, ApiError(500, f"The engine failed. {answer.error}", code="engine_error"))
        self._admission.note_token(request_id, index, output.finished)
        text = answer.text[job.num_sent.pop(index) :]
        if not output.finished:
            job.num_sent[index] = len(answer.text)
        elif not job.num_sent:
            del self._jobs[request_id]
        echo = None
        if job.request.echo and len(answer.token_ids) == 1:
            echo = echo_of(job.request.prompts[index // job.request.n], output, self._processor.tokenizer)
        return TokenOutput(
            request_id,
            index,
            answer.token_ids[-1],
            text,
            answer.logprobs[-1] if answer.logprobs else None,
            answer.finish_reason,
            answer.stop_reason,
            output.num_cached_tokens,
            job.waits_s[index] + (output.metrics.queue_s or 0.0),
            echo,
        )

    def _step_output(self, events: list[Accepted | Failed | TokenOutput]) -> bytes:
        stats = self._llm.stats()
        num_new, self._num_preemptions = stats.num_preemptions - self._num_preemptions, stats.num_preemptions
        return frame(StepOutput(events, stats.num_running, 1 - stats.num_free_blocks / stats.num_blocks, num_new))
