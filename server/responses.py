"""Sends a job's answer or an error, and notices when the client leaves."""

import asyncio
from contextlib import suppress
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from longwatch.server.answers import Answer
from longwatch.server.errors import ApiError
from longwatch.server.jobs import Job
from longwatch.server.parsing import Call
from longwatch.server.supervisor import Supervisor

CLIENT_LEFT = 499
_LINGER_S = 5
_RETRY = {"Retry-After": "1"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


class ErrorResponse(JsonResponse):
    def __init__(self, error: ApiError, body_unread: bool) -> None:
        super().__init__(error.body(), error.status, _ERROR_HEADERS.get(error.status))
        self._body_unread = body_unread

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        # Closing on a client that is still sending resets the connection, and it would never read the error.
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_S):
                while self._body_unread and (await receive()).get("more_body"):
                    pass
        await send({"type": "http.response.body"})


class AnswerResponse(Response):
    """Holds a place in the queue until the answer has been sent. An error before the first byte is raised."""

    def __init__(self, call: Call, supervisor: Supervisor, arrived_at: float) -> None:
        super().__init__()
        self._call, self._supervisor, self._arrived_at = call, supervisor, arrived_at

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._supervisor.submit(self._call.order, self._arrived_at)
        watcher = asyncio.create_task(self._cancel_on_disconnect(job, receive))
        try:
            await job.next()
            answer = Answer(self._call, job.prompt_lengths)
            if self._call.stream:
                await self._stream(job, answer, send)
                return
            while not answer.is_complete and (token := await job.next()):
                answer.keep(token)
            await JsonResponse(answer.whole())(scope, receive, send)
        finally:
            watcher.cancel()
            self._supervisor.release(job)

    async def _cancel_on_disconnect(self, job: Job, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._supervisor.cancel(job, ApiError(CLIENT_LEFT, "The client left."))

    async def _stream(self, job: Job, answer: Answer, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while not answer.is_complete and (token := await job.next()):
                await send({"type": "http.response.body", "body": _event(answer.chunk(token)), "more_body": True})
            usage = _event(answer.usage_chunk()) if self._call.stream_options.include_usage else b""
            ending = usage + b"data: [DONE]\n\n"
        except ApiError as error:
            # No [DONE] follows, so that a client which overlooks the error still sees no success.
            self._supervisor.metrics.count_error(error.status)
            ending = _event(error.body())
        await send({"type": "http.response.body", "body": ending})


def _event(content: Any) -> bytes:
    data = msgspec.json.encode(content)
    if not data.isascii():  # clients that read by `str.splitlines` would end the line at these
        for character in "\x85\u2028\u2029":
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return b"data: " + data + b"\n\n"
