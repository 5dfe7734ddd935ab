"""Sends tokens to their experts and mixes the results. The routing stays in buffers, so a replay routes afresh."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longwatch.kernels.cpu.buffers import empty
from longwatch.kernels.cpu.jit import Kernel
from longwatch.kernels.cpu.pointwise import float_address, launch_rows
from longwatch.kernels.cpu.simd import LANES, address_of, floats, fma, int32s, int64s, splat
from longwatch.kernels.cpu.storage import read, write
from longwatch.kernels.routing import Routing


class RouteJob(NamedTuple):
    starts: int
    tokens: int
    rows: int  # between the two kernels, these hold the chosen experts
    shares: int
    logits: int
    counts: int
    num_tokens: int
    num_experts: int
    per_token: int
    normalise: int


def route(logits: Tensor, per_token: int, normalise: bool, counts: Tensor) -> Routing:
    num_tokens, num_experts = logits.shape
    assert 0 < per_token <= num_experts and counts.dtype == torch.int64 and counts.shape == (2,)
    shapes = (num_experts + 1,), (num_tokens * per_token,), (num_tokens, per_token)
    starts, tokens, rows = (empty(*shape).view(torch.int32) for shape in shapes)
    routing = Routing(starts, tokens, rows, empty(num_tokens, per_token))
    addresses = [*(part.data_ptr() for part in routing), float_address(logits), counts.data_ptr()]
    job = RouteJob._make([*addresses, num_tokens, num_experts, per_token, int(normalise)])
    launch_rows(_choose_experts, job, num_tokens, logits.numel() * per_token, num_experts)
    _sort_rows(job, 1, 0, num_experts)
    return routing


@Kernel
def _choose_experts(job: RouteJob, token: int, scratch: Any) -> None:
    """Logits that are NaN still choose distinct experts, and spoil the shares."""
    logits, is_taken = floats(job.logits) + token * job.num_experts, scratch
    chosen, shares = int32s(job.rows + 4 * token * job.per_token), floats(job.shares) + token * job.per_token
    for expert in range(job.num_experts):
        is_taken[expert] = 0
    for turn in range(job.per_token):
        best = -1
        for expert in range(job.num_experts):
            if not is_taken[expert] and (best < 0 or logits[expert] > logits[best]):
                best = expert
        chosen[turn], is_taken[best] = best, 1
    top, total = logits[chosen[0]], 0.0
    for expert in range(job.num_experts):
        if is_taken[expert] or not job.normalise:
            total += math.exp(logits[expert] - top)
    for turn in range(job.per_token):
        shares[turn] = math.exp(logits[chosen[turn]] - top) / total


@Kernel
def _sort_rows(job: RouteJob, item: int, scratch: Any) -> None:
    """A counting sort."""
    starts, rows, next_rows = int32s(job.starts), int32s(job.rows), int32s(address_of(scratch))
    num_rows = job.num_tokens * job.per_token
    for expert in range(job.num_experts + 1):
        starts[expert] = 0
    for choice in range(num_rows):
        starts[rows[choice] + 1] += 1
    int64s(job.counts)[0] += num_rows
    for expert in range(job.num_experts):
        int64s(job.counts)[1] += starts[expert + 1] > 0
        starts[expert + 1] += starts[expert]
        next_rows[expert] = starts[expert]
    for choice in range(num_rows):
        row = next_rows[rows[choice]]
        next_rows[rows[choice]] += 1
        rows[choice], int32s(job.tokens)[row] = row, choice // job.per_token


class MixJob(NamedTuple):
    out: int
    results: int
    addend: int  # 0 for none
    rows: int
    shares: int
    per_token: int
    width: int


def mix_experts(results: Tensor, routing: Routing, addend: Tensor | None) -> Tensor:
    (num_tokens, per_token), width = routing.rows.shape, results.shape[1]
    assert len(results) == num_tokens * per_token and (addend is None or addend.shape == (num_tokens, width))
    out = empty(num_tokens, width)
    operands = (out.data_ptr(), float_address(results), 0 if addend is None else float_address(addend))
    job = MixJob(*operands, routing.rows.data_ptr(), float_address(routing.shares), per_token, width)
    launch_rows(_mix_experts, job, num_tokens, results.numel())
    return out


@Kernel
def _mix_experts(job: MixJob, token: int, scratch: Any) -> None:
    width = job.width
    for i in range(0, width, LANES):
        total = read(floats(job.addend) + (token * width + i), width - i) if job.addend else splat(0)
        for choice in range(token * job.per_token, (token + 1) * job.per_token):
            result = read(floats(job.results) + (int32s(job.rows)[choice] * width + i), width - i)
            total = fma(result, splat(floats(job.shares)[choice]), total)
        write(floats(job.out) + (token * width + i), total, width - i)
