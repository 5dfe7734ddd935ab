"""Who holds which block, and which blocks can serve as a prefix. Integers only.

Blocks below `device.size` are on the device and the rest on the host. A block is *free*, *held* by requests, or
*idle*: held by nobody, but kept under its key until its place is needed. A held block never changes tier, so
requests cannot wait on each other's moves.
"""

from collections import OrderedDict
from collections.abc import Sequence


class Tier:
    def __init__(self, first: int, size: int) -> None:
        self.size = size
        self.untouched = range(first, first + size)  # taken last, so that memory is touched only as it is needed
        self.recycled: list[int] = []
        self.idle: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def num_available(self) -> int:
        return len(self.untouched) + len(self.recycled) + len(self.idle)


class BlockPool:
    def __init__(self, num_blocks: int, num_host_blocks: int = 0, max_idle_blocks: int | None = None) -> None:
        """With `max_idle_blocks`, idle blocks past that count (or the peak use, if larger) go before untouched ones."""
        self.device, self.host = Tier(0, num_blocks), Tier(num_blocks, num_host_blocks)
        self.holders: dict[int, int] = {}
        self.peak_held = 0
        self._max_idle = num_blocks + num_host_blocks if max_idle_blocks is None else max_idle_blocks
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._moves: list[tuple[int, int]] = []

    @property
    def size(self) -> int:
        return self.device.size + self.host.size

    @property
    def num_available(self) -> int:
        return self.size - len(self.holders)

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def acquire(self, shared: Sequence[int], num_new: int) -> list[int] | None:
        """Hold the `shared` blocks and so many new ones; None, with nothing changed, if there is no room."""
        idle = [block for block in shared if block not in self.holders]
        if len(idle) + num_new > self.num_available:
            return None
        for block in idle:
            del self._tier(block).idle[block]
        blocks = [self._hold(block if block in self.holders else self._restore(block)) for block in shared]
        blocks += [
            self._hold(self._take(self.device if self.device.num_available else self.host)) for _ in range(num_new)
        ]
        self.peak_held = max(self.peak_held, len(self.holders))
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        # Last block first: a prefix is useless without its beginning, so that should be evicted last.
        for block in reversed(blocks):
            self.holders[block] -= 1
            if not self.holders[block]:
                del self.holders[block]
                if block in self._key_of:
                    self._tier(block).idle[block] = None
                else:
                    self._tier(block).recycled.append(block)

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._block_of:
            self._block_of[key], self._key_of[block] = block, key

    def forget_prefixes(self) -> None:
        self._block_of.clear()
        self._key_of.clear()
        for tier in (self.device, self.host):
            tier.recycled += tier.idle
            tier.idle.clear()

    def take_moves(self) -> list[tuple[int, int]]:
        """The (source, target) copies between tiers that are due, in order, before any block is read or written."""
        moves, self._moves = self._moves, []
        return moves

    def _tier(self, block: int) -> Tier:
        return self.device if block < self.device.size else self.host

    def _hold(self, block: int) -> int:
        self.holders[block] = self.holders.get(block, 0) + 1
        return block

    def _take(self, tier: Tier) -> int:
        if tier.recycled:
            return tier.recycled.pop()
        if tier.untouched and len(tier.idle) <= max(self._max_idle, self.peak_held):
            block, tier.untouched = tier.untouched[0], tier.untouched[1:]
            return block
        block, _ = tier.idle.popitem(last=False)
        if tier is self.device and self.host.num_available:
            self.host.idle[self._move(block, self._take(self.host))] = None
        else:
            del self._block_of[self._key_of.pop(block)]
        return block

    def _restore(self, block: int) -> int:
        """Bring a block that nobody holds back to the device, if there is room."""
        if block < self.device.size or not self.device.num_available:
            return block
        target = self._move(block, self._take(self.device))
        self.host.recycled.append(block)
        return target

    def _move(self, source: int, target: int) -> int:
        key = self._key_of[target] = self._key_of.pop(source)
        self._block_of[key] = target
        self._moves.append((source, target))
        return target
