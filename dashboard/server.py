"""Serves the app with Waitress."""

import errno
import gc
import logging
import os
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any

from flask import Flask
from waitress import create_server

from longwatch.dashboard.access import TOKEN_VARIABLE, Access
from longwatch.dashboard.snapshot import SnapshotCache
from longwatch.results.errors import NoResultsError, ResultsError

_NUM_THREADS = 8
_MAX_BODY_BYTES = 1 << 20
# A browser keeps up to six connections open, so Waitress's default of 100 would lock out the 17th reader.
_MAX_CONNECTIONS = 500


def serve(
    snapshots: SnapshotCache,
    host: str,
    port: int,
    prefix: str,
    allowed_hosts: Sequence[str],
    say: Callable[[str], None],
) -> None:
    """Returns on Ctrl-C. An unreadable database or a busy port is reported before any slow work."""
    try:
        snapshots.snapshot()
    except NoResultsError as error:
        say(f"longwatch: {error}")
    with listen(host, port) as listener:
        from longwatch.dashboard.app import build_app, warm_up

        access = Access(listener.getsockname()[0], os.environ.get(TOKEN_VARIABLE, ""), tuple(allowed_hosts))
        server = build_server(build_app(snapshots, access, prefix), listener)
        gc.freeze()  # Or the collector walks through every imported module in the middle of a request.
        threading.Thread(target=warm_up, args=[snapshots], daemon=True).start()
        mode = f" It is read-only; set {TOKEN_VARIABLE} to allow triage." if access.read_only else ""
        say(f"The dashboard is at {address_of(listener, prefix)} (Ctrl-C stops it).{mode}")
        server.run()


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None)
        if code == errno.EADDRINUSE:
            raise ResultsError(f"port {port} is in use; stop what uses it, or choose another with --port") from error
        if code == errno.EACCES:
            raise ResultsError(f"port {port} needs privileges; choose one above 1023 with --port") from error
        raise ResultsError(f"cannot listen on {host!r}; give --host an address of this machine") from error


def address_of(listener: socket.socket, prefix: str) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}{prefix}"


def build_server(app: Flask, listener: socket.socket) -> Any:
    # A page's scripts arrive in a burst, and each that has to wait would print a warning.
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    return create_server(
        app,
        sockets=[listener],
        threads=_NUM_THREADS,
        connection_limit=_MAX_CONNECTIONS,
        max_request_body_size=_MAX_BODY_BYTES,
        asyncore_use_poll=True,
        ident="longwatch",
    )
