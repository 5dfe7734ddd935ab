"""A request as the scheduler sees it: integers only."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import cycle, islice


@dataclass(eq=False, slots=True)
class Request:
    id: str
    token_ids: "array[int]"  # the prompt, then what has been generated
    num_prompt_tokens: int
    max_length: int  # it ends at this many tokens, of which the last is never computed
    sparse: range = range(0)  # the starts of its sparse tiles
    span: Callable[[int], range] | None = None  # of a sparse position: the tiles that must be computed in order
    max_hit: int | None = None  # a prefix hit stops here while the logits of the prompt from here on are still owed
    num_computed: int = 0
    num_cached_tokens: int | None = None  # the hit at its first admission
    block_tables: "list[array[int]]" = field(default_factory=list)  # one for each group of layers
    first_block: int = 0  # earlier entries of a windowed group's table are 0, and hold nothing
    block_keys: list[bytes] = field(default_factory=list)

    def extend_tables(self, blocks: list[int], counts: list[int]) -> None:
        """Deal the blocks out to the tables in turn, so many at a time."""
        remaining = iter(blocks)
        for table, count in zip(cycle(self.block_tables), counts):
            table.extend(islice(remaining, count))

    def block_key(self, group: int, number: int, block_size: int) -> bytes:
        """A name for everything that the K and V of this full block depend on."""
        keys, sparse = self.block_keys, self.sparse
        while len(keys) <= number:
            start = len(keys) * block_size
            stop = start + block_size
            num_sparse = max(min(stop, sparse.stop) - max(start, sparse.start), 0)
            if num_sparse:  # a tile's index depends on all its tokens, also those past this block
                stop = max(stop, min(stop + -stop % sparse.step, sparse.stop))
            parent = keys[-1] if keys else bytes(32)
            keys.append(sha256(parent + num_sparse.to_bytes(8) + self.token_ids[start:stop].tobytes()).digest())
        return keys[number] + bytes(group)  # each group's keys have a length of their own

    def round_down(self, position: int) -> int:
        """The last position up to this one at which a chunk may end: never inside a sparse tile."""
        sparse = self.sparse
        return position - position % sparse.step if sparse.start < position < sparse.stop else position

    def span_start(self, position: int) -> int:
        """The last position up to this one from which computing can start afresh, as after a prefix hit."""
        return self.span(position).start if self.span and self.sparse.start < position < self.sparse.stop else position

    @property
    def first_wanted(self) -> int:
        """No position before this one needs the last layer's output."""
        return len(self.token_ids) - 1 if self.max_hit is None else self.span_start(self.max_hit)
