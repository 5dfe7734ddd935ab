"""Which experts a step's tokens go to."""

from typing import NamedTuple

from torch import Tensor


class Routing(NamedTuple):
    """Each of T tokens has a *row* with each of its K experts. Rows are in the order of experts, and then of tokens."""

    starts: Tensor  # int32 [experts + 1]: expert e has the rows from starts[e] up to starts[e + 1]
    tokens: Tensor  # int32 [T * K]: each row's token
    rows: Tensor  # int32 [T, K]: each token's rows, its best expert's first
    shares: Tensor  # float32 [T, K]: what those rows count for in the token's result
