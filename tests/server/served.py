"""A `longwatch serve` process on a free port, and a strict client for it."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import psutil

TIMEOUT_S = 300


def wait_for(condition: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Still waiting after {TIMEOUT_S} s.")
        time.sleep(0.02)
    return result


@dataclass(frozen=True)
class Served:
    process: subprocess.Popen[bytes]
    url: str
    log: Path

    def get(self, path: str) -> str:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.url + path, timeout=60) as response:
            return response.read().decode()

    def worker(self) -> psutil.Process:
        """Waits until there is a healthy one."""

        def ask() -> psutil.Process | None:
            with suppress(OSError, psutil.Error):
                return psutil.Process(json.loads(self.get("/health"))["worker_pid"])
            return None

        return wait_for(ask)

    def metric(self, name: str, label: str = "") -> float:
        lines = self.get("/metrics").splitlines()
        return sum(
            float(line.split()[-1]) for line in lines if line.startswith(f"longwatch_{name}{{") and label in line
        )

    def is_idle(self) -> bool:
        return not any(map(self.metric, ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting")))


@contextmanager
def serve(flags: str, model: str = "builtin:tiny", environment: Mapping[str, str] | None = None) -> Iterator[Served]:
    command = [sys.executable, "-m", "longwatch.cli", "serve", model, "--port", "0", "--threads", "1", *flags.split()]
    inherited = {name: value for name, value in os.environ.items() if name != "LONGWATCH_API_KEY"}
    with tempfile.NamedTemporaryFile() as file:
        process, log = subprocess.Popen(command, stderr=file, env={**inherited, **(environment or {})}), Path(file.name)
        try:
            wait_for(lambda: process.poll() is not None or "Ctrl-C" in log.read_text())
            if not (found := re.search(r"at (http://\S+)/v1", log.read_text())):
                raise RuntimeError(log.read_text())
            yield Served(process, found[1], log)
        finally:
            process.kill()
            process.wait()


@dataclass
class Reply:
    """`outcome` is "whole", an error's code, "cut" for an end with neither answer nor error, or "hung"."""

    outcome: str = "cut"
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    is_aborted: bool = False  # The connection broke before the body's end.

    def take(self, content: dict[str, Any]) -> str | None:
        """Adds a response or a chunk, and returns its finish reason."""
        if error := content.get("error"):
            self.outcome = error["code"]
            return None
        (choice,) = content["choices"]
        self.text += choice["text"] if "text" in choice else (choice.get("delta") or choice["message"])["content"]
        self.token_ids += choice["token_ids"]
        return choice["finish_reason"]


def connect(server: Served) -> aiohttp.ClientSession:
    timeout = aiohttp.ClientTimeout(total=TIMEOUT_S)
    return aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0), timeout=timeout)


async def ask(session: aiohttp.ClientSession, body: dict[str, Any], leave_after: int | None = None) -> Reply:
    """With `leave_after`, the client disconnects from a stream after that many tokens."""
    reply, finish_reason = Reply(), None
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    try:
        async with session.post(path, json=body | {"return_token_ids": True}) as response:
            if response.content_type == "application/json":
                if reply.take(await response.json()):
                    reply.outcome = "whole"
            else:
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        finish_reason = reply.take(json.loads(line.removeprefix(b"data: ")))
                    elif line.startswith(b"data: [DONE]") and finish_reason:
                        reply.outcome = "whole"
                    if len(reply.token_ids) == leave_after:
                        reply.outcome = "left"
                        response.close()
                        break
    except TimeoutError:
        reply.outcome = "hung"
    except aiohttp.ClientError:
        reply.is_aborted = True
        reply.outcome = "cut" if reply.outcome == "whole" else reply.outcome
    return reply
