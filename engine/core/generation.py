"""A request as its user sees it: what it still wants from the model, what it has produced, and when it stops."""

import math
from time import perf_counter
from typing import Any

import numpy as np
from torch import Tensor

from longwatch.engine.core.request import Request
from longwatch.engine.core.sampler import Sample, SampleSpec
from longwatch.engine.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from longwatch.engine.params import SamplingParams
from longwatch.engine.text.detokenizer import Detokenizer
from longwatch.engine.text.tokenizer import Tokenizer
from longwatch.kernels.sampling import Penalties


class Generation:
    def __init__(
        self,
        request: Request,
        prompt: str | None,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        eos_token_ids: frozenset[int],
    ) -> None:
        self.request, self._prompt, self._params = request, prompt, params
        self._prompt_token_ids = request.token_ids.tolist()
        self._prompt_set = np.unique(request.token_ids[: None if params.repetition_penalty != 1 else 0])
        self._stop_token_ids = frozenset(params.stop_token_ids or ())
        self._eos_token_ids = frozenset() if params.ignore_eos else eos_token_ids
        self._text = self._prompt_text = None
        if tokenizer is not None:
            self._text = Detokenizer(tokenizer, request.token_ids, params.stop or (), params.skip_special_tokens)
            if params.prompt_logprobs is not None:
                self._prompt_text = Detokenizer(tokenizer, [], (), skip_special=False)
                self._prompt_text.add(request.token_ids[0])
        self._token_ids: list[int] = []
        self._logprobs: list[dict[int, Logprob]] | None = None if params.logprobs is None else []
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        if params.prompt_logprobs is not None:
            self._prompt_logprobs, request.max_hit = [None], 0
        self._wanted_logits: dict[int, Tensor] = {}
        self.carried: dict[int, Any] = {}  # the sparse pattern's state, from one chunk to the next
        self.finish_reason: str | None = None
        self._stop_reason: str | int | None = None
        self._error: str | None = None
        self._added_at = perf_counter()
        self._queue_s: float | None = None
        self._first_token_s: float | None = None
        self._total_s: float | None = None

    def record_logits(self, positions: range, rows: Tensor) -> None:
        """Have the logits computed at these ascending prompt positions written to `rows`."""
        self._wanted_logits, self.request.max_hit = dict(zip(positions, rows, strict=True)), positions[0]

    def sample_specs(self, start: int) -> list[SampleSpec]:
        """What is wanted of the chunk that has just been scheduled from `start`."""
        request, specs = self.request, []
        if self._queue_s is None:
            self._queue_s = perf_counter() - self._added_at
        if self._prompt_logprobs is not None:
            first, stop = max(start + 1, len(self._prompt_logprobs)), request.num_computed + 1
            specs = [
                SampleSpec(self._params, p, request.token_ids[p])
                for p in range(first, min(stop, request.num_prompt_tokens))
            ]
        if wanted := self._wanted_logits:
            specs = [
                SampleSpec(self._params, p + 1, 0, wants_logits=True)
                for p in range(start, request.num_computed)
                if p in wanted
            ]
        if request.num_computed == len(request.token_ids):
            specs.append(SampleSpec(self._params, request.num_computed, None, penalties=self._penalties()))
        return specs

    def accept(self, spec: SampleSpec, sample: Sample) -> None:
        if math.isnan(sample.logprob):
            self.fail("The model produced logits that are not finite; with float16, try dtype='bfloat16' or 'float32'.")
        elif sample.logits is not None:
            self._wanted_logits[spec.position - 1].numpy()[:] = sample.logits
        elif spec.known_token is None:
            self._append(sample)
        elif self._prompt_logprobs is not None:
            is_last = spec.position == self.request.num_prompt_tokens - 1
            self._prompt_logprobs.append(_describe(sample, self._prompt_text, is_last))
            if self._prompt_text:
                self._prompt_text.add(sample.token_id)
            self.request.max_hit = spec.position

    def fail(self, reason: str) -> None:
        self._error = reason
        self._finish("error")

    def output(self) -> RequestOutput:
        """A snapshot that later steps leave alone."""
        completion = CompletionOutput(
            self._text.text if self._text else "",
            self._token_ids.copy(),
            None if self._logprobs is None else self._logprobs.copy(),
            self.finish_reason,
            self._stop_reason,
            self._error,
        )
        return RequestOutput(
            self.request.id,
            self._prompt,
            self._prompt_token_ids,
            self._prompt_logprobs,
            [completion],
            self.finish_reason is not None,
            self.request.num_cached_tokens or 0,
            RequestMetrics(self._queue_s, self._first_token_s, self._total_s),
        )

    def _penalties(self) -> Penalties | None:
        params, request = self._params, self.request
        amounts = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
        if amounts == (1, 0, 0) and not params.logit_bias:
            return None
        answer = np.array(request.token_ids[request.num_prompt_tokens :])
        return Penalties(params.logit_bias or {}, *amounts, self._prompt_set, answer)

    def _append(self, sample: Sample) -> None:
        request, token = self.request, sample.token_id
        if self._first_token_s is None:
            self._first_token_s, request.max_hit = perf_counter() - self._added_at, None
        request.token_ids.append(token)
        self._token_ids.append(token)
        is_last = len(request.token_ids) == request.max_length
        if self._logprobs is not None:
            self._logprobs.append(_describe(sample, self._text, is_last))
        if token in self._eos_token_ids:
            self._finish("stop")
        elif token in self._stop_token_ids:
            self._finish("stop", token)
        elif self._text and (stop := self._text.add(token)):
            self._finish("stop", stop)
        elif is_last:
            self._finish("length")

    def _finish(self, reason: str, stop_reason: str | int | None = None) -> None:
        self.finish_reason, self._stop_reason = reason, stop_reason
        self._total_s = perf_counter() - self._added_at
        if self._text:
            self._text.finish()


def _describe(sample: Sample, text: Detokenizer | None, is_last: bool) -> dict[int, Logprob]:
    """Before `text` takes the token."""
    entries = {sample.token_id: (sample.logprob, sample.rank)}
    for rank, (token, logprob) in enumerate(sample.alternatives, 1):
        entries.setdefault(token, (logprob, rank))
    return {
        token: Logprob(*entry, text.preview(token, is_last), text.offset) if text else Logprob(*entry, None)
        for token, entry in entries.items()
    }
