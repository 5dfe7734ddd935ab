"""Decides what each step computes. Integers only.

There are no phases: a request has a count of computed tokens, and a step spends one budget on closing the gaps,
oldest request first. Only the newest running request is ever preempted, and the queue is never jumped, so the
oldest request always advances and nothing starves.
"""

from collections import OrderedDict
from dataclasses import dataclass

from longwatch.engine.core.block_pool import BlockPool
from longwatch.engine.core.request import Request


@dataclass(frozen=True)
class Policy:
    block_size: int
    budget: int
    max_num_seqs: int
    chunked: bool
    prefix_caching: bool
    reserve_whole_length: bool  # then no request is ever preempted


@dataclass(frozen=True)
class Step:
    requests: list[Request]
    starts: list[int]  # each request computes from here up to its `num_computed`
    moves: list[tuple[int, int]]


class Scheduler:
    def __init__(self, pool: BlockPool, policy: Policy) -> None:
        self.pool, self.policy = pool, policy
        self.running: list[Request] = []
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.num_preemptions = 0
        self.num_cached_tokens = 0

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def remove(self, request: Request) -> None:
        if request in self.waiting:
            del self.waiting[request]
        else:
            self.running.remove(request)
            self._release(request)

    def schedule(self) -> Step:
        """Counts and cache keys advance now, as if the step had run; if it fails, call `pool.forget_prefixes`."""
        running, block_size, budget = self.running, self.policy.block_size, self.policy.budget
        starts: list[int] = []
        num_preemptions = self.num_preemptions
        while budget > 0:
            if len(starts) == len(running) and (num_preemptions != self.num_preemptions or not self._admit(budget)):
                break
            request = running[len(starts)]
            start, stop = request.num_computed, len(request.token_ids)
            if stop > len(request.block_table) * block_size and not self._grow(request):
                break
            if stop - start > budget and self.policy.chunked:
                # A budget too small for the next sparse tile is raised to it.
                stop = request.round_down(start + budget)
                stop = stop if stop > start else start + request.sparse.step
            if stop // block_size > start // block_size and self.policy.prefix_caching:
                # Each layer writes all of a step's K and V before it attends, so this very step may share them.
                for number in range(start // block_size, stop // block_size):
                    self.pool.publish(request.block_table[number], request.block_key(number, block_size))
            request.num_computed = stop
            starts.append(start)
            budget -= stop - start
        return Step(running[: len(starts)], starts, self.pool.take_moves())

    def _admit(self, budget: int) -> bool:
        """Start the first waiting request, if there are blocks for all the tokens it has."""
        policy = self.policy
        if not self.waiting or len(self.running) >= policy.max_num_seqs:
            return False
        request = next(iter(self.waiting))
        hit = self._find_prefix(request)
        num_cached = len(hit) * policy.block_size
        # Unchunked, a prompt larger than the whole budget gets a step as soon as it is first in line.
        if not policy.chunked and budget < len(request.token_ids) - num_cached <= policy.budget:
            return False
        num_tokens = request.max_length - 1 if policy.reserve_whole_length else len(request.token_ids)
        blocks = self.pool.acquire(hit, -(-num_tokens // policy.block_size) - len(hit))
        if blocks is None:
            return False
        request.block_table.extend(blocks)
        request.num_computed = num_cached
        if request.num_cached_tokens is None:
            request.num_cached_tokens = num_cached
            self.num_cached_tokens += num_cached
        del self.waiting[request]
        self.running.append(request)
        return True

    def _find_prefix(self, request: Request) -> list[int]:
        block_size, hit = self.policy.block_size, []
        # The last token is always computed, since its logits are needed.
        limit = len(request.token_ids) - 1 if request.max_hit is None else request.max_hit
        for number in range(limit // block_size if self.policy.prefix_caching else 0):
            block = self.pool.find(request.block_key(number, block_size))
            if block is None:
                break
            hit.append(block)
        while (start := request.span_start(len(hit) * block_size)) != len(hit) * block_size:
            del hit[start // block_size :]
        return hit

    def _grow(self, request: Request) -> bool:
        """Add a block for the next token, preempting newer requests for it. False if this one had to go."""
        while (blocks := self.pool.acquire((), 1)) is None:
            newest = self.running.pop()
            self._release(newest)
            self.waiting[newest] = None
            self.waiting.move_to_end(newest, last=False)
            self.num_preemptions += 1
            if newest is request:
                return False
        request.block_table.extend(blocks)
        return True

    def _release(self, request: Request) -> None:
        self.pool.release(request.block_table)
        del request.block_table[:]
        request.num_computed = 0
