"""Bounds the memory that clients can make the server hold, in bodies and in answers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from longwatch.server.errors import ApiError
from longwatch.server.settings import ServerSettings

MAX_PLACES = 256  # of the queue, for one request
MAX_ANSWER_BYTES = 2**28  # of one request that is not streamed
MAX_ANSWERS_BYTES = 2**30  # of all requests together
_MAX_LARGE_BODIES = 16
_SMALL_BODY_BYTES = 2**16  # always let in, so that large uploads cannot shut everyone out
_TOKEN_BYTES, _LOGPROB_BYTES = 64, 512


def token_bytes(num_alternatives: int | None) -> int:
    """About what a token of an answer takes until its request ends."""
    return _TOKEN_BYTES + (0 if num_alternatives is None else (1 + num_alternatives) * _LOGPROB_BYTES)


class BodyBudget:
    """Counts each body's bytes from their arrival until the request has been answered."""

    def __init__(self, settings: ServerSettings) -> None:
        self._limit = min(settings.max_queue, _MAX_LARGE_BODIES) * settings.max_body_bytes
        self._held = 0

    @contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """For one request. Gives a function that counts more bytes, or refuses them."""
        own = 0

        def count(num_bytes: int) -> None:
            nonlocal own
            own, self._held = own + num_bytes, self._held + num_bytes
            if self._held > self._limit and own > _SMALL_BODY_BYTES:
                message = f"The server already holds its limit of {self._limit} bytes of requests. Try again shortly."
                raise ApiError(429, message, code="queue_full")

        try:
            yield count
        finally:
            self._held -= own
