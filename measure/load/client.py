"""A client for OpenAI-compatible servers. It follows no redirect, uses no proxy and never retries."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Self

import aiohttp

from longwatch.measure.load.address import KEY_VARIABLES, Endpoint
from longwatch.measure.load.answer import (
    Answer,
    AnswerParser,
    BadMessage,
    Outcome,
    Request,
    as_count,
    error_text,
    parse_json,
)
from longwatch.measure.load.errors import EndpointError

_CONNECT_TIMEOUT_S = 15
_LISTING_TIMEOUT_S = 30
_MAX_BODY_BYTES = 2**28
_MAX_BYTES_PER_TOKEN = 2**13
_MAX_LINE_BYTES = 2**22
_MAX_ERROR_BYTES = 2**16
_NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)


@dataclass(frozen=True)
class ServedModel:
    name: str
    max_length: int | None = None  # Prompt and answer together, where the server says.


class HttpError(EndpointError):
    """The server answered, but not with 200."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class NoAnswerError(EndpointError):
    """The server could not be reached, or did not finish its answer."""


class Client:
    """Use it with `async with`. `timeout_s` bounds a whole request, so that a trickle cannot hold it for ever."""

    def __init__(self, endpoint: Endpoint, timeout_s: float = 600) -> None:
        self.endpoint = endpoint
        self._timeout_s = timeout_s

    async def __aenter__(self) -> Self:
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if self.endpoint.authorization:
            headers["Authorization"] = self.endpoint.authorization
        self._session = aiohttp.ClientSession(
            # A server may close an idle connection just as it is reused, which would count as its error.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_S),
            headers=headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            trust_env=False,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def models(self) -> list[ServedModel]:
        listing = await self.fetch("models", timeout_s=min(self._timeout_s, _LISTING_TIMEOUT_S))
        entries = listing.get("data") if isinstance(listing, dict) else listing
        if not isinstance(entries, list):
            raise EndpointError(
                f"{self.endpoint}/models is not a list of models; check that this is an OpenAI-compatible server"
            )
        return [
            ServedModel(self.endpoint.without_secrets(entry["id"]), as_count(entry.get("max_model_len")))
            for entry in entries
            if isinstance(entry, dict) and isinstance(entry.get("id"), str)
        ]

    async def choose_model(self, name: str | None = None) -> ServedModel:
        """The named model, or else the only one. A name that is not listed may still be an alias, so it passes."""
        try:
            models = await self.models()
        except HttpError as error:
            if error.status not in (404, 405, 501):
                raise
            if not name:
                raise EndpointError(f"{error}; check the URL, or name the model if the server lists none") from None
            models = []
        if name:
            return next((model for model in models if model.name == name), ServedModel(name))
        if len(models) != 1:
            names = self.endpoint.quote(", ".join(model.name for model in models)) or "none"
            raise EndpointError(f"{self.endpoint} lists {len(models)} models ({names}); name one with --model")
        return models[0]

    async def fetch(self, route: str, body: Mapping[str, Any] | None = None, timeout_s: float | None = None) -> Any:
        """The JSON at a route, or None if it is not JSON. With a body, this is a POST."""
        return parse_json(await self.fetch_text(route, timeout_s, body))

    async def fetch_text(self, route: str, timeout_s: float | None, body: Mapping[str, Any] | None = None) -> str:
        timeout_s = timeout_s or self._timeout_s
        try:
            async with asyncio.timeout(timeout_s), self._open(route, body) as response:
                return (await _read(response, _MAX_BODY_BYTES)).decode(errors="replace")
        except _NETWORK_ERRORS as error:
            raise NoAnswerError(self._explain(error, timeout_s)) from None

    async def complete(self, request: Request) -> Answer:
        """Never raises for a request that fails: see `Answer.outcome` and `Answer.problem`."""
        clock, parser, status = asyncio.get_running_loop().time, AnswerParser(request.max_tokens), None
        sent_at = clock()
        try:
            async with asyncio.timeout(self._timeout_s), self._open(request.route, request.body()) as response:
                status = response.status
                if request.stream:
                    await _read_stream(response, parser, request.max_tokens)
                else:
                    parser.add(await _read(response, _MAX_BODY_BYTES), clock())
            problem = parser.shortfall(request)
            outcome = Outcome.TRUNCATED if problem else Outcome.OK
        except HttpError as error:
            status, problem = error.status, str(error)
            outcome = Outcome.REJECTED if status == 429 else Outcome.ERROR
        except BadMessage as error:
            outcome, problem = Outcome.ERROR, f"{error}: {self.endpoint.quote(error.quoted) or '(nothing)'}"
        except _NETWORK_ERRORS as error:
            outcome, problem = Outcome.ERROR, self._explain(error, self._timeout_s)
            if isinstance(error, TimeoutError):
                outcome = Outcome.TIMED_OUT
            elif status is not None:
                outcome, problem = Outcome.TRUNCATED, "the connection closed in the middle of the answer"
        is_whole = outcome is Outcome.OK and parser.finished_at is not None
        return Answer(
            outcome=outcome,
            problem=problem,
            status=status,
            text=self.endpoint.without_secrets(parser.text),
            prompt_tokens=parser.prompt_tokens,
            output_tokens=parser.output_tokens,
            cached_tokens=parser.cached_tokens,
            sent_at=sent_at,
            token_times=parser.token_times,
            ended_at=max(parser.finished_at or 0, parser.token_times[-1]) if is_whole else clock(),
        )

    @asynccontextmanager
    async def _open(self, route: str, body: Mapping[str, Any] | None) -> AsyncIterator[aiohttp.ClientResponse]:
        method, data = ("GET", None) if body is None else ("POST", aiohttp.BytesPayload(json.dumps(body).encode()))
        url = self.endpoint.url(route)
        async with self._session.request(method, url, data=data, allow_redirects=False) as response:
            if response.status != 200:
                raise HttpError(response.status, f"{url.raw_path} answered {await self._refusal(response)}")
            yield response

    async def _refusal(self, response: aiohttp.ClientResponse) -> str:
        status, quote = response.status, self.endpoint.quote
        if 300 <= status < 400:
            target = quote(response.headers.get("Location", "elsewhere"))
            return f"{status}, a redirect to {target}; redirects are not followed, so name the final URL"
        try:
            said = quote(error_text(await _read(response, _MAX_ERROR_BYTES)))
        except _NETWORK_ERRORS:
            said = ""
        advice = f"; put a valid key in {KEY_VARIABLES[0]}" if status in (401, 403) else ""
        return f"{status} ({said}){advice}" if said else f"{status}{advice}"

    def _explain(self, error: Exception, timeout_s: float) -> str:
        """The library's own messages hold the whole URL and raw bytes from the server, so few are passed on."""
        where = self.endpoint
        if isinstance(error, aiohttp.ClientSSLError):
            cause = where.quote(str(error.os_error))
            return f"no TLS connection to {where} ({cause}); try http://, or name its authority in SSL_CERT_FILE"
        if isinstance(error, aiohttp.ClientConnectorError):
            number = error.errno or 0
            cause = os.strerror(number) if number > 0 else where.quote(error.strerror or "no route")
            return f"cannot connect to {where} ({cause}); check the address, and that the server is running"
        if isinstance(error, aiohttp.ConnectionTimeoutError):
            return f"cannot connect to {where} within {_CONNECT_TIMEOUT_S} s; check the address and any firewall"
        if isinstance(error, TimeoutError):
            return f"{where} did not finish its answer within {timeout_s:g} s; it has stalled, or needs more time"
        if isinstance(error, aiohttp.ClientResponseError):
            return f"{where} does not answer in HTTP; check the port, and whether it needs https://"
        if isinstance(error, aiohttp.InvalidURL):
            return f"{where} is not a valid address; check the host"
        return f"{where} closed the connection without a whole answer; see the server's log"


async def _read(response: aiohttp.ClientResponse, limit_bytes: int) -> bytes:
    body = bytearray()
    while len(body) < limit_bytes and (piece := await response.content.readany()):
        body += piece
    return bytes(body)


async def _read_stream(response: aiohttp.ClientResponse, parser: AnswerParser, max_tokens: int) -> None:
    """Server-sent events, one to a line as these servers write them. A last line without its end was cut."""
    clock, pending, start, num_bytes = asyncio.get_running_loop().time, b"", b"", 0
    async for piece in response.content.iter_any():
        now, num_bytes = clock(), num_bytes + len(piece)
        *lines, pending = (pending + piece).split(b"\n")
        for line in lines:
            name, _, data = line.partition(b":")
            if name == b"error":
                raise BadMessage("the server reported an error", error_text(data))
            if name == b"data" and (data := data.strip()):
                if data == b"[DONE]":
                    return
                parser.add(data, now)
        if not parser.num_messages and len(start) < _MAX_ERROR_BYTES:
            start += piece
        if len(pending) > _MAX_LINE_BYTES or num_bytes > _MAX_LINE_BYTES + max_tokens * _MAX_BYTES_PER_TOKEN:
            raise BadMessage("the server sent far more than was asked for", f"over {num_bytes >> 20} MiB")
    if not parser.num_messages and response.content_type != "text/event-stream":
        raise BadMessage("the server did not stream its answer as server-sent events", error_text(start))
