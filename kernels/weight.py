"""A matrix as a back end keeps it."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Weight:
    data: Tensor  # laid out as the back end that packed it likes
    bias: Tensor | None
    out_features: int
