"""The operations that a back end supplies, and the choice of back end. `reference` is their specification."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Protocol, cast

import torch
from torch import Tensor

from longwatch.kernels.indexer import Indexer
from longwatch.kernels.layout import Layout
from longwatch.kernels.paged import PagedKV, Read
from longwatch.kernels.routing import Routing
from longwatch.kernels.sparse import SparseIndex, Sparsity
from longwatch.kernels.weight import Matrix, Weight

BACKENDS = ("cpu", "triton", "reference")


class Graph(Protocol):
    """The kernels that a captured step launched."""

    def replay(self) -> Mapping[str, float]:
        """Run them again. Returns any seconds it timed of "linear", "kv_write", "attention", "experts", "other"."""


class Backend(Protocol):
    """A module of kernels.

    T is the step's tokens, H the query heads, G the KV heads and D the head size. q, k and v may be slices of one
    fused projection: each token's heads are contiguous, but tokens have a stride of their own.
    """

    MAX_CAPTURED_ROWS: int  # the largest decode step that is worth capturing; 0 for a back end that cannot
    MAX_GRAPHS: int  # that are worth keeping
    STEPS_BEFORE_CAPTURE: int  # of each shape, which run eagerly

    def captured_shape(self, num_rows: int, length: int) -> tuple[int, int]:
        """The rows and the context of the captured step that serves a decode step. Spare rows are `NOWHERE`."""

    def capture(
        self, step: Callable[[], Tensor], *, check: bool, changed: Sequence[Tensor], beside: Graph | None
    ) -> tuple[Tensor, Graph | None]:
        """Run `step`, and return its result with a graph whose replays overwrite that result.

        A replay uses the same addresses and sizes, so the caller keeps the inputs alive and changes them in place.
        With `check`, a step that a replay would not repeat faithfully gets no graph. The step has the effect of one
        run on the tensors in `changed`. The graph may share memory with the one `beside` it.
        """

    def step_memory(self) -> AbstractContextManager[None]:
        """Surrounds a step that is not captured. Its kernels may then reuse the memory of results that were dropped."""

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type of the activations of a model that was asked to run in `dtype`."""

    def pack_weight(self, weight: Matrix, bias: Tensor | None, dtype: torch.dtype) -> Weight:
        """Prepare weight [out, in] and bias [out], already on their device, for a model in `dtype`.

        A quantised matrix stays packed. Only the products take one, and multiply by what its `dequantise` gives.
        """

    def embed(self, token_ids: Tensor, weight: Weight) -> Tensor:
        """[T] -> those rows of the weight, [T, in]."""

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        """[T, in] -> [T, out]."""

    def gated_linear(self, x: Tensor, weight: Weight, gate: Callable[[Tensor], Tensor]) -> Tensor:
        """`gate(linear(x, weight))` for one of this back end's gates, which it may fuse into the product."""

    def route(self, logits: Tensor, per_token: int, normalise: bool, counts: Tensor) -> Routing:
        """Send each token to the experts with its highest logits [T, experts]; of equal ones, to the first.

        Its shares are a softmax over all experts, or with `normalise` over the chosen ones. The number of rows, and
        that of the experts that got any, are added to the int64 `counts` [2].
        """

    def grouped_linear(self, x: Tensor, experts: Weight, routing: Routing, *, by_token: bool) -> Tensor:
        """Each row times its expert's weight in a `stack`: [rows, in], or [T, in] if `by_token`, -> [rows, out]."""

    def mix_experts(self, results: Tensor, routing: Routing, addend: Tensor | None) -> Tensor:
        """[rows, N] -> [T, N]: the sum of each token's rows times their shares, plus any addend [T, N]."""

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        """Normalise x, [T, N] or heads [T, H, N], along its last axis into a contiguous result; gain is [N]."""

    def add_rms_norm(self, residual: Tensor, x: Tensor, multiplier: float, gain: Tensor, eps: float) -> Tensor:
        """Add multiplier * x to residual [T, N] in place, and return the normalised sum."""

    def rope(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Rotate the first R of each head of q [T, H, D] and k [T, G, D] in place, pairing i with i + R/2.

        cos and sin are float32 [T, R/2].
        """

    def centre_keys(self, k: Tensor, centre: Tensor) -> None:
        """Subtract the float32 centre [G, D] from k [T, G, D] in place."""

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        """[T, 2N] -> silu(first half) * second half, [T, N]."""

    def gated_gelu(self, gate_up: Tensor) -> Tensor:
        """The same with GELU, in its tanh approximation."""

    def gated_clamped(self, gate_up: Tensor, alpha: float, limit: float) -> Tensor:
        """gpt-oss's: g * sigmoid(alpha * g) * (u + 1), for the halves g, at most `limit`, and u, within +-`limit`."""

    def write_kv(self, k: Tensor, v: Tensor, kv: PagedKV, slots: Tensor) -> None:
        """Store k and v [T, G, D] in their slots, quantised if the cache is."""

    def score_key_blocks(
        self,
        q: Tensor,
        kv: PagedKV,
        layout: Layout,
        scale: float,
        sparsity: Sparsity,
        scores: Tensor,
        *,
        first_block: int = 0,
    ) -> None:
        """Set scores[tile, head, probe, key block - first_block] to the log-sum-exp of scale * q.k over that block.

        Only keys up to the probe's position count; a block with none stays -inf. Blocks outside `layout.keys` are
        left as they are. With key blocks of one key, the scores are the logits.
        """

    def attention(
        self, q: Tensor, kv: PagedKV, layout: Layout, scale: float, index: SparseIndex | None = None
    ) -> tuple[Tensor, Tensor]:
        """Causal attention of q [T, H, D] over the stored keys; sparse tiles see only those of `index`.

        Returns the output [T, H, D] and the float32 log-sum-exp of the scores [T, H], with which results over
        several `layout.keys` merge. A query that sees no key gets 0 and -inf.
        """

    def apply_sinks(self, output: Tensor, log_sum: Tensor, sinks: Tensor) -> None:
        """Scale attention's output in place, as if each softmax had one more logit, its head's of float32 sinks [H]."""


def default_backend(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else "triton"


def load_backend(name: str) -> Backend:
    """Import a back end only when it is wanted: each brings a compiler with it."""
    if name not in BACKENDS:
        raise ValueError(f"Unknown back end {name!r}: choose one of {', '.join(BACKENDS)}.")
    return cast(Backend, import_module(f"longwatch.kernels.{name}"))


def build_index(
    backend: Backend, q: Tensor, kv: PagedKV, layout: Layout, scale: float, sparsity: Sparsity, layer: int = 0
) -> SparseIndex:
    """Choose the keys of the layout's sparse tiles, whose K is already stored."""
    indexer, pairs = Indexer(sparsity, layer, q.shape[1], q.device), q.new_empty(1, dtype=torch.int64)
    return choose_keys(backend, indexer, q, lambda part: [(kv, part)], layout, scale, pairs)


def choose_keys(
    backend: Backend, indexer: Indexer, q: Tensor, read: Read, layout: Layout, scale: float, pairs: Tensor
) -> SparseIndex:
    """The same for keys that `read` yields. The index's query-key pairs are added to the int64 `pairs` [1].

    A back end may have a function of this name, which follows the indexer's rules in kernels of its own.
    """
    if fused := getattr(backend, "choose_keys", None):
        return fused(indexer, q, read, layout, scale, pairs)

    def score(wanted: Layout, probes: Sparsity, scores: Tensor, first_block: int) -> None:
        for kv, part in read(wanted):
            backend.score_key_blocks(q, kv, part, scale, probes, scores, first_block=first_block)

    index = indexer.build(layout, score)
    pairs += index.count_pairs(layout.sparse.max_length)
    return index


def merge_attention(parts: Iterator[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Attention over all keys and its log-sums, from the same over stretches of them."""
    output, log_sum = next(parts)
    # Every query sees a key of its own tile, but maybe none of a given stretch: then both sums can be -inf.
    for part_output, part_log_sum in parts:
        # In float32, its last bit would depend on a value's place in the tensor, and so on the number of heads.
        total = torch.logaddexp(log_sum.double(), part_log_sum.double()).float()
        share = (part_log_sum - total).exp().masked_fill(part_log_sum == -torch.inf, 0)
        output, log_sum = torch.lerp(output.float(), part_output.float(), share[..., None]), total
    return output, log_sum
