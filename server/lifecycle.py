"""Runs the HTTP server beside the supervisor, and drains on a signal."""

import asyncio
import gc
import logging
import socket
import time
from types import FrameType

import uvicorn

from longwatch.server.app import build_app
from longwatch.server.launcher import Launcher
from longwatch.server.listener import url_of
from longwatch.server.settings import ServerSettings
from longwatch.server.supervisor import Supervisor

logger = logging.getLogger(__name__)
_LAST_WORDS_S = 2  # for clients to take their errors
# Longer than clients keep an idle connection, so that it is never closed under a request that has just been sent.
_KEEP_ALIVE_S = 120


class _Server(uvicorn.Server):
    def __init__(self, settings: ServerSettings, supervisor: Supervisor) -> None:
        app = build_app(settings, supervisor)
        # No access log: it would cost a line for each 429, and a careless client may put its key in the URL.
        super().__init__(
            uvicorn.Config(
                app, ws="none", lifespan="off", log_config=None, access_log=False, timeout_keep_alive=_KEEP_ALIVE_S
            )
        )
        self._supervisor, self._drain_timeout_s = supervisor, settings.drain_timeout_s
        self.is_hurried = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.is_hurried, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Where uvicorn would cut off the requests that outlast the drain, they get an error first."""
        closing, deadline = asyncio.create_task(super().shutdown(sockets)), time.monotonic() + self._drain_timeout_s
        if num_unfinished := self._supervisor.num_unfinished:
            logger.info("Draining, with %d unfinished. A second signal ends them with an error.", num_unfinished)
        while not (closing.done() or self.is_hurried or time.monotonic() > deadline):
            await asyncio.wait([closing], timeout=0.1)
        self._supervisor.close()
        await asyncio.wait([closing], timeout=_LAST_WORDS_S)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await closing


async def run(listener: socket.socket, settings: ServerSettings, launcher: Launcher) -> None:
    url, supervisor = url_of(listener), Supervisor(settings, launcher)
    server = _Server(settings, supervisor)
    # A stream that fails is left unfinished on purpose.
    logging.getLogger("uvicorn.error").addFilter(lambda record: "without completing response" not in str(record.msg))
    gc.freeze()  # or a collection walks through every imported module between two tokens
    gc.set_threshold(700)  # each closed connection is a cycle, and the command line's setting lets thousands pile up

    def announce() -> None:
        logger.info("Serving %s at %s/v1 (Ctrl-C stops it).", settings.model_name, url)

    def hurry(_: object) -> None:
        server.is_hurried = server.should_exit = True

    supervising = asyncio.create_task(supervisor.run(announce))
    supervising.add_done_callback(hurry)
    await server.serve([listener])
    if supervising.done():
        supervising.result()
    supervising.cancel()
