"""Finds each head's pattern: of the candidates that cost no more than an A-shape, the one that keeps most attention."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from longwatch.engine import config as settings
from longwatch.engine.core.memory import check_search_fits, check_weights_fit
from longwatch.engine.errors import EngineError
from longwatch.engine.models.model import Model
from longwatch.engine.patterns.sparsity import TOP_BLOCKS, choose_sparsity
from longwatch.engine.phases import PhaseClock
from longwatch.engine.source import ModelSource
from longwatch.kernels.layout import Chunk, Layout, build_layout
from longwatch.kernels.ops import build_index, load_backend
from longwatch.kernels.sparse import HeadPattern, SparseIndex

Layer = dict[str, list[Any]]  # as in a pattern file
_BLOCK_SIZE = 16
_JUDGED_TOKENS = 1024  # at least so many of the prompt's last sparse queries judge the candidates
_CHUNK = 8192


class PatternSearch:
    """Searches layer by layer. Each layer's input comes through the patterns found so far, as it will in use."""

    def __init__(self, source: ModelSource, token_ids: Sequence[int], budget: int, device: str = "auto") -> None:
        sparsity = choose_sparsity("minference", {"columns": 0}, None, source)  # each candidate brings its own budget
        length, model = len(token_ids), source.config
        assert sparsity and length > sparsity.min_length + _JUDGED_TOKENS + sparsity.tile
        self._device = chosen = settings.choose_device(device, "auto")
        backend, dtype = settings.choose_backend("auto", chosen), settings.choose_dtype("auto", model, chosen)
        config = settings.EngineConfig(model, chosen, backend, dtype, "auto", sparsity, _BLOCK_SIZE, length, length)
        self._windows = {layer: group.window for group in config.layer_groups if group.window for layer in group.layers}
        if len(self._windows) == model.num_layers:
            raise EngineError("Patterns are for full layers, and all of this model's have a window: use it as it is.")
        check_weights_fit(config)
        self._backend, self._sparsity, self._budget = load_backend(backend), sparsity, budget
        self._network = Model(source, self._backend, dtype, chosen)
        self._tokens = torch.tensor(token_ids, device=chosen)
        check_search_fits(config)
        self._table = range(-(-length // _BLOCK_SIZE))  # one layer's K and V at a time
        self._kv = config.empty_kv(len(self._table))

    @torch.inference_mode()
    def run(self, found: Sequence[Layer], on_layer: Callable[[list[Layer]], None]) -> list[Layer]:
        """Go on after the layers already `found`, and report all that is known after each new one."""
        layers, positions = list(found), torch.arange(len(self._tokens), device=self._device)

        def attend(number: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
            self._backend.write_kv(k, v, self._kv, positions)
            if number == len(layers):
                layers.append({} if number in self._windows else self._search_layer(q))
                on_layer(layers)
            if number == self._network.config.num_layers - 1:
                return q
            heads, carried = [_pattern(entry) for entry in layers[number].values()], dict[int, Any]()
            chunks = (range(len(q))[start : start + _CHUNK] for start in range(0, len(q), _CHUNK))
            if window := self._windows.get(number):
                layout = replace(self._layout(range(len(q)), range(0)), window=window)
                output, log_sum = self._backend.attention(q, self._kv, layout, self._network.config.attention_scale)
            else:
                outputs, log_sums, _ = zip(*(self._attend(q, chunk, heads, carried) for chunk in chunks), strict=True)
                output, log_sum = torch.cat(outputs), torch.cat(log_sums)
            if sinks is not None:
                self._backend.apply_sinks(output, log_sum, sinks)
            return output

        clock = PhaseClock(use_events=False, has_experts=True)
        clock.start()
        self._network.forward(self._tokens, positions, positions[:0], attend, clock)
        return layers

    def _search_layer(self, q: Tensor) -> Layer:
        stop, num_heads = self._sparsity.positions(len(q)).stop, q.shape[1]
        judged = range(self._sparsity.span(stop - _JUDGED_TOKENS).start, stop)
        scale = self._network.config.attention_scale
        _, whole = self._backend.attention(q[judged.start : stop], self._kv, self._layout(judged, range(0)), scale)
        candidates, masses, costs = list(_candidates(self._budget)), [], []
        for entry in candidates:
            _, kept, index = self._attend(q, judged, [_pattern(entry)] * num_heads, {})
            assert index
            masses.append((kept - whole).exp().mean(0))
            costs.append(index.count_keys().sum(0))
        mass, cost = torch.stack(masses), torch.stack(costs)
        best, choices = mass.masked_fill(cost > cost[0], -1).max(0)
        pairs = zip(choices.tolist(), best.tolist(), strict=True)
        return {str(head): [*candidates[choice], round(score, 4)] for head, (choice, score) in enumerate(pairs)}

    def _attend(
        self, q: Tensor, positions: range, heads: Sequence[HeadPattern], carried: dict[int, Any]
    ) -> tuple[Tensor, Tensor, SparseIndex | None]:
        sparsity, scale = replace(self._sparsity, heads=(tuple(heads),)), self._network.config.attention_scale
        layout, own = self._layout(positions, sparsity.positions(len(q)), carried), q[positions.start : positions.stop]
        index = build_index(self._backend, own, self._kv, layout, scale, sparsity) if layout.sparse.count else None
        return *self._backend.attention(own, self._kv, layout, scale, index), index

    def _layout(self, positions: range, sparse: range, carried: dict[int, Any] | None = None) -> Layout:
        chunk = Chunk(positions, self._table, len(self._tokens), sparse, carried)
        return build_layout([chunk], _BLOCK_SIZE, self._device)


def _candidates(budget: int) -> Iterator[tuple[str, int, int]]:
    """The A-shape that sets the price, then its rivals. A stray diagonal costs whole blocks, so they get few."""
    yield "stream_llm", 64, budget - 64
    for columns in (budget // 32, budget // 4, budget // 2, budget * 3 // 4):
        for share in (2, 4, 8):
            yield "vertical_and_slash", columns, (budget - columns) // share
    if budget >= TOP_BLOCKS * 64:
        yield "block_sparse", TOP_BLOCKS, 1


def _pattern(entry: Sequence[Any]) -> HeadPattern:
    return HeadPattern(entry[0], entry[1], 0 if entry[0] == "block_sparse" else entry[2])
