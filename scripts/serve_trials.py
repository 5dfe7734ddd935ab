"""Try `longwatch serve` with overload, kills of its worker, a long life, or huge bodies. Exits 1 on a failure."""

import argparse
import asyncio
import io
import itertools
import json
import random
import statistics
import string
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
from served import PATIENCE_S, Reply, Served, ask, connect, serve, wait_for

Body = dict[str, Any]
QUEUE = 32
# The pool holds about five of the trial's requests, and a prompt takes several steps.
TIGHT = f"--max-queue {QUEUE} --num-kv-blocks 64 --max-num-batched-tokens 64 --kv-cache-dtype fp8"
ALONE = "--no-enable-prefix-caching --no-enable-chunked-prefill --kv-cache-dtype fp8"
SOAK = "--max-model-len 1024 --num-kv-blocks 384 --max-num-batched-tokens 256"
FLAT_BYTES = 2 * 2**20


def letters(rng: random.Random, length: int) -> str:
    return "".join(rng.choices(string.ascii_lowercase + "     ", k=length))


def bodies(seed: int) -> Iterator[Body]:
    """Distinct requests behind four shared prefixes: streamed or not, greedy or sampled with a seed."""
    rng = random.Random(seed)
    prefixes = [letters(rng, 64) for _ in range(4)]
    while True:
        yield {
            "prompt": rng.choice(prefixes) + letters(rng, rng.randint(20, 200)),
            "max_tokens": rng.randint(8, 40),
            "ignore_eos": True,
            "temperature": rng.choice([0, 0.8]),
            "seed": rng.getrandbits(32),
            "stream": rng.random() < 0.5,
        }


async def one_by_one(server: Served, requests: Sequence[Body]) -> list[Reply]:
    async with connect(server) as session:
        replies = [await ask(session, body) for body in requests]
    assert [len(reply.token_ids) for reply in replies] == [body["max_tokens"] for body in requests]
    return replies


def differs(reply: Reply, reference: Reply) -> bool:
    """The CPU kernels are exact to the bit here, so not even a near-tie is excused."""
    return (reply.text, reply.token_ids) != (reference.text, reference.token_ids)


async def sustainable_rate(server: Served, num_requests: int, num_clients: int) -> float:
    """Answers a second, for clients that each send their next request as soon as they have an answer."""
    requests, started_at = itertools.islice(bodies(1), num_requests), time.monotonic()
    async with connect(server) as session:

        async def client() -> None:
            for body in requests:
                assert (await ask(session, body)).outcome == "whole"

        await asyncio.gather(*(client() for _ in range(num_clients)))
    return num_requests / (time.monotonic() - started_at)


async def poisson(server: Served, rate: float, requests: Sequence[Body]) -> list[Reply]:
    rng, due_at, tasks = random.Random(0), time.monotonic(), []
    async with connect(server) as session:
        for body in requests:
            due_at += rng.expovariate(rate)
            await asyncio.sleep(due_at - time.monotonic())
            tasks.append(asyncio.create_task(ask(session, body)))
        return await asyncio.gather(*tasks)


@dataclass(frozen=True)
class Kills:
    outcomes: Counter[str]
    num_wrong: int  # answers that claimed success, and are not what the request returns alone
    recovery_s: list[float]  # from each kill to the next whole answer
    slowest_s: float


async def kills(server: Served, num_kills: int, num_requests: int) -> Kills:
    rng, requests = random.Random(0), list(itertools.islice(bodies(2), num_requests))
    references = await one_by_one(server, requests)
    replies: list[tuple[Reply, Reply]] = []
    recovery_s: list[float] = []
    async with connect(server) as session:

        async def client() -> None:
            while len(recovery_s) < num_kills:
                number = rng.randrange(num_requests)
                replies.append((await ask(session, requests[number]), references[number]))

        clients = [asyncio.create_task(client()) for _ in range(8)]
        for _ in range(num_kills):
            worker = await asyncio.to_thread(server.worker)
            await asyncio.sleep(rng.uniform(0.05, 0.4))
            worker.kill()
            killed_at = time.monotonic()
            async with asyncio.timeout(PATIENCE_S):
                while (await ask(session, {"prompt": "Back?", "max_tokens": 1})).outcome != "whole":
                    pass
            recovery_s.append(time.monotonic() - killed_at)
        await asyncio.gather(*clients)
    num_wrong = sum(reply.outcome == "whole" and differs(reply, reference) for reply, reference in replies)
    slowest_s = max(reply.seconds for reply, _ in replies)
    return Kills(Counter(reply.outcome for reply, _ in replies), num_wrong, recovery_s, slowest_s)


