"""Sets a server up. Whatever can be refused quickly is refused before the slow imports."""

import asyncio
import ipaddress
import logging
from contextlib import closing

from longwatch.engine.source import resolve_model
from longwatch.server.launcher import Launcher
from longwatch.server.listener import listen
from longwatch.server.settings import KEY_VARIABLE, EngineSettings, ServerSettings


def serve(host: str, port: int, settings: ServerSettings, engine: EngineSettings) -> None:
    """Returns after a signal and the drain. Raises an `EngineError` if the engine cannot start."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    (logger := logging.getLogger("longwatch.server")).setLevel(logging.INFO)
    with listen(host, port, settings.client_timeout_s) as listener, closing(Launcher(engine)) as launcher:
        resolve_model(engine.model, **engine.weights)  # downloads it, or refuses it
        if settings.api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            logger.warning("Anyone who can reach this machine can use the model: set %s.", KEY_VARIABLE)
        launcher.start_fork_server()  # so that its imports run beside ours
        from longwatch.server.lifecycle import run

        asyncio.run(run(listener, settings, launcher))
