"""Receives and tokenises requests on the worker's side threads, so that steps go on meanwhile."""

import logging
import os
import pickle
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from longwatch.engine.errors import EngineError
from longwatch.server.errors import ApiError
from longwatch.server.input_processor import Prompts
from longwatch.server.messages import HEADER_BYTES, Abort, CompletionRequest

logger = logging.getLogger(__name__)
_LARGE_BODY_BYTES = 2**17


class InputQueue:
    def __init__(self, channel: socket.socket, encode: Callable[[CompletionRequest], Prompts]) -> None:
        self._channel, self._encode = channel, encode
        # A large request has a lane of its own, so that it holds up no small one.
        self._small_lane, self._large_lane = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._changed = threading.Condition()
        self._requests: dict[str, CompletionRequest] = {}  # received, and not yet taken
        self._encoded: dict[str, Prompts | ApiError] = {}
        self._aborted: list[str] = []
        threading.Thread(target=self._listen, daemon=True).start()

    def take(self, wait_s: float) -> tuple[list[str], list[tuple[CompletionRequest, Prompts | ApiError]]]:
        """The ids that were aborted since the last call, and the requests that have been tokenised."""
        with self._changed:
            self._changed.wait_for(lambda: self._aborted or self._encoded, wait_s)
            news = self._aborted, [(self._requests.pop(key), prompts) for key, prompts in self._encoded.items()]
            self._aborted, self._encoded = [], {}
            return news

    def _listen(self) -> None:
        try:
            with self._channel.makefile("rb") as stream:
                while header := stream.read(HEADER_BYTES):
                    self._receive(pickle.loads(stream.read(int.from_bytes(header))))
        finally:
            os._exit(0)  # The API process has gone, and a step may take minutes to notice.

    def _receive(self, message: CompletionRequest | Abort) -> None:
        with self._changed:
            if isinstance(message, CompletionRequest):
                self._requests[message.id] = message
                lane = self._large_lane if message.body_bytes > _LARGE_BODY_BYTES else self._small_lane
                lane.submit(self._tokenise, message.id)
            elif self._requests.pop(message.request_id, None):
                self._encoded.pop(message.request_id, None)
            else:
                self._aborted.append(message.request_id)
                self._changed.notify()

    def _tokenise(self, request_id: str) -> None:
        if (request := self._requests.get(request_id)) is None:
            return
        result: Prompts | ApiError
        try:
            result = self._encode(request)
        except ApiError as error:
            result = ApiError(*error.args)  # without the traceback, whose frames hold the tokens
        except EngineError as error:
            result = ApiError(400, str(error), request.prompt_field)
        except BaseException as error:  # a panic in the tokenizer's Rust code is no Exception
            logger.exception("Tokenising failed.")
            result = ApiError(500, f"Tokenising failed with {type(error).__name__}: see the server's log.")
        with self._changed:
            if request_id in self._requests:
                self._encoded[request_id] = result
                self._changed.notify()
