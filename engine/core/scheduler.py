"""Decides what each step computes. Integers only.

There are no phases: a request has a count of computed tokens, and a step spends one budget on closing the gaps,
oldest request first. Only the newest running request is ever preempted, and the queue is never jumped, so the
oldest request always advances and nothing starves. A long prompt shares its steps with much shorter requests.

A request has a block table for each group of layers, and all tables draw on one pool. A full group's table holds
blocks for all of the request's tokens. A windowed group's holds them only from the window to the next chunk's end.
"""

import sys
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice

from longwatch.engine.core.block_pool import BlockPool
from longwatch.engine.core.request import Request

MUCH_SHORTER = 4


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
    def __init__(self, pool: BlockPool, policy: Policy, windows: Sequence[int | None] = (None,)) -> None:
        """`windows` has an item for each group of layers: the windowed ones' one size first, then None for the full."""
        self.pool, self.policy, self._window = pool, policy, windows[0]
        self._num_groups, self._num_full = len(windows), windows.count(None)
        self._num_windowed = self._num_groups - self._num_full
        self.running: list[Request] = []
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.num_preemptions = 0
        self.num_cached_tokens = 0

    def capacity(self, least_chunk: int) -> int:
        """The most tokens that a request can compute, alone, if its chunks cannot be cut below this size."""
        num_blocks = self.pool.size // self._num_groups
        if self._window and num_blocks >= (reach := self._reach(least_chunk)):
            if not self._num_full:
                return sys.maxsize
            num_blocks = (self.pool.size - self._num_windowed * reach) // self._num_full
        return num_blocks * self.policy.block_size

    def add(self, request: Request) -> None:
        request.block_tables = [array("q") for _ in range(self._num_groups)]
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
            if stop > len(request.block_tables[0]) * block_size and not self._grow(request):
                break
            if stop - start > 1:
                if self.policy.chunked and stop - start > budget:
                    stop = start + budget - self._spare(len(starts), stop - start, budget // 2)
                stop = request.round_down(min(stop, len(request.block_tables[0]) * block_size))
                # A budget too small for the next sparse tile is raised to it.
                stop = stop if stop > start else start + request.sparse.step
            if stop // block_size > start // block_size and self.policy.prefix_caching:
                # Each layer writes all of a step's K and V before it attends, so this very step may share them.
                for group, table in enumerate(request.block_tables):
                    for number in range(start // block_size, stop // block_size):
                        self.pool.publish(table[number], request.block_key(group, number, block_size))
            request.num_computed = stop
            starts.append(start)
            budget -= stop - start
        return Step(running[: len(starts)], starts, self.pool.take_moves())

    def _spare(self, place: int, remainder: int, most: int) -> int:
        """The tokens that a long prompt leaves to the much shorter requests right behind it."""
        spared, num_seats = 0, self.policy.max_num_seqs - len(self.running)
        for request in chain(islice(self.running, place + 1, None), islice(self.waiting, num_seats)):
            need = len(request.token_ids) - request.num_computed
            if spared >= most or need * MUCH_SHORTER > remainder:
                break
            spared += need
        return min(spared, most)

    def _admit(self, budget: int) -> bool:
        """Start the first waiting request, if there are blocks for all the tokens it has."""
        policy = self.policy
        if not self.waiting or len(self.running) >= policy.max_num_seqs:
            return False
        request = next(iter(self.waiting))
        num_hit, hits = self._find_prefix(request)
        num_cached = num_hit * policy.block_size
        # Unchunked, a prompt larger than the whole budget gets a step as soon as it is first in line.
        if not policy.chunked and budget < len(request.token_ids) - num_cached <= policy.budget:
            return False
        # Leaving a shared block behind frees nothing, so a window's reservation cannot count on sharing.
        reserves_windows = policy.reserve_whole_length and self._window
        if reserves_windows and sum(sum(self._lengths(each, 0)) for each in (*self.running, request)) > self.pool.size:
            return False
        first = self._first_block(num_cached)
        missing = [length - num_hit for length in self._lengths(request, first)]
        blocks = self.pool.acquire(list(chain(*hits)), sum(missing))
        if blocks is None:
            return False
        for table in request.block_tables[: self._num_windowed]:
            table.extend([0] * first)
        request.extend_tables(blocks, [*map(len, hits), *missing])
        request.num_computed, request.first_block = num_cached, first
        if request.num_cached_tokens is None:
            request.num_cached_tokens = num_cached
            self.num_cached_tokens += num_cached
        del self.waiting[request]
        self.running.append(request)
        return True

    def _find_prefix(self, request: Request) -> tuple[int, list[list[int]]]:
        """How many of the request's blocks need no computing, and each group's that the next token reads."""
        block_size = self.policy.block_size
        # The last token is always computed, since its logits are needed.
        limit = len(request.token_ids) - 1 if request.max_hit is None else request.max_hit
        count = limit // block_size if self.policy.prefix_caching else 0
        full = [self._find(request, group, range(count)) for group in range(self._num_windowed, self._num_groups)]
        count = min(map(len, full), default=count)
        while True:
            first = self._first_block(count * block_size)
            windowed = [self._find(request, group, range(first, count)) for group in range(self._num_windowed)]
            found = min((first + len(hit) for hit in windowed), default=count)
            start = request.span_start(found * block_size)
            if start == count * block_size:
                return count, windowed + [hit[:count] for hit in full]
            count = start // block_size

    def _find(self, request: Request, group: int, numbers: range) -> list[int]:
        """The cached blocks of these numbers, up to the first that is not."""
        hit = []
        for number in numbers:
            if (block := self.pool.find(request.block_key(group, number, self.policy.block_size))) is None:
                break
            hit.append(block)
        return hit

    def _grow(self, request: Request) -> bool:
        """Slide the window and add blocks for the next chunk, preempting newer requests. False if this one goes."""
        first = self._first_block(request.num_computed)
        for number in range(request.first_block, first):  # in order, so that the earliest is evicted first
            for table in request.block_tables[: self._num_windowed]:
                self.pool.release([table[number]])
                table[number] = 0
        request.first_block = first
        lengths = zip(self._lengths(request, first), request.block_tables, strict=True)
        missing = [length - len(table) for length, table in lengths]
        while (blocks := self.pool.acquire((), sum(missing))) is None:
            newest = self.running.pop()
            self._release(newest)
            self.waiting[newest] = None
            self.waiting.move_to_end(newest, last=False)
            self.num_preemptions += 1
            if newest is request:
                return False
        request.extend_tables(blocks, missing)
        return True

    def _lengths(self, request: Request, first: int) -> list[int]:
        """How far each table should go while the window starts in block `first`. A small pool makes chunks small."""
        policy = self.policy
        num_tokens = request.max_length - 1 if policy.reserve_whole_length else len(request.token_ids)
        whole = -(-num_tokens // policy.block_size)
        if not self._window:
            return [whole]
        chunk = max(policy.budget, request.sparse.step if policy.chunked else request.num_prompt_tokens)
        room = (self.pool.size - self._num_full * whole) // self._num_windowed
        return [min(whole, first + self._reach(chunk), first + room)] * self._num_windowed + [whole] * self._num_full

    def _first_block(self, position: int) -> int:
        """The first block that the query at this position reads in a windowed layer."""
        return max(position - self._window + 1, 0) // self.policy.block_size if self._window else 0

    def _reach(self, chunk: int) -> int:
        """The most blocks that a chunk of this size and its first query's window can touch."""
        assert self._window
        return -(-(self._window + chunk - 2) // self.policy.block_size) + 1

    def _release(self, request: Request) -> None:
        for group, table in enumerate(request.block_tables):
            self.pool.release(table[request.first_block if group < self._num_windowed else 0 :])
            del table[:]
        request.num_computed = 0
