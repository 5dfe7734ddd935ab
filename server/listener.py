"""Takes the server's port."""

import errno
import resource
import socket
from contextlib import suppress

from longwatch.engine.errors import EngineError

_MAX_PROBE_GAP_S = 3600


def listen(host: str, port: int, client_timeout_s: float) -> socket.socket:
    """Connections inherit the options that are set here."""
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        fixes = {errno.EADDRINUSE: "it is in use, so choose another --port", errno.EACCES: "choose a --port above 1023"}
        fix = fixes.get(getattr(error, "errno", 0), "give --host an address of this machine")
        raise EngineError(f"Cannot listen on port {port} of {host!r}: {fix}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a token may wait 40 ms for the last one's ack
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # The kernel then drops a client that has vanished or stopped reading, with whatever is buffered for it.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * client_timeout_s))
        # That needs something to be under way. Probes are, while a client waits for a whole answer or has sent nothing.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            listener.setsockopt(socket.IPPROTO_TCP, option, max(int(min(client_timeout_s / 2, _MAX_PROBE_GAP_S)), 1))
    # The usual soft limit of 1,024 descriptors would refuse connections before the queue could answer 429.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"
