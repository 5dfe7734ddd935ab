"""Connects to a Ray cluster, or starts one that never leaves this machine."""

import logging
import os
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from longwatch.measure.runner.patching import patched
from longwatch.results.errors import ResultsError

LOCAL = "local"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_CONNECT_TIMEOUT_S = 10
_MAX_STARTS = 3


@contextmanager
def connected(address: str) -> Iterator[None]:
    """`address` is HOST:PORT, "auto" for the cluster that this machine is a node of, or "local" for a new one."""
    host = None if address in (LOCAL, "auto") else _reachable_host(address)
    _configure(is_loopback=address == LOCAL or host in _LOOPBACK)
    if address == LOCAL:  # other users of this machine stay out, and no token is left in the home folder
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray

    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        try:
            if address == LOCAL:
                with local_nodes() as options:
                    retry_start(lambda: ray.init(LOCAL, **options, **quiet))
            else:
                ray.init(address, **quiet)
        except Exception as error:  # some of Ray's have no class of their own
            raise ResultsError(f"Cannot use the Ray cluster {address!r}: {error}") from None
        yield
    finally:
        ray.shutdown()


@contextmanager
def local_nodes() -> Iterator[dict[str, Any]]:
    """Start nodes inside this block, with the options that it gives. They bind loopback and contact no other host."""
    _configure(is_loopback=True)
    from ray._private import node, ray_constants

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise ResultsError("Ray was imported before it could be kept to loopback: run this in a process of its own.")
    # Even with the dashboard and usage statistics off, this server asks three clouds' metadata services where it is.
    with patched(node.Node, start_api_server=lambda *_, **__: None):
        yield {
            "include_dashboard": False,
            "resources": {"TPU": 0},  # one that Ray finds is looked up in Google's metadata service
            "num_cpus": 1,  # only a count for Ray, which starts an idle process for each. A cell has every core
            "object_store_memory": 200 << 20,
        }


def retry_start(start_node: Callable[[], Any]) -> Any:
    """A node gives its own processes a fixed time to start, which a busy machine can miss."""
    for _ in range(_MAX_STARTS - 1):
        try:
            return start_node()
        except Exception as error:
            if "timed out during startup" not in str(error):
                raise
    return start_node()


def _configure(*, is_loopback: bool) -> None:
    """Ray reads these when it is imported, and its own processes inherit them."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if is_loopback:
        # On Linux too, despite the name. Ray otherwise binds the address from which a public DNS server is reached.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


def _reachable_host(address: str) -> str:
    """Ray itself would keep trying for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or parts.netloc != address:
        raise ResultsError(
            f"Bad Ray address {address!r}: run this on a node of the cluster, with --ray auto or the head's HOST:PORT."
            " --ray alone starts a local cluster."
        )
    try:
        socket.create_connection((host, port), _CONNECT_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        raise ResultsError(f"No Ray cluster answers at {address} ({error}): check it with `ray status`.") from None
    return host
