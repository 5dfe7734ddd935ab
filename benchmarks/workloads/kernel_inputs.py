"""Attention inputs with Llama-3-8B's head shapes and a real model's structure. Random ones have no sparsity to find."""

from dataclasses import dataclass

import torch
from torch import Tensor

NUM_HEADS = 32
NUM_KV_HEADS = 8
HEAD_DIM = 128

# What each feature adds to a logit, for a head of average sharpness. Chosen for a density near SmolLM2's on prose.
_NEAR = 19.0  # at distance 0; it falls with the logarithm of the distance
_SINK = 18.0
_COLUMN = 6.0
_NUM_SINKS = 4
_KEYS_PER_COLUMN = 512
_NUM_WAVES = 48
_LONGEST_WAVE = 2.0**21
_PIECE = 2**14  # tokens made at a time, to bound the float32 temporaries


@dataclass(frozen=True)
class Heads:
    q: Tensor  # [queries, H, D]
    k: Tensor  # [keys, G, D]
    v: Tensor


def structured_heads(length: int, queries: range, device: torch.device, dtype: torch.dtype, seed: int = 0) -> Heads:
    """One sequence with sinks, locality, heavy columns and noise, in heads from broad to sharp."""
    random = torch.Generator(device).manual_seed(seed)
    q = torch.empty(len(queries), NUM_HEADS, HEAD_DIM, device=device, dtype=dtype)
    k, v = (torch.empty(length, NUM_KV_HEADS, HEAD_DIM, device=device, dtype=dtype) for _ in range(2))
    sharpness = torch.linspace(0.7, 1.3, NUM_HEADS, device=device)[:, None]
    for piece, positions in zip(q.split(_PIECE), _positions(queries, device), strict=True):
        piece.copy_(_features(positions, NUM_HEADS, random) * sharpness)
    for piece, positions in zip(k.split(_PIECE), _positions(range(length), device), strict=True):
        features = _features(positions, NUM_KV_HEADS, random)
        is_column = torch.rand(features.shape[:2], device=device, generator=random) < 1 / _KEYS_PER_COLUMN
        is_sink = positions[:, None] < _NUM_SINKS
        features[..., :-1] *= ~is_sink[..., None]  # a sink draws the same attention from any distance
        features[..., -1] *= torch.where(is_sink, _SINK, _COLUMN * is_column)
        piece.copy_(features)
    return Heads(q, k, v.normal_(generator=random))


def _positions(positions: range, device: torch.device) -> tuple[Tensor, ...]:
    return torch.arange(positions.start, positions.stop, device=device).split(_PIECE)


def _features(positions: Tensor, num_heads: int, random: torch.Generator) -> Tensor:
    """[T, heads, D]: waves of the position as RoPE makes them, then noise, then a constant that finds heavy keys."""
    device = positions.device
    frequencies = _LONGEST_WAVE ** -torch.linspace(0, 1, _NUM_WAVES, device=device)
    angles = positions[:, None] * frequencies
    waves = torch.cat([angles.cos(), angles.sin()], -1) * (_NEAR / _NUM_WAVES) ** 0.5
    num_noisy = HEAD_DIM - 2 * _NUM_WAVES - 1
    noise = torch.randn(len(positions), num_heads, num_noisy, device=device, generator=random) * num_noisy**-0.25
    features = torch.cat([waves[:, None].expand(-1, num_heads, -1), noise, torch.ones_like(noise[..., :1])], -1)
    return features * HEAD_DIM**0.25  # undoes attention's scale