async def chat_turn(session: Any, history: list[dict[str, str]], rng: random.Random) -> str:
    """A chat grows until the server refuses it, and then starts again. Some readers leave in mid-answer."""
    history.append({"role": "user", "content": letters(rng, rng.randint(20, 120))})
    leaves = rng.random() < 0.15
    body = {"messages": history, "max_tokens": 200 if leaves else 16, "stream": leaves or rng.random() < 0.7}
    reply = await ask(session, body | {"ignore_eos": True}, leave_after=rng.randint(1, 8) if leaves else None)
    history.append({"role": "assistant", "content": reply.text})
    if reply.outcome == "context_length_exceeded":
        history.clear()
    return reply.outcome


def try_overload(num_requests: int) -> bool:
    requests = list(itertools.islice(bodies(3), num_requests))
    with serve(TIGHT) as server:
        rate = max(asyncio.run(sustainable_rate(server, 100, num_clients)) for num_clients in (8, QUEUE))
        calm = asyncio.run(poisson(server, rate / 2, list(itertools.islice(bodies(4), 50))))
        before = server.metric("num_preemptions_total")
        replies = asyncio.run(poisson(server, 4 * rate, requests))
        num_preemptions = server.metric("num_preemptions_total") - before
    accepted = [(body, reply) for body, reply in zip(requests, replies, strict=True) if reply.outcome == "whole"]
    with serve(ALONE) as server:
        references = asyncio.run(one_by_one(server, [body for body, _ in accepted]))
    num_wrong = sum(map(differs, (reply for _, reply in accepted), references))
    print(f"The server sustains {rate:.1f} requests a second.")
    for label, sample in (("half", calm), ("four times", replies)):
        median_s = statistics.median(reply.seconds for reply in sample if reply.outcome == "whole")
        print(f"At {label} that: {dict(Counter(reply.outcome for reply in sample))}, median {median_s:.2f} s.")
    print(f"{num_wrong} of {len(accepted)} differ from the same request alone, after {num_preemptions:g} preemptions.")
    return not num_wrong and {reply.outcome for reply in replies} == {"whole", "queue_full"}


def try_kills(num_kills: int) -> bool:
    with serve(TIGHT) as server:
        result = asyncio.run(kills(server, num_kills, 32))
        num_restarts = server.metric("worker_restarts_total")
    print(f"{num_kills} kills, {num_restarts:g} restarts: {dict(result.outcomes)}, {result.num_wrong} wrong answers.")
    print(
        f"Service returned after {statistics.median(result.recovery_s):.2f} s (median), {max(result.recovery_s):.2f} s "
        f"at most. The slowest request took {result.slowest_s:.2f} s."
    )
    return not result.num_wrong and result.outcomes.keys() == {"whole", "worker_lost"} and num_restarts == num_kills


async def soak(server: Served, minutes: float, cpu_share: float) -> tuple[Counter[str], list[tuple[int, int]]]:
    """The outcomes, and the resident bytes of the API process and of the worker after each round of turns."""
    rng, outcomes, samples = random.Random(0), Counter[str](), []
    histories: list[list[dict[str, str]]] = [[] for _ in range(8)]
    api, worker = psutil.Process(server.process.pid), server.worker()

    def cpu_s() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in (api, worker, psutil.Process()))

    started_at, cpu_before_s, next_minute = time.monotonic(), cpu_s(), 1
    async with connect(server) as session:
        while (elapsed_s := time.monotonic() - started_at) < 60 * minutes:
            await asyncio.sleep((cpu_s() - cpu_before_s) / cpu_share - elapsed_s)
            outcomes.update(await asyncio.gather(*(chat_turn(session, history, rng) for history in histories)))
            samples.append((api.memory_info().rss, worker.memory_info().rss))
            if time.monotonic() - started_at >= 60 * next_minute:
                sizes = "API {:.1f} MiB, worker {:.1f} MiB".format(*(size / 2**20 for size in samples[-1]))
                print(f"Minute {next_minute}: {outcomes.total()} requests, {sizes}", flush=True)
                next_minute += 1
    return outcomes, samples


