"""What the API process and its worker tell each other. They share a socket pair, so pickles can be trusted."""

import pickle
from dataclasses import dataclass

from longwatch.engine.outputs import Logprob
from longwatch.engine.params import SamplingParams
from longwatch.server.errors import ApiError

HEADER_BYTES = 8
HEARTBEAT_S = 0.5  # an idle worker reports this often


def frame(message: object) -> bytes:
    payload = pickle.dumps(message)
    return len(payload).to_bytes(HEADER_BYTES) + payload


@dataclass(frozen=True)
class Order:
    """One HTTP request's work: `n` answers, or *choices*, to each prompt."""

    id: str
    prompts: list[str] | list[list[int]] | list[list[dict[str, str]]]  # texts, token ids or conversations
    is_chat: bool
    add_generation_prompt: bool
    n: int
    params: SamplingParams
    shorten_to_fit: bool  # the client did not choose `max_tokens`
    body_bytes: int

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def prompt_field(self) -> str:
        return "messages" if self.is_chat else "prompt"


@dataclass(frozen=True)
class Abort:
    order_id: str


@dataclass(frozen=True)
class Ready:
    pid: int
    context_length: int


@dataclass(frozen=True)
class StartFailed:
    reason: str


@dataclass(frozen=True)
class Accepted:
    order_id: str
    prompt_lengths: list[int]


@dataclass(frozen=True)
class Failed:
    order_id: str
    error: ApiError


@dataclass(frozen=True)
class Token:
    order_id: str
    choice: int
    token_id: int
    text: str  # what the answer gained: nothing while a character or a possible stop string is incomplete
    logprobs: dict[int, Logprob] | None
    finish_reason: str | None
    stop_reason: str | int | None
    num_cached_tokens: int
    queue_s: float


@dataclass(frozen=True)
class Report:
    """Sent after every step."""

    events: list[Accepted | Failed | Token]
    num_running: int
    pool_usage: float
    num_new_preemptions: int
