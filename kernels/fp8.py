"""The two 8-bit float formats, and how a vector is quantised into them."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

logger = logging.getLogger(__name__)

# Keeps the scale of an all-zero vector a normal float, so that dividing by it is safe on every device.
MIN_SCALE = 2.0**-100
OUTLIER = 8.0  # a key's bias from which e4m3's step, 1, is as large as what tells keys apart
_STEADY_TOKENS = 2**15


@dataclass(frozen=True)
class Fp8Format:
    name: str
    dtype: torch.dtype
    max_value: float


E4M3 = Fp8Format("fp8_e4m3", torch.float8_e4m3fn, 448.0)
E5M2 = Fp8Format("fp8_e5m2", torch.float8_e5m2, 57344.0)
FORMATS = {"fp8": E4M3, E4M3.name: E4M3, E5M2.name: E5M2}


def quantise(vectors: Tensor, fp8: Fp8Format) -> tuple[Tensor, Tensor]:
    """[..., D] -> uint8 codes [..., D] and float32 scales [...]. True division; ties round to even."""
    vectors = vectors.float()
    peaks = vectors.abs().amax(-1)
    # A tensor divisor: on CUDA torch turns division by a Python number into a multiplication.
    scales = (peaks / torch.full_like(peaks, fp8.max_value)).clamp_min(MIN_SCALE)
    scaled = (vectors / scales[..., None]).clamp(-fp8.max_value, fp8.max_value)
    return scaled.to(fp8.dtype).view(torch.uint8), scales


def dequantise(codes: Tensor, scales: Tensor, fp8: Fp8Format) -> Tensor:
    """uint8 codes [..., D] and scales [...] -> float32 [..., D]."""
    return codes.view(fp8.dtype).float() * scales[..., None]


def key_centres(biases: Tensor, frequencies: Tensor, max_length: int) -> list[Tensor | None]:
    """What to subtract from each layer's keys before they are quantised, given their biases [layers, G, D].

    fp8 keeps a few leading bits under any scale, so a channel with a bias of hundreds, as Qwen2 has, keeps nothing
    else. Softmax ignores a vector that all keys share. A bias is one where RoPE, with its `frequencies` [R/2], turns it
    by less than a radian.
    """
    angles = pad(frequencies.repeat(2), (0, biases.shape[2] - 2 * len(frequencies))) * min(max_length, _STEADY_TOKENS)
    centres = biases.float() * ((biases.abs() >= OUTLIER) & (angles < 1))
    if (left := float((biases - centres).abs().max())) >= 4 * OUTLIER:
        logger.warning(
            "This model's keys have a bias of %.0f in a channel that RoPE turns quickly, which fp8 stores poorly. "
            "Compare its answers with those of kv_cache_dtype='auto'.",
            left,
        )
    return [centre if centre.any() else None for centre in centres]
