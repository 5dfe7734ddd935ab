"""A request's settings."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from longwatch.engine.checks import check_flag, check_int, check_number, check_optional_int
from longwatch.engine.errors import EngineError

logger = logging.getLogger(__name__)
# What vLLM reads from a model's generation_config.json, with the values that ask for nothing.
_MODEL_DEFAULTS = {
    "temperature": 1,
    "top_p": 1,
    "top_k": 0,
    "max_new_tokens": None,
    "min_p": 0,
    "repetition_penalty": 1,
}


@dataclass(kw_only=True)
class SamplingParams:
    """Names and defaults are vLLM's. Like vLLM's it may be edited; a request keeps the copy that it arrived with."""

    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1 keeps every token
    min_p: float = 0.0  # as a share of the likeliest token's probability
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None  # by token id; cut to -100..100
    seed: int | None = None
    max_tokens: int | None = 16  # None: as many as fit
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many alternatives to report beside each token
    prompt_logprobs: int | None = None

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature)
        if check_number("top_p", self.top_p, 0, 1) == 0:
            raise EngineError("top_p must be above 0; for greedy decoding set temperature=0.")
        check_int("top_k", self.top_k, -1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        if check_number("repetition_penalty", self.repetition_penalty) == 0:
            raise EngineError("repetition_penalty must be above 0; 1 asks for none.")
        if not isinstance(self.logit_bias, Mapping | None):
            raise EngineError(f"logit_bias must be a dict from token ids to numbers, not {self.logit_bias!r}.")
        self.logit_bias = dict(map(_checked_bias, self.logit_bias.items())) if self.logit_bias else None
        if abs(check_optional_int("seed", self.seed, None) or 0) >= 2**64:
            raise EngineError("seed must fit in 64 bits.")
        check_flag("ignore_eos", self.ignore_eos)
        check_flag("skip_special_tokens", self.skip_special_tokens)
        check_optional_int("max_tokens", self.max_tokens)
        check_optional_int("logprobs", self.logprobs, 0)
        check_optional_int("prompt_logprobs", self.prompt_logprobs, 0)
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        if not isinstance(stop, list | tuple | set) or not all(isinstance(text, str) and text for text in stop):
            raise EngineError(f"stop must be a non-empty string or a list of them, not {self.stop!r}.")
        self.stop = list(stop)
        if not isinstance(self.stop_token_ids, list | tuple | set | range | None):
            raise EngineError(f"stop_token_ids must be a list of token ids, not {self.stop_token_ids!r}.")
        self.stop_token_ids = [check_int("Each of stop_token_ids", token, 0) for token in self.stop_token_ids or ()]

    def check_vocabulary(self, vocab_size: int) -> None:
        if max(self.logprobs or 0, self.prompt_logprobs or 0) > vocab_size:
            raise EngineError(f"logprobs and prompt_logprobs can be at most the vocabulary's size, {vocab_size:,}.")
        if (token := max(self.logit_bias or [0])) >= vocab_size:
            raise EngineError(f"logit_bias has the token id {token}, outside the vocabulary's 0 to {vocab_size - 1}.")


def _checked_bias(item: tuple[Any, Any]) -> tuple[int, float]:
    bias = check_number("Each value of logit_bias", item[1], float("-inf"))
    return check_int("Each token id of logit_bias", item[0], 0), min(max(bias, -100.0), 100.0)


def usable_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """Those that `SamplingParams` takes, by its names. The log says which are used and which are not."""
    defaults: dict[str, Any] = {}
    for key, neutral in _MODEL_DEFAULTS.items():
        if (value := generation_config.get(key)) not in (None, neutral):
            try:
                SamplingParams(**(field := {key.replace("_new", ""): value}))
                defaults |= field
            except EngineError:
                logger.warning(
                    "The %s of %.40r in generation_config.json is not supported, and is ignored.", key, value
                )
    if defaults:
        listed = ", ".join(f"{name}={value}" for name, value in defaults.items())
        logger.warning("The sampling defaults are the model's: %s. generation_config='vllm' ignores them.", listed)
    return defaults
