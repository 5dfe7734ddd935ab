"""Starts and ends workers through the fork server, which it replaces if that has died too."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict

from longwatch.server.settings import EngineSettings

_EXIT_TIMEOUT_S = 20


class Launcher:
    """One worker at a time: call `start_worker` and `end_worker` in turn."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._fork_server: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def start_fork_server(self) -> socket.socket:
        if self._fork_server is None:
            ours, theirs = socket.socketpair()
            command = [sys.executable, "-P", "-m", "longwatch.server.fork_server", json.dumps(asdict(self._settings))]
            with theirs:
                process = subprocess.Popen(command, stdin=theirs.fileno(), stdout=2, start_new_session=True)
            self._fork_server = process, ours
            ours.setblocking(False)
        return self._fork_server[1]

    @property
    def pid(self) -> int:
        assert self._fork_server
        return self._fork_server[0].pid

    def start_worker(self) -> socket.socket:
        """The worker's channel. If no worker could start, it is found closed."""
        control = self.start_fork_server()
        ours, theirs = socket.socketpair()
        with theirs, suppress(OSError):
            socket.send_fds(control, [b"s"], [theirs.fileno()])
        return ours

    async def end_worker(self) -> str:
        """Kills the worker if it still lives, waits until its memory is free, and says how it ended."""
        answer = b""
        if self._fork_server:
            control = self._fork_server[1]
            with suppress(OSError):  # which a timeout is too
                control.send(b"e")
                async with asyncio.timeout(_EXIT_TIMEOUT_S):
                    answer = await asyncio.get_running_loop().sock_recv(control, 16)
        if not answer:
            await asyncio.to_thread(self.close)
            return "ended together with its fork server"
        code = int(answer)
        return f"exited with code {code}" if code >= 0 else f"ended on signal {-code} ({signal.strsignal(-code)})"

    def close(self) -> None:
        fork_server, self._fork_server = self._fork_server, None
        if fork_server:
            process, control = fork_server
            # Until it has been waited for, no other group can have its number.
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_TIMEOUT_S)
            control.close()
