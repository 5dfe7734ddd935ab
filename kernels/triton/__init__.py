"""The back end for CUDA devices. `ops.Backend` documents each function, and docs/gpu.md the design.

Each kernel's launcher also takes a `card`, to run with another architecture's settings or to compile without a device.
"""

from longwatch.kernels.reference import activation_dtype, embed, linear, pack_weight
from longwatch.kernels.triton.pointwise import add_rms_norm, gated_silu, rms_norm, rope
from longwatch.kernels.triton.score import score_key_blocks
from longwatch.kernels.triton.step import attention
from longwatch.kernels.triton.write import write_kv

__all__ = [
    "activation_dtype",
    "add_rms_norm",
    "attention",
    "embed",
    "gated_silu",
    "linear",
    "pack_weight",
    "rms_norm",
    "rope",
    "score_key_blocks",
    "write_kv",
]
