"""The routes, and the checks that come before a request is read."""

import asyncio
import hmac
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from hashlib import sha256
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException

from longwatch.server.errors import ApiError
from longwatch.server.limits import BodyBudget
from longwatch.server.parsing import check_model, parse_request
from longwatch.server.responses import CLIENT_LEFT, CompletionResponse, ErrorResponse, JsonResponse
from longwatch.server.settings import ServerSettings
from longwatch.server.supervisor import Supervisor

_ROUTES = "POST /v1/completions, POST /v1/chat/completions, GET /v1/models, GET /health and GET /metrics"
_BODY_TIMEOUTS = 10  # for a whole body, so that one that trickles in does not hold its memory for ever


def build_app(settings: ServerSettings, supervisor: Supervisor) -> FastAPI:
    app, started_at = FastAPI(openapi_url=None, redirect_slashes=False), int(time.time())
    bodies = BodyBudget(settings)

    async def complete(request: Request, is_chat: bool) -> Response:
        arrived_at = time.monotonic()
        _check_key(request, settings)
        _check_not_a_form(request)
        supervisor.check_room(1)  # an overloaded server should not spend its time on parsing
        with ExitStack() as held:
            count = held.enter_context(bodies.share())
            completion = parse_request(await _read_body(request, settings, count), is_chat, settings)
            return CompletionResponse(completion, supervisor, arrived_at, held.pop_all())

    def model_card() -> dict[str, Any]:
        card = {"id": settings.model_name, "object": "model", "created": started_at, "owned_by": "longwatch"}
        return card | {"max_model_len": supervisor.context_length}

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await complete(request, is_chat=False)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await complete(request, is_chat=True)

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        _check_key(request, settings)
        return JsonResponse({"object": "list", "data": [model_card()]})

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Response:
        _check_key(request, settings)
        check_model(name, settings)
        return JsonResponse(model_card())

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if supervisor.worker is None:
            return ErrorResponse(ApiError(503, "The engine is starting.", code="starting"), body_unread=False)
        return JsonResponse({"status": "ok", "worker_pid": supervisor.worker.pid})

    @app.get("/metrics")
    async def metrics() -> Response:
        page = supervisor.metrics.render(supervisor.worker, supervisor.num_unfinished)
        return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def send_error(request: Request, error: Exception) -> Response:
        if isinstance(error, ApiError):
            error.__traceback__ = None  # its frames hold the body, for as long as the response lingers
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"{error.detail}. This server answers {_ROUTES}.")
        if not isinstance(error, ApiError):
            error = ApiError(500, f"The server failed with {type(error).__name__}: see its log.")
        supervisor.metrics.count_error(error.status)
        return ErrorResponse(error, body_unread=not hasattr(request.state, "body_read"))

    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, send_error)
    return app


def _check_key(request: Request, settings: ServerSettings) -> None:
    if settings.api_key is None:
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    # Digests have one length, so the time taken does not tell the key's either.
    digests = (sha256(key).digest() for key in (given.strip().encode("latin-1"), os.fsencode(settings.api_key)))
    if not hmac.compare_digest(*digests) or scheme.lower() != "bearer":
        message = "The API key is missing or wrong: send it as the header Authorization: Bearer KEY."
        raise ApiError(401, message, code="invalid_api_key")


def _check_not_a_form(request: Request) -> None:
    """A browser lets any site post a form to this machine, but asks before it posts JSON, and is never allowed."""
    if "origin" in request.headers and not request.headers.get("content-type", "").startswith("application/json"):
        raise ApiError(415, "A request from a web page must have the Content-Type application/json.")


async def _read_body(request: Request, settings: ServerSettings, count: Callable[[int], None]) -> bytearray:
    body, limit = bytearray(), settings.max_body_bytes
    declared = int(request.headers.get("content-length", 0))
    deadline = time.monotonic() + _BODY_TIMEOUTS * settings.client_timeout_s
    while max(declared, len(body)) <= limit:
        if hasattr(request.state, "body_read"):
            return body
        try:
            async with asyncio.timeout(min(settings.client_timeout_s, deadline - time.monotonic())):
                message = await request.receive()
        except TimeoutError:
            waits = f"{settings.client_timeout_s:g} s, or took {_BODY_TIMEOUTS} times as long in all"
            raise ApiError(408, f"The body stopped arriving for {waits}.") from None
        if message["type"] == "http.disconnect":
            raise ApiError(CLIENT_LEFT, "The client left.")
        if not message.get("more_body"):
            request.state.body_read = True
        count(len(piece := message.get("body", b"")))
        body += piece
    complaint = (
        f"The body is larger than the limit of {limit} bytes: send less, or raise the server's --max-body-bytes."
    )
    raise ApiError(413, complaint, code="body_too_large")
