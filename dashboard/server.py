"""Serves the app with Waitress."""

import errno
import logging
import socket
from typing import Any

from flask import Flask
from waitress import create_server

from longwatch.results.errors import ResultsError

_NUM_THREADS = 8
_MAX_BODY_BYTES = 1 << 20
# A browser keeps up to six connections open, so Waitress's default of 100 would lock out the 17th reader.
_MAX_CONNECTIONS = 500


def listen(host: str, port: int) -> socket.socket:
    """Takes the port first, so that a busy one is reported before any slow work."""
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
    """A server whose `run` returns on Ctrl-C."""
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