def try_soak(minutes: float, cpu_share: float) -> bool:
    with serve(SOAK) as server:
        outcomes, samples = asyncio.run(soak(server, minutes, cpu_share))
        wait_for(server.is_idle)
        num_restarts = server.metric("worker_restarts_total")
    print(f"{dict(outcomes)}, {num_restarts:g} restarts; every block was freed.")
    sixth, is_flat = len(samples) // 6 or 1, True  # the pool fills in the first sixth
    for name, sizes in zip(("API", "Worker"), zip(*samples, strict=True), strict=True):
        early, late = statistics.median(sizes[sixth : 2 * sixth] or sizes), statistics.median(sizes[-sixth:])
        print(f"{name}: {early / 2**20:.1f} MiB in the second sixth, {late / 2**20:.1f} MiB in the last (medians).")
        is_flat &= late - early < FLAT_BYTES
    return is_flat and not num_restarts and outcomes.keys() == {"whole", "left", "context_length_exceeded"}


async def longest_pauses(server: Served, content: bytes) -> tuple[int, float, float]:
    """While `content` is posted: its status, the longest gap in another client's stream, and the slowest /health."""
    token_times, health_s = [time.monotonic()], []
    async with connect(server) as session:

        async def read_stream() -> None:
            body = {"prompt": "Go on", "max_tokens": 100_000, "ignore_eos": True, "stream": True}
            async with session.post("/v1/completions", json=body) as response:
                async for _ in response.content:
                    token_times.append(time.monotonic())

        reader = asyncio.create_task(read_stream())
        post = asyncio.ensure_future(session.post("/v1/completions", data=io.BytesIO(content)))
        while not post.done():
            asked_at = time.monotonic()
            await (await session.get("/health")).read()
            health_s.append(time.monotonic() - asked_at)
            await asyncio.sleep(0.05)
        reader.cancel()
        post.result().release()
    gaps_s = [later - earlier for earlier, later in itertools.pairwise([*token_times, time.monotonic()])]
    return post.result().status, max(gaps_s), max(health_s)


def try_large(model: str) -> bool:
    size, statuses = 16 * 2**20 - 100, set()
    prompts = {"text": letters(random.Random(0), 4096) * (size // 4096), "token ids": [100] * (size // 4)}
    with serve("", model) as server:
        for name, prompt in prompts.items():
            content = json.dumps({"prompt": prompt}, separators=(",", ":")).encode()
            status, gap_s, health_s = asyncio.run(longest_pauses(server, content))
            print(f"16 MiB of {name}: {status}. Another stream paused for {gap_s:.2f} s, /health for {health_s:.2f} s.")
            statuses.add(status)
    return statuses == {400}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=["overload", "kills", "soak", "large"])
    parser.add_argument("--model", default="builtin:tiny", help="large: one that takes over 100,000 tokens")
    parser.add_argument("--requests", type=int, default=600, help="overload: how many are sent at the high rate")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--minutes", type=float, default=30, help="soak: its length")
    parser.add_argument("--cpu-share", type=float, default=0.15, help="soak: its pace, as a share of one core")
    options = parser.parse_args()
    trials = {
        "overload": lambda: try_overload(options.requests),
        "kills": lambda: try_kills(options.kills),
        "soak": lambda: try_soak(options.minutes, options.cpu_share),
        "large": lambda: try_large(options.model),
    }
    passed = trials[options.trial]()
    print("Passed." if passed else "FAILED.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
