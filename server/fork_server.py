"""Pays for the slow imports once, and forks a worker whenever the API process asks. `launcher.py` is the other end.

Standard input is a socket. A message that carries a descriptor starts a worker on it. The next message ends that
worker and is answered with its exit code. When the socket closes, this process ends with its whole group.
"""

import gc
import json
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from longwatch.engine.errors import EngineError
from longwatch.server.settings import EngineSettings


def main() -> None:
    # A service manager signals every process at once, and the worker has to outlast the drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    control = socket.socket(fileno=0)
    work = _preload(EngineSettings(**json.loads(sys.argv[1])))
    with suppress(ConnectionError):
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as channel:
                if (pid := os.fork()) == 0:
                    _become_worker(work, channel)
            if not control.recv(1):
                break
            os.kill(pid, signal.SIGKILL)
            control.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os.killpg(os.getpid(), signal.SIGKILL)


def _preload(settings: EngineSettings) -> Callable[[socket.socket], None]:
    """Starts neither CUDA nor a pool of threads, which would not survive the fork."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    from numba.core.registry import cpu_target

    from longwatch.engine.source import resolve_model
    from longwatch.server.worker.loop import work

    cpu_target.target_context.refresh()
    with suppress(EngineError):  # the worker will report it
        resolve_model(settings.model, **settings.weights).load_tokenizer()  # for what it imports
    gc.freeze()
    return partial(work, settings=settings)


def _become_worker(work: Callable[[socket.socket], None], channel: socket.socket) -> None:
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or the fork server's death would not close the socket
        channel.set_inheritable(False)
        work(channel)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
