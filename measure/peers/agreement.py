"""The prompts that all engines get, the check that a peer computes the same model as we do, and distances from it."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch.nn import functional

from longwatch import LLM, SamplingParams
from longwatch.benchmarks.prose import prose
from longwatch.engine.errors import EngineError
from longwatch.engine.source import ModelSource
from longwatch.measure.peers.cases import Load
from longwatch.measure.peers.setup import Prompts
from longwatch.measure.peers.worker import PeerFailure

# In nats, on average over our likeliest tokens. 8-bit keys stay well within it; a misplaced weight is off by several.
TOLERANCE, TOLERANCE_4_BITS = 0.25, 1.0
_KL_POSITIONS = 500
_NUM_TOKENS, _NUM_LIKELIEST, _NUM_SEQUENCES = 64, 20, 2


class Reference:
    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self._llm = llm = LLM(source.name, device="cpu", verbose=False)
        try:
            self._tokens = list(llm.get_tokenizer().encode(prose()))
        except EngineError:  # a checkpoint without a tokenizer
            self._tokens = [byte % source.config.vocab_size for byte in prose().encode()]
        params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=_NUM_LIKELIEST)
        self._prompts = self.prompts(_NUM_SEQUENCES, _NUM_TOKENS)
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in self._prompts], params, use_tqdm=False)
        self._answers = [output.outputs[0] for output in outputs]
        self._dense_log_probs = cache(self._log_probs)

    def prompts(self, count: int, length: int) -> Prompts:
        """Consecutive stretches of English prose."""
        return [self._tokens[number * length : (number + 1) * length] for number in range(count)]

    def check(
        self, name: str, peer_logits: Callable[[Prompts, list[int]], np.ndarray], load: Load, tolerance: float
    ) -> float:
        """The peer's largest error after a prefill and after a decode step. Raises if it is past the tolerance."""
        answers = self._answers[: load.batch_size]
        logits = peer_logits(self._prompts[: len(answers)], [answer.token_ids[0] for answer in answers])
        errors = [
            np.mean([abs(theirs[token] - entry.logprob) for token, entry in ours.items()])
            for answer, steps in zip(answers, torch.from_numpy(logits).log_softmax(-1).numpy(), strict=True)
            for ours, theirs in zip(answer.logprobs or (), steps, strict=True)
        ]
        if not (error := float(np.max(errors))) <= tolerance:
            raise PeerFailure(f"{name} is {error:.2f} nats from our log-probabilities, so it runs another model")
        return error

    def kl(self, logits_at: Callable[[list[int], range], np.ndarray], length: int) -> float:
        """The mean KL from our dense float32, in nats, at positions spread over the second half of the prompt."""
        positions = range(length // 2, length, max(length // 2 // _KL_POSITIONS, 1))
        theirs = torch.from_numpy(logits_at(list(self.prompts(1, length)[0]), positions)).log_softmax(-1)
        ours = self._dense_log_probs(length, positions)
        return float(functional.kl_div(theirs, ours, reduction="batchmean", log_target=True))

    def _log_probs(self, length: int, positions: range) -> torch.Tensor:
        return self._llm.logits({"prompt_token_ids": self.prompts(1, length)[0]}, positions).log_softmax(-1)
