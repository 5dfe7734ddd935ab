"""Keeps a worker alive, bounds the queue, and sees that every job ends with its answer or an error."""

import asyncio
import logging
import pickle
from collections.abc import Callable
from typing import Any

from longwatch.engine.errors import EngineError
from longwatch.server.errors import ApiError
from longwatch.server.jobs import Job
from longwatch.server.launcher import Launcher
from longwatch.server.messages import HEADER_BYTES, Abort, Accepted, Failed, Order, Ready, Report, StartFailed, frame
from longwatch.server.metrics import Metrics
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
        self._jobs: dict[str, Job] = {}
        self._num_held = 0
        self._outage: ApiError | None = None  # the answer to new jobs while no worker is on its way

    @property
    def num_unfinished(self) -> int:
        return sum(job.num_unfinished for job in self._jobs.values())

    def check_room(self, num_choices: int) -> None:
        limit = self._settings.max_queue
        if self._outage:
            raise ApiError(*self._outage.args)
        if self._num_held + num_choices > limit:
            message = f"The queue is full: it holds {self._num_held} of at most {limit} answers. Try again shortly."
            raise ApiError(429, message, code="queue_full")

    def submit(self, order: Order, arrived_at: float) -> Job:
        """A job that arrives while a worker starts waits for it. Every job must be released."""
        self.check_room(order.num_choices)
        self._jobs[order.id] = job = Job(order, arrived_at)
        self._num_held += order.num_choices
        self._send(order)
        return job

    def cancel(self, job: Job, error: ApiError) -> None:
        if job.num_unfinished:
            self._send(Abort(job.order.id))
            self._fail(job, error, "abort")

    def release(self, job: Job) -> None:
        self.cancel(job, ApiError(500, "The answer was abandoned."))
        del self._jobs[job.order.id]
        self._num_held -= job.order.num_choices

    def close(self) -> None:
        self._outage = ApiError(503, "The server shut down before this request finished.", code="shutting_down")
        for job in self._jobs.values():
            self.cancel(job, self._outage)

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
            for job in self._jobs.values():
                self._fail(job, error, "error")
            self.metrics.observe_engine(Report([], 0, 0.0, 0))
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
        for job in self._jobs.values():
            self._fail(job, outage, "error")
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
            for job in self._jobs.values():
                if job.num_unfinished:
                    self._send(job.order)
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

    def apply(self, report: Report) -> None:
        self.metrics.observe_engine(report)
        for event in report.events:
            job = self._jobs.get(event.order_id)
            if job is None or not job.num_unfinished:
                continue
            if isinstance(event, Accepted):
                job.accept(event.prompt_lengths)
            elif isinstance(event, Failed):
                self._fail(job, event.error, "error" if event.error.status >= 500 else None)
            elif job.num_unread > MAX_UNREAD_TOKENS * job.order.num_choices:
                message = f"The client fell {MAX_UNREAD_TOKENS} tokens behind: read the stream as it comes."
                self.cancel(job, ApiError(408, message, code="slow_client"))
            else:
                self.metrics.observe_token(job, event)
                job.add(event)

    def _fail(self, job: Job, error: ApiError, finished_reason: str | None) -> None:
        if job.num_unfinished:
            if finished_reason:
                self.metrics.finished[finished_reason].inc(job.num_unfinished)
            job.fail(error)

    def _send(self, message: Order | Abort) -> None:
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
