"""An OpenAI-compatible server with known delays and chosen faults. A token is a word or a punctuation mark.

`python tests/mock_endpoint.py '{"first_token_s": 0.2}'` prints its URL and serves until it is stopped.
"""

import asyncio
import json
import re
import selectors
import sys
import threading
from collections import Counter
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

from aiohttp import web

TEMPLATE_TOKENS = 3  # For each message of a chat.
CACHE_BLOCK_TOKENS = 16


def tokenize(text):
    return re.findall(r"\w+|[^\w\s]", text)


def prompt_tokens(body):
    if "prompt" in body:
        return len(tokenize(body["prompt"]))
    return sum(TEMPLATE_TOKENS + len(tokenize(message["content"])) for message in body["messages"])


@dataclass
class Mock:
    first_token_s: float = 0.002
    token_gap_s: float = 0.001
    prompt_token_s: float = 0  # For each that is not cached.
    has_cache: bool = False
    tokens_per_message: int = 1
    silent_tokens: int = 0  # So many at an answer's start have no text.
    slots: int = 10_000  # Further requests wait,
    capacity: int = 10_000  # and beyond this many in all they get a 429.
    max_length: int = 1_000_000
    counts_up_to: int = 1_000_000  # Cuts longer prompts in silence.
    has_tokenize: bool = True
    has_usage: bool = True
    has_metrics: bool = False  # Under vLLM's names.
    line_end: str = "\r\n"
    models: tuple = ("mock",)
    fault: str = ""  # See `_stream`. It spares requests for one token, which size the prompts.
    fault_every: int = 1
    fault_after: int = 0
    override: object = None  # An aiohttp handler that answers first, unless it returns None.
    bodies: list = field(default_factory=list)
    arrivals: list = field(default_factory=list)
    authorizations: list = field(default_factory=list)
    num_active: int = 0
    most_active: int = 0
    cache: set = field(default_factory=set)
    totals: Counter = field(default_factory=Counter)

    @property
    def measured(self):
        """The requests for more than the token or two of a probe or a warm-up."""
        return [body for body in self.bodies if body["max_tokens"] > 2]

    @asynccontextmanager
    async def serving(self):
        self._slots = asyncio.Semaphore(self.slots)
        app = web.Application(client_max_size=2**26)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        try:
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()

    @contextmanager
    def in_thread(self):
        loop, serving = asyncio.new_event_loop(), self.serving()
        url = loop.run_until_complete(serving.__aenter__())
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        try:
            yield url
        finally:
            asyncio.run_coroutine_threadsafe(serving.__aexit__(None, None, None), loop).result(60)
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

    @contextmanager
    def beside_command(self):
        """On the virtual clock, in one loop with the commands that this thread runs.

        From a thread of its own, a busy machine hands the client several tokens at once, with no time between them.
        """
        serving = self.serving()
        with asyncio.Runner(loop_factory=VirtualClockLoop) as runner, patch("asyncio.run", runner.run):
            try:
                yield runner.run(serving.__aenter__())
            finally:
                runner.run(serving.__aexit__(None, None, None))

    async def _handle(self, request):
        self.authorizations.append(request.headers.get("Authorization"))
        if self.override and (response := await self.override(request)) is not None:
            return response
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": name} for name in self.models]})
        if request.path == "/tokenize" and self.has_tokenize:
            return web.json_response({"tokens": [0] * len(tokenize((await request.json())["prompt"]))})
        if request.path == "/metrics" and self.has_metrics:
            waiting = {"num_requests_waiting": max(self.num_active - self.slots, 0)}
            return web.Response(text="".join(f"vllm:{n} {v}\n" for n, v in {**self.totals, **waiting}.items()))
        if request.path not in ("/v1/completions", "/v1/chat/completions"):
            raise web.HTTPNotFound
        body = await request.json()
        body.setdefault("max_tokens", body.get("max_completion_tokens"))
        self.bodies.append(body)
        if body["max_tokens"] > 2:
            self.arrivals.append(asyncio.get_running_loop().time())
        if prompt_tokens(body) + body["max_tokens"] > self.max_length:
            return web.json_response({"error": {"message": f"the limit is {self.max_length} tokens"}}, status=400)
        if self.num_active >= self.capacity:
            return web.json_response({"error": {"message": "the queue is full"}}, status=429)
        number = len(self.arrivals)
        is_hit = body["max_tokens"] > 2 and number > self.fault_after and number % self.fault_every == 0
        self.num_active += 1
        self.most_active = max(self.most_active, self.num_active)
        try:
            async with self._slots:
                return await self._stream(request, body, self.fault if is_hit else "")
        finally:
            self.num_active -= 1

    def _num_cached(self, body):
        """As servers do, it keeps whole blocks, each under a key that covers all before it."""
        if not self.has_cache:
            return 0
        tokens = tokenize(body.get("prompt") or " ".join(message["content"] for message in body["messages"]))
        key, num_cached = None, 0
        for end in range(CACHE_BLOCK_TOKENS, len(tokens) + 1, CACHE_BLOCK_TOKENS):
            key = hash((key, *tokens[end - CACHE_BLOCK_TOKENS : end]))
            num_cached = end if key in self.cache else num_cached
            self.cache.add(key)
        return num_cached

    async def _stream(self, request, body, fault):
        loop, is_chat = asyncio.get_running_loop(), "messages" in body
        now, length, num_cached = loop.time(), prompt_tokens(body), self._num_cached(body)
        self.totals.update(prefix_cache_queries_total=length, prefix_cache_hits_total=num_cached)
        start, count = now + self.prompt_token_s * (length - num_cached), body["max_tokens"]
        if fault in ("429", "500"):
            return web.json_response({"error": {"message": "out of memory"}}, status=int(fault))
        if fault in ("short", "cut", "no finish", "abort", "error event", "stall", "garbage"):
            count //= 2
        usage = {"prompt_tokens": min(length, self.counts_up_to), "completion_tokens": count}
        usage = {"usage": usage} if self.has_usage else {}

        def choice(text, reason=None, **more):
            content = {"delta": {"content": text, **more}} if is_chat else {"text": text}
            return {"choices": [{**content, "finish_reason": reason}]}

        if not body.get("stream") or fault == "unstreamed":
            return web.json_response(choice(" word" * count, "length") | usage)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def send(message):
            await response.write(f"data: {json.dumps(message)}{2 * self.line_end}".encode())

        await send(choice("", role="assistant"))
        for first in range(0, count, self.tokens_per_message):
            last = min(first + self.tokens_per_message, count) - 1
            await asyncio.sleep(start + self.first_token_s + last * self.token_gap_s - loop.time())
            await send(choice(" word" * (last + 1 - max(first, self.silent_tokens))))
        while fault == "stall":
            await response.write(b": still here\n\n")
            await asyncio.sleep(0.1)
        if fault == "cut":
            request.transport.close()
            return response
        if fault == "garbage":
            await response.write(b"data: <html>\n\n")
        if fault == "error event":
            await send({"error": {"message": "the worker died"}})
        elif fault != "no finish":
            await send(choice("", {"abort": "abort", "short": "stop"}.get(fault, "length")))
            await send({"choices": [], **usage})
        await response.write(b"data: [DONE]\n\n")
        return response


class VirtualClockLoop(asyncio.SelectorEventLoop):
    """Time stands still while there is work, and then jumps to the next timer. The sockets are real."""

    def __init__(self):
        self._now = 0.0
        loop = self

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                if events := super().select(timeout and 0.001):
                    return events
                loop._now += timeout or 0
                return []

        super().__init__(Selector())

    def time(self):
        return self._now


def on_virtual_clock(coroutine):
    with asyncio.Runner(loop_factory=VirtualClockLoop) as runner:
        return runner.run(coroutine)


if __name__ == "__main__":
    with Mock(**json.loads(sys.argv[1] if sys.argv[1:] else "{}")).in_thread() as address:
        print(address, flush=True)
        threading.Event().wait()
