"""Chats that grow turn by turn and then start afresh, for as long as the profile says. Memory should stay flat."""

import gc
from statistics import linear_regression

import psutil
import torch

from ..suite import Bench, Params, Reading
from .device import rank_pids
from .rig import Rig


def measure(params: Params, bench: Bench) -> dict[str, Reading]:
    length = params["num_turns"] * (params["turn_tokens"] + params["output_tokens"])
    rig = Rig(params, length, 2 * params["num_chats"], max_num_seqs=params["num_chats"])
    chats = _Chats(rig, params)
    # Long enough to fill the pool, which is touched only as it is used.
    chats.run(4 * params["num_chats"] * params["num_turns"])
    counts, held_bytes, seconds = [chats.num_requests], [_held_bytes(rig)], []
    for _ in bench.samples():
        started_s = rig.clock_s()
        chats.run(params["requests_per_sample"])
        seconds.append((rig.clock_s() - started_s) / (chats.num_requests - counts[-1]))
        counts.append(chats.num_requests)
        held_bytes.append(_held_bytes(rig))
    growth_bytes = 1000 * linear_regression(counts, held_bytes).slope
    return {
        "memory_growth_per_1000_requests": Reading([growth_bytes]),
        "time_per_request": Reading(seconds),
        **rig.closing_readings(length),
    }


class _Chats:
    def __init__(self, rig: Rig, params: Params) -> None:
        self._rig, self._params = rig, params
        self._turns = rig.prompts(params["num_turns"], params["turn_tokens"])
        self.num_requests = 0

    def run(self, num_requests: int) -> None:
        """Whole chats, side by side, until at least this many more requests are done."""
        rig, num_tokens = self._rig, self._params["output_tokens"]
        stop = self.num_requests + num_requests
        while self.num_requests < stop:
            marks = [rig.mark(self.num_requests + chat) for chat in range(self._params["num_chats"])]
            histories: list[list[int]] = [[] for _ in marks]
            for turn in self._turns:
                prompts = [history + (mark + turn)[: len(turn)] for history, mark in zip(histories, marks, strict=True)]
                request_ids = [rig.submit(prompt, num_tokens) for prompt in prompts]
                outputs, _ = rig.finish(request_ids, num_tokens)
                answers = (list(outputs[request_id].outputs[0].token_ids) for request_id in request_ids)
                histories = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
                self.num_requests += len(prompts)


def _held_bytes(rig: Rig) -> int:
    gc.collect()
    device, pids = rig.device, (None, *rank_pids(rig.llm.stats()))
    on_device = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    return sum(psutil.Process(pid).memory_info().rss for pid in pids) + on_device
