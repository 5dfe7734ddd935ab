"""Seeded traffic for a running server: a burst, growing chats, and clients whose worker is killed under them."""

import asyncio
import random
import string
import time

from served import TIMEOUT_S, ask, connect


def letters(rng, length):
    return "".join(rng.choices(string.ascii_lowercase + "     ", k=length))


def bodies(count, seed):
    """Distinct requests behind four shared prefixes: streamed or not, greedy or sampled with a seed."""
    rng = random.Random(seed)
    prefixes = [letters(rng, 64) for _ in range(4)]
    return [
        {
            "prompt": rng.choice(prefixes) + letters(rng, rng.randint(20, 200)),
            "max_tokens": rng.randint(8, 40),
            "ignore_eos": True,
            "temperature": rng.choice([0, 0.8]),
            "seed": rng.getrandbits(32),
            "stream": rng.random() < 0.5,
        }
        for _ in range(count)
    ]


async def poisson(server, rate, requests):
    rng, due_at, tasks = random.Random(0), time.monotonic(), []
    async with connect(server) as session:
        for body in requests:
            due_at += rng.expovariate(rate)
            await asyncio.sleep(due_at - time.monotonic())
            tasks.append(asyncio.create_task(ask(session, body)))
        return await asyncio.gather(*tasks)


async def kill_workers(server, num_kills, requests):
    """Each reply beside that of the same request alone, and the seconds from each kill to the next whole answer."""
    rng, replies, recovery_s = random.Random(0), [], []
    async with connect(server) as session:
        alone = [await ask(session, body) for body in requests]
        assert [len(reply.token_ids) for reply in alone] == [body["max_tokens"] for body in requests]

        async def client():
            while len(recovery_s) < num_kills:
                number = rng.randrange(len(requests))
                replies.append((await ask(session, requests[number]), alone[number]))

        clients = [asyncio.create_task(client()) for _ in range(8)]
        for _ in range(num_kills):
            worker = await asyncio.to_thread(server.worker)
            await asyncio.sleep(rng.uniform(0.05, 0.4))
            worker.kill()
            killed_at = time.monotonic()
            async with asyncio.timeout(TIMEOUT_S):
                while (await ask(session, {"prompt": "Back?", "max_tokens": 1})).outcome != "whole":
                    pass
            recovery_s.append(time.monotonic() - killed_at)
        await asyncio.gather(*clients)
    return replies, recovery_s


async def chat_turn(session, history, rng):
    """A chat grows until the server refuses it, and then starts again. Some readers leave in mid-answer."""
    history.append({"role": "user", "content": letters(rng, rng.randint(20, 120))})
    leaves = rng.random() < 0.15
    body = {"messages": history, "max_tokens": 200 if leaves else 16, "stream": leaves or rng.random() < 0.7}
    reply = await ask(session, body | {"ignore_eos": True}, leave_after=rng.randint(1, 8) if leaves else None)
    history.append({"role": "assistant", "content": reply.text})
    if reply.outcome == "context_length_exceeded":
        history.clear()
    return reply.outcome
