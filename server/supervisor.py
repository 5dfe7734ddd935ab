"""Keeps a worker alive, bounds the queue, and sees that every request ends with its answer or an error."""

import asyncio
import logging
import pickle
from collections.abc import Callable
from typing import Any

from longwatch.engine.errors import EngineError
from longwatch.server.errors import ApiError
from longwatch.server.launcher import Launcher
from longwatch.server.limits import MAX_ANSWERS_BYTES
from longwatch.server.messages import (
    HEADER_BYTES,
    Abort,
    Accepted,
    CompletionRequest,
    Failed,
    Ready,
    StartFailed,
    StepOutput,
    frame,
)
from longwatch.server.metrics import Metrics
from longwatch.server.request_state import RequestState
from longwatch.server.settings import ServerSettings
from longwatch.server.watchdog import TICK_S, Watchdog, cpu_seconds

logger = logging.getLogger(__name__)
MAX_UNREAD_TOKENS = 4096  # for each choice, beyond what the connection's buffers hold
_START_TIMEOUT_S = 3600
_MAX_RETRY_DELAY_S = 30


class Supervisor:
    def __init__(self, settings: ServerSettings, launcher: Launcher) -> None:
        self._settings, self._launcher = settings, launcher
        self.metrics = Metrics(settings.model_name)
        self.worker: Ready | None = None
        self.context_length: int | None = None  # None until the first worker is ready
        self._writer: asyncio.StreamWriter | None = None  # to a worker that is ready
        self._states: dict[str, RequestState] = {}
        self._num_held = self._answer_bytes = 0
        self._outage: ApiError | None = None  # the answer to new requests while no worker is on its way

    @property
    def num_unfinished(self) -> int:
        return sum(state.num_unfinished for state in self._states.values())

    def check_room(self, num_places: int) -> None:
        limit = self._settings.max_queue
        if self._outage:
            raise ApiError(*self._outage.args)
        if self._num_held + num_places > limit:
            message = f"The queue is full: it holds {self._num_held} of at most {limit} answers. Try again shortly."
            raise ApiError(429, message, code="queue_full")

    def submit(self, request: CompletionRequest, arrived_at: float) -> RequestState:
        """A request that arrives while a worker starts waits for it. Every request must be released."""
        self.check_room(request.num_places)
        self._states[request.id] = state = RequestState(request, arrived_at)
        self._num_held += request.num_places
        self._send(request)
        return state

    def cancel(self, state: RequestState, error: ApiError) -> None:
        if state.num_unfinished:
            self._send(Abort(state.request.id))
            self._fail(state, error, "abort")

    def release(self, state: RequestState) -> None:
        self.cancel(state, ApiError(500, "The answer was abandoned."))
        del self._states[state.request.id]
        self._num_held -= state.request.num_places
        self._answer_bytes -= state.answer_bytes

    def close(self) -> None:
        self._outage = ApiError(503, "The server shut down before this request finished.", code="shutting_down")
        for state in self._states.values():
            self.cancel(state, self._outage)

    async def run(self, on_first_ready: Callable[[], None]) -> None:
        """Runs until it is cancelled. Raises an `EngineError` if the very first worker cannot start."""
        delay_s = 1
        while True:
            try:
                reason = await self._run_worker(on_first_ready)
            except OSError as fault:  # out of descriptors, say
                reason = f"The engine's worker could not be reached ({fault})."
            was_ready, self.worker, self._writer = self.worker is not None, None, None
            error = ApiError(503, reason or "The engine's worker died. Send the request again.", code="worker_lost")
            for state in self._states.values():
                self._fail(state, error, "error")
            self.metrics.observe_engine(StepOutput([], 0, 0.0, 0))
            ending = await self._launcher.end_worker()
            reason = reason or f"The engine's worker {ending}."
            if self.context_length is None:
                raise EngineError(reason)
            self.metrics.restarts.inc()
            if was_ready:
                logger.warning("%s Starting another.", reason)
                delay_s = 1
            else:
                logger.warning("A new worker did not start. %s Trying again in %d s.", reason, delay_s)
                await self._pause(delay_s, ApiError(503, f"The engine cannot start. {reason}", code="worker_lost"))
                delay_s = min(2 * delay_s, _MAX_RETRY_DELAY_S)

    async def _pause(self, delay_s: float, outage: ApiError) -> None:
        self._outage = self._outage or outage
        for state in self._states.values():
            self._fail(state, outage, "error")
        await asyncio.sleep(delay_s)
        if self._outage is outage:
            self._outage = None

    async def _run_worker(self, on_first_ready: Callable[[], None]) -> str | None:
        """Follows one worker until it is lost. Returns the reason, unless only its exit code can tell."""
        reader, writer = await asyncio.open_unix_connection(sock=self._launcher.start_worker())
        try:
            watchdog = self._watchdog(self._launcher.pid, _START_TIMEOUT_S)
            ready = await _watched(_receive(reader), watchdog)
            if isinstance(ready, StartFailed):
                return ready.reason
            if self.context_length is None:
                on_first_ready()
            self.worker, self._writer, self.context_length = ready, writer, ready.context_length
            for state in self._states.values():
                if state.num_unfinished:
                    self._send(state.request)
            watchdog = self._watchdog(ready.pid, self._settings.step_timeout_s)
            return await _watched(self._follow(reader, watchdog), watchdog)
        except _HungError as error:
            return f"The engine's worker {error}."
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        finally:
            writer.transport.abort()

    def _watchdog(self, pid: int, step_timeout_s: float) -> Watchdog:
        return Watchdog(self._settings.hang_timeout_s, step_timeout_s, lambda: cpu_seconds(pid))

    async def _follow(self, reader: asyncio.StreamReader, watchdog: Watchdog) -> None:
        while True:
            self.apply(await _receive(reader))
            watchdog.heard()
            await asyncio.sleep(0)  # reading what is already buffered would never let the responses run

    def apply(self, output: StepOutput) -> None:
        self.metrics.observe_engine(output)
        for event in output.events:
            state = self._states.get(event.request_id)
            if state is None or not state.num_unfinished:
                continue
            if isinstance(event, Accepted):
                self._answer_bytes += state.accept(event.prompt_lengths)
            elif isinstance(event, Failed):
                self._fail(state, event.error, "error" if event.error.status >= 500 else None)
            elif state.num_unread > MAX_UNREAD_TOKENS * state.request.num_choices:
                message = f"The client fell {MAX_UNREAD_TOKENS} tokens behind: read the stream as it comes."
                self.cancel(state, ApiError(408, message, code="slow_client"))
            else:
                self.metrics.observe_token(state, event)
                self._answer_bytes += state.add(event)
        if self._answer_bytes > MAX_ANSWERS_BYTES:  # once the largest has ended, its release makes the room
            message = (
                f"The answers in progress fill the limit of {MAX_ANSWERS_BYTES >> 20} MiB, and this is the largest."
            )
            largest = max(self._states.values(), key=lambda state: state.answer_bytes)
            self.cancel(largest, ApiError(429, f"{message} Ask for less, or try again later.", code="answer_too_large"))

    def _fail(self, state: RequestState, error: ApiError, finished_reason: str | None) -> None:
        if state.num_unfinished:
            if finished_reason:
                self.metrics.finished[finished_reason].inc(state.num_unfinished)
            state.fail(error)

    def _send(self, message: CompletionRequest | Abort) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(frame(message))


class _HungError(Exception):
    pass


async def _receive(reader: asyncio.StreamReader) -> Any:
    return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(HEADER_BYTES))))


async def _watched(coroutine: Any, watchdog: Watchdog) -> Any:
    task = asyncio.create_task(coroutine)
    try:
        while not (await asyncio.wait([task], timeout=TICK_S))[0]:
            if fault := watchdog.tick():
                raise _HungError(fault)
        return task.result()
    finally:
        task.cancel()
