"""Sends a request's answer or an error, and notices when the client leaves."""

import asyncio
from contextlib import ExitStack, suppress
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from longwatch.server.errors import ApiError
from longwatch.server.messages import CompletionRequest
from longwatch.server.request_state import RequestState
from longwatch.server.response_builder import ResponseBuilder
from longwatch.server.supervisor import Supervisor

CLIENT_LEFT = 499
_LINGER_S = 5
# Some clients discard what they have not yet read when the connection breaks.
_TIME_TO_READ_S = 0.5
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


class CompletionResponse(Response):
    """Holds a place in the queue and `held` until the answer is sent. An error before the first byte is raised."""

    def __init__(self, request: CompletionRequest, supervisor: Supervisor, arrived_at: float, held: ExitStack) -> None:
        super().__init__()
        self._request, self._supervisor, self._arrived_at, self._held = request, supervisor, arrived_at, held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._held as held:
            state = self._supervisor.submit(self._request, self._arrived_at)
            held.callback(self._supervisor.release, state)
            held.callback(asyncio.create_task(self._cancel_on_disconnect(state, receive)).cancel)
            await state.next()
            builder = ResponseBuilder(self._request, state.prompt_lengths)
            if not self._request.stream:
                while not builder.is_complete and (token := await state.next()):
                    builder.keep(token)
                await JsonResponse(builder.whole())(scope, receive, send)
                return
            is_whole = await self._stream(state, builder, send)
        if not is_whole:
            await asyncio.sleep(_TIME_TO_READ_S)

    async def _cancel_on_disconnect(self, state: RequestState, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._supervisor.cancel(state, ApiError(CLIENT_LEFT, "The client left."))

    async def _stream(self, state: RequestState, builder: ResponseBuilder, send: Send) -> bool:
        """False after an error, which leaves the body unfinished. uvicorn then closes the connection, so that a client
        which takes any finished body for a success fails too."""
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while not builder.is_complete and (token := await state.next()):
                await send({"type": "http.response.body", "body": _event(builder.chunk(token)), "more_body": True})
        except ApiError as error:
            self._supervisor.metrics.count_error(error.status)
            await send({"type": "http.response.body", "body": _event(error.body()), "more_body": True})
            return False
        usage = _event(builder.usage_chunk()) if self._request.stream_options.include_usage else b""
        await send({"type": "http.response.body", "body": usage + b"data: [DONE]\n\n"})
        return True


def _event(content: Any) -> bytes:
    data = msgspec.json.encode(content)
    if not data.isascii():  # clients that read by `str.splitlines` would end the line at these
        for character in "\x85\u2028\u2029":
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return b"data: " + data + b"\n\n"
