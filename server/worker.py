"""The process that holds the engine: it takes orders, steps, and reports."""

import os
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from longwatch.engine.errors import EngineDeadError, EngineError
from longwatch.engine.llm import LLM
from longwatch.engine.outputs import RequestOutput
from longwatch.engine.params import SamplingParams
from longwatch.server.encoder import Encoder, Prompts
from longwatch.server.errors import ApiError
from longwatch.server.intake import Intake
from longwatch.server.messages import HEARTBEAT_S, Accepted, Failed, Order, Ready, Report, StartFailed, Token, frame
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
    # After a lost device the engine has logged the cause, and only a new process can recover.
    with suppress(EngineDeadError, ConnectionError):
        worker.run(channel)


@dataclass
class _Choice:
    order_id: str
    index: int
    num_sent_characters: int = 0


class Worker:
    def __init__(self, llm: LLM) -> None:
        self._llm, tokenizer = llm, None
        with suppress(EngineError):
            tokenizer = llm.get_tokenizer()
        stats = llm.stats()
        # An answer's last token is never computed, so it needs no slot.
        pool_length = (stats.num_blocks + stats.num_host_blocks) * llm.config.block_size + 1
        self._context_length = min(llm.config.max_model_len, pool_length)
        self._encoder = Encoder(tokenizer, llm.config.model.vocab_size, llm.config.max_model_len, self._context_length)
        self._choices: dict[str, _Choice] = {}  # the unfinished ones, by the engine's request id
        self._request_ids: dict[str, set[str]] = {}  # of each order's unfinished choices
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
        intake = Intake(channel, self._encoder.encode)
        channel.sendall(frame(Ready(os.getpid(), self._context_length)))
        while True:
            aborted, orders = intake.take(0 if self._choices else HEARTBEAT_S)
            for order_id in aborted:
                self._abort(order_id)
            if orders:  # answered before the step, which may be long
                channel.sendall(self._report([self._admit(order, prompts) for order, prompts in orders]))
            outputs = self._llm.step()
            channel.sendall(self._report([self._describe(out) for out in outputs if out.request_id in self._choices]))

    def _admit(self, order: Order, prompts: Prompts | ApiError) -> Accepted | Failed:
        if isinstance(prompts, ApiError):
            return Failed(order.id, prompts)
        self._request_ids[order.id] = request_ids = set()
        try:
            for index in range(order.num_choices):
                token_ids, seed = prompts[index // order.n], order.params.seed
                room = self._context_length - len(token_ids)
                params = replace(
                    order.params,
                    max_tokens=min(order.params.max_tokens or room, room),
                    seed=None if seed is None else seed + index % order.n,
                )
                self._llm.add_request(request_id := f"{order.id}/{index}", {"prompt_token_ids": token_ids}, params)
                self._choices[request_id] = _Choice(order.id, index)
                request_ids.add(request_id)
        except EngineError as error:
            self._abort(order.id)
            return Failed(order.id, ApiError(400, str(error)))
        return Accepted(order.id, [len(token_ids) for token_ids in prompts])

    def _abort(self, order_id: str) -> None:
        for request_id in self._request_ids.pop(order_id, ()):
            self._llm.abort_request(request_id)
            del self._choices[request_id]

    def _describe(self, output: RequestOutput) -> Token | Failed:
        choice, answer = self._choices[output.request_id], output.outputs[0]
        if answer.finish_reason == "error":
            self._abort(choice.order_id)
            return Failed(choice.order_id, ApiError(500, f"The engine failed. {answer.error}", code="engine_error"))
        if output.finished:
            del self._choices[output.request_id]
            self._request_ids[choice.order_id].remove(output.request_id)
            if not self._request_ids[choice.order_id]:
                del self._request_ids[choice.order_id]
        text, choice.num_sent_characters = answer.text[choice.num_sent_characters :], len(answer.text)
        return Token(
            choice.order_id,
            choice.index,
            answer.token_ids[-1],
            text,
            answer.logprobs[-1] if answer.logprobs else None,
            answer.finish_reason,
            answer.stop_reason,
            output.num_cached_tokens,
            output.metrics.queue_s or 0.0,
        )

    def _report(self, events: list[Accepted | Failed | Token]) -> bytes:
        stats = self._llm.stats()
        num_new, self._num_preemptions = stats.num_preemptions - self._num_preemptions, stats.num_preemptions
        return frame(Report(events, stats.num_running, 1 - stats.num_free_blocks / stats.num_blocks, num_new))
