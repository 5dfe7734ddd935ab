"""What the engine returns. Names follow vLLM."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float  # of the model's own distribution, before penalties, temperature, top_k and top_p
    rank: int  # 1 is the likeliest token
    decoded_token: str | None  # what the token adds to the text before it; a skipped special token's name
    text_offset: int = 0  # where that begins, in the answer's or the prompt's text


@dataclass(frozen=True, slots=True)
class CompletionOutput:
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None  # "stop", "length" or "error"; None while running
    stop_reason: str | int | None = None  # the stop string or stop token that ended it
    error: str | None = None  # why, when finish_reason is "error"
    index: int = 0


@dataclass(frozen=True, slots=True)
class RequestMetrics:
    """Seconds since the request was added; None for what has not happened."""

    queue_s: float | None
    first_token_s: float | None
    total_s: float | None


@dataclass(frozen=True, slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    metrics: RequestMetrics


@dataclass(frozen=True)
class EngineStats:
    """Counts and times run from the engine's start."""

    num_blocks: int
    num_free_blocks: int  # free or evictable
    num_host_blocks: int
    num_free_host_blocks: int
    peak_used_blocks: int  # in both tiers. A block that only some layers hold counts as that share of one
    block_bytes: int  # all layers, scales included
    kv_cache_bytes: int  # num_blocks * block_bytes
    num_running: int
    num_waiting: int
    num_preemptions: int
    num_steps: int
    num_computed_tokens: int
    num_cached_tokens: int
    attention_pairs: int  # query-key pairs computed, over all layers and heads; probes are not counted
    causal_pairs: int  # the same, had every tile been dense; a window's pairs count alike in both
    phase_s: Mapping[str, float]
    rank_pids: tuple[int, ...] = ()  # with one rank, the engine has no other process
    rank_device_bytes: int = 0  # the sum of those processes' peaks on their GPUs
    expert_tokens: int = 0  # tokens that the routers sent to an expert, over all layers
    expert_reads: int = 0  # experts that got any token, over all layers and steps: each has its weights read

    @property
    def attention_density(self) -> float:
        return self.attention_pairs / self.causal_pairs if self.causal_pairs else 1.0
