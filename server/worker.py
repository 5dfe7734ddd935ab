"""The process that holds the engine: it takes requests, steps, and reports."""

import os
import socket
import sys
from contextlib import suppress
from dataclasses import replace

import torch

from longwatch.engine.errors import EngineDeadError, EngineError
from longwatch.engine.llm import LLM
from longwatch.engine.outputs import RequestOutput
from longwatch.engine.params import SamplingParams
from longwatch.server.errors import ApiError
from longwatch.server.input_processor import InputProcessor, Prompts
from longwatch.server.input_queue import InputQueue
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

_WARM_UP_TOKENS = 40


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
        # By request and unfinished choice, the characters sent so far. The engine knows a choice as "request id/index".
        self._num_sent: dict[str, dict[int, int]] = {}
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
            aborted, requests = inputs.take(0 if self._num_sent else HEARTBEAT_S)
            for request_id in aborted:
                self._abort(request_id)
            if requests:  # answered before the step, which may be long
                channel.sendall(self._step_output([self._admit(request, prompts) for request, prompts in requests]))
            events = [self._describe(output) for output in self._llm.step()]
            channel.sendall(self._step_output([event for event in events if event]))

    def _admit(self, request: CompletionRequest, prompts: Prompts | ApiError) -> Accepted | Failed:
        if isinstance(prompts, ApiError):
            return Failed(request.id, prompts)
        self._num_sent[request.id] = dict.fromkeys(range(request.num_choices), 0)
        try:
            for index in range(request.num_choices):
                token_ids, seed = prompts[index // request.n], request.params.seed
                room = self._context_length - len(token_ids)
                params = replace(
                    request.params,
                    max_tokens=min(request.params.max_tokens or room, room),
                    seed=None if seed is None else seed + index % request.n,
                )
                self._llm.add_request(f"{request.id}/{index}", {"prompt_token_ids": token_ids}, params)
        except EngineError as error:
            self._abort(request.id)
            return Failed(request.id, ApiError(400, str(error)))
        return Accepted(request.id, [len(token_ids) for token_ids in prompts])

    def _abort(self, request_id: str) -> None:
        self._llm.abort_request(f"{request_id}/{index}" for index in self._num_sent.pop(request_id, ()))

    def _describe(self, output: RequestOutput) -> TokenOutput | Failed | None:
        request_id, _, number = output.request_id.rpartition("/")
        index, answer = int(number), output.outputs[0]
        if (num_sent := self._num_sent.get(request_id)) is None:  # another of its choices has just failed
            return None
        if answer.finish_reason == "error":
            self._abort(request_id)
            return Failed(request_id, ApiError(500, f"The engine failed. {answer.error}", code="engine_error"))
        text = answer.text[num_sent.pop(index) :]
        if not output.finished:
            num_sent[index] = len(answer.text)
        elif not num_sent:
            del self._num_sent[request_id]
        return TokenOutput(
            request_id,
            index,
            answer.token_ids[-1],
            text,
            answer.logprobs[-1] if answer.logprobs else None,
            answer.finish_reason,
            answer.stop_reason,
            output.num_cached_tokens,
            output.metrics.queue_s or 0.0,
        )

    def _step_output(self, events: list[Accepted | Failed | TokenOutput]) -> bytes:
        stats = self._llm.stats()
        num_new, self._num_preemptions = stats.num_preemptions - self._num_preemptions, stats.num_preemptions
        return frame(StepOutput(events, stats.num_running, 1 - stats.num_free_blocks / stats.num_blocks, num_new))
