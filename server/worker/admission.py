"""Chooses which answers the engine gets next. It serves them in order, so one request must not hand it all at once."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from longwatch.engine.core.scheduler import MUCH_SHORTER


@dataclass(frozen=True)
class Choice:
    request_id: str
    index: int
    prompt_number: int  # choices with one number share their prompt's blocks
    prompt_length: int
    max_tokens: int
    expected_tokens: int  # less than `max_tokens` where the client set no limit


class Admission:
    """Requests take turns, and those with the fewest running choices go first."""

    def __init__(self, max_num_seqs: int, step_tokens: int, pool_tokens: int) -> None:
        self._max_num_seqs, self._step_tokens, self._pool_tokens = max_num_seqs, step_tokens, pool_tokens
        self._queued: dict[str, deque[Choice]] = {}
        self._running: dict[str, dict[int, Choice]] = defaultdict(dict)
        self._prefilling: dict[tuple[str, int], int] = {}  # the lengths of the prompts that have given no token yet

    def add(self, choices: Sequence[Choice]) -> None:
        self._queued[choices[0].request_id] = deque(choices)

    def take(self) -> Iterator[Choice]:
        """Those that may start now. `abort` may be called meanwhile."""
        free = self._max_num_seqs - sum(map(len, self._running.values()))
        turns = deque(sorted(self._queued, key=lambda request_id: len(self._running[request_id])))
        while turns and free:
            queue = self._queued.get(request_id := turns.popleft())
            if queue and self._may_start(queue[0], free):
                choice, free = queue.popleft(), free - 1
                if self._is_new_prompt(choice):
                    self._prefilling[request_id, choice.prompt_number] = choice.prompt_length
                self._running[request_id][choice.index] = choice
                del self._queued[request_id]
                if queue:  # it goes to the back
                    self._queued[request_id] = queue
                    turns.append(request_id)
                yield choice

    def note_token(self, request_id: str, index: int, is_last: bool) -> None:
        own = self._running[request_id]
        self._prefilling.pop((request_id, own[index].prompt_number), None)
        if is_last:
            del own[index]
        if not own:
            del self._running[request_id]

    def abort(self, request_id: str) -> None:
        self._queued.pop(request_id, None)
        for choice in self._running.pop(request_id, {}).values():
            self._prefilling.pop((request_id, choice.prompt_number), None)

    def _may_start(self, choice: Choice, free: int) -> bool:
        # With several choices, a request takes at most half of the seats that the others leave, and half of the pool.
        if own := self._running[choice.request_id].values():
            prompts = {one.prompt_number: one.prompt_length for one in chain(own, [choice])}
            num_tokens = sum(prompts.values()) + sum(one.expected_tokens for one in chain(own, [choice]))
            if len(own) + 1 >= free or 2 * num_tokens > self._pool_tokens:
                return False
        # Once the engine has prompts for its next steps, it gets only those that it would let pass the others.
        lengths = self._prefilling.values()
        has_room = sum(lengths) < 2 * self._step_tokens or MUCH_SHORTER * choice.prompt_length <= min(lengths)
        return has_room or not self._is_new_prompt(choice)

    def _is_new_prompt(self, choice: Choice) -> bool:
        return all(one.prompt_number != choice.prompt_number for one in self._running[choice.request_id].values())
