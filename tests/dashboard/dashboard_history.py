"""Made-up histories with planted changes, and a server to show them."""

import html
import random
import re
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from hashlib import sha1

from dash.development.base_component import Component
from markupsafe import Markup

from longwatch.dashboard.access import Access
from longwatch.dashboard.app import build_app
from longwatch.dashboard.server import address_of, build_server, listen
from longwatch.dashboard.snapshot import SnapshotCache
from longwatch.results.records import Cell, Commit, Kind, Machine, Measurement, Metric, Run, Status
from longwatch.results.settings import Settings
from longwatch.results.store.database import Database
from longwatch.results.store.writer import Writer

PROJECT = "demo"
MACHINE = Machine.from_hardware("bench-1", {"cpu": "Made-up CPU", "cores": 8})
MARKUP = "<img src=x onerror=alert(1)>"
SLOW_AT, HEAVY_AT, BROKEN_AT = 10, 16, 22
CRASH = f"killed by SIGSEGV\nTraceback (most recent call last):\n  {MARKUP}\nFatal Python error: Segmentation fault"
SUBJECTS = {SLOW_AT: "Rewrite the attention loop", HEAVY_AT: "Keep a second copy of the weights", BROKEN_AT: MARKUP}


def cell(context_length, **settings):
    usual = {"batch_size": 1, "attn_type": "dense", "kv_cache_dtype": "auto", "chunk_size": 512}
    return {"model": "org/demo-1B", "context_length": context_length, **usual, **settings}


# Not a full product: a small grid, and the other settings one at a time.
CELLS = [
    *(cell(length, attn_type=kind) for kind in ("dense", "sparse") for length in (1024, 4096, 16384)),
    *(cell(length, batch_size=4) for length in (1024, 4096)),
    cell(16384, kv_cache_dtype="fp8"),
    cell(4096, chunk_size=128),
]


def commit(index, newest=None):
    name = sha1(str(index).encode()).hexdigest()
    date = newest and newest - timedelta(days=30 - index)
    parents = (commit(index - 1).hash,) if index and newest else ()
    return Commit(name, date, SUBJECTS.get(index, f"Change number {index}"), parents, f"https://example.org/c/{name}")


def metric(name, params, unit="seconds", kind=Kind.LATENCY):
    return Metric(f"inference.{name}", params, unit, kind, suite="inference", name=name)


def measure(params, index, noise):
    """Dense attention is quadratic. Sparse attention is linear, and draws level with it at 6K tokens."""
    length, batch = params["context_length"] / 1024, params["batch_size"]
    attention = batch * (0.01 * length**2 if params["attn_type"] == "dense" else 0.06 * length)
    attention *= 1.8 if index >= SLOW_AT else 1
    kv_bytes = batch * length * 2**24 / (2 if params["kv_cache_dtype"] == "fp8" else 1)
    exact = {
        metric("time_to_first_token", params): attention + 0.02 * batch * length,
        metric("time_per_output_token", params): 0.015 + 0.001 * batch * length,
        metric("peak_memory", params, "bytes", Kind.MEMORY): 2**30 + kv_bytes + (2**29 if index >= HEAVY_AT else 0),
        metric("time_to_first_token.attention", params, kind=Kind.PHASE): attention,
        metric("time_to_first_token.linear", params, kind=Kind.PHASE): 0.02 * batch * length,
    }
    drift = noise.gauss(1, 0.006)
    found = [
        Measurement(one, samples=tuple(value * drift * noise.gauss(1, 0.003) for _ in range(3)))
        for one, value in exact.items()
    ]
    found.append(Measurement(metric("kv_bytes", params, "bytes", Kind.COUNTER), kv_bytes))
    found.append(Measurement(metric("steps", params, "count", Kind.COUNTER), 3 if index >= SLOW_AT else 2))
    if index >= BROKEN_AT and params["chunk_size"] == 128:
        return [Measurement(one.metric, status=Status.FAILED, reason=CRASH) for one in found]
    return found


def write_history(path, num_commits=24, age=timedelta(hours=3), project=PROJECT):
    """A night's run a commit. The last one ended `age` ago."""
    noise, end, runs = random.Random(0), datetime.now(UTC) - age, []
    for index in range(num_commits):
        finished = end - timedelta(days=num_commits - 1 - index)
        run = Run(
            project,
            commit(index, end),
            MACHINE,
            started_at=finished - timedelta(minutes=5),
            finished_at=finished,
            profile="nightly",
            packages={"torch": "2.13.0"},
            planned=tuple(Cell("inference", params) for params in CELLS),
        )
        found = [one for params in CELLS for one in measure(params, index, noise)]
        hostile = Metric(MARKUP, {MARKUP: f'<a href="https://example.org">{MARKUP}</a>'})
        found.append(Measurement(hostile, (2 if index >= HEAVY_AT else 1) * noise.gauss(1, 0.005)))
        runs.append((run, found))
    Writer(Database(path, create=True)).import_runs(runs)
    return path


def source(path):
    return SnapshotCache(str(path), None, Settings(), timedelta(hours=36))


def series_id(snapshot, name, params):
    return next(one.id for one in snapshot.store.series.values() if (one.name, one.params) == (name, params))


def walk(node):
    if isinstance(node, list | tuple):
        for child in node:
            yield from walk(child)
    elif isinstance(node, Markup):
        yield from (html.unescape(text) for text in re.split("<[^>]*>", node) if text)
    elif node is not None:
        yield node
        if isinstance(node, Component):
            yield from walk(getattr(node, "children", None))


@contextmanager
def serving(path, access=None, prefix="/", port=0):
    """The real server, on a free port. Yields its address."""
    listener = listen("127.0.0.1", port)
    server = build_server(build_app(source(path), access or Access(), prefix), listener)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        yield address_of(listener, prefix)
    finally:
        server.task_dispatcher.shutdown()
        # Waitress has no call to stop it: its loop ends when it has no connection left.
        server.trigger.pull_trigger(lambda: [channel.close() for channel in list(server._map.values())])
        thread.join(10)
