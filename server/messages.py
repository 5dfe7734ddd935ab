"""What the API process and its worker tell each other. They share a socket pair, so pickles can be trusted."""

import pickle

from msgspec import Struct

from longwatch.engine.outputs import Logprob
from longwatch.engine.params import SamplingParams
from longwatch.server.errors import ApiError
from longwatch.server.limits import MAX_PLACES

HEADER_BYTES = 8
HEARTBEAT_S = 0.5  # an idle worker reports this often


def frame(message: object) -> bytes:
    payload = pickle.dumps(message)
    return len(payload).to_bytes(HEADER_BYTES) + payload


class StreamOptions(Struct, frozen=True, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class CompletionRequest(Struct, frozen=True):
    """One HTTP request's work: `n` answers, or *choices*, to each prompt."""

    id: str
    prompts: list[str] | list[list[int]] | list[list[dict[str, str]]]  # texts, token ids or conversations
    is_chat: bool
    add_generation_prompt: bool
    n: int
    params: SamplingParams
    given: frozenset[str]  # the names of the params that the client chose; the model's defaults replace the others
    most_tokens: int  # that a choice may have, for the memory that the answer takes
    body_bytes: int
    # How the response is written.
    model_name: str
    stream: bool
    stream_options: StreamOptions
    return_token_ids: bool

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def num_places(self) -> int:
        """In the queue."""
        return min(self.num_choices, MAX_PLACES)

    @property
    def prompt_field(self) -> str:
        return "messages" if self.is_chat else "prompt"


class Abort(Struct, frozen=True):
    request_id: str


class Ready(Struct, frozen=True):
    pid: int
    context_length: int
    rank_pids: tuple[int, ...] = ()


class StartFailed(Struct, frozen=True):
    reason: str


class Accepted(Struct, frozen=True):
    request_id: str
    prompt_lengths: list[int]


class Failed(Struct, frozen=True):
    request_id: str
    error: ApiError


class TokenOutput(Struct, frozen=True):
    request_id: str
    choice: int
    token_id: int
    text: str  # what the answer gained: nothing while a character or a possible stop string is incomplete
    logprobs: dict[int, Logprob] | None
    finish_reason: str | None
    stop_reason: str | int | None
    num_cached_tokens: int
    queue_s: float


class StepOutput(Struct, frozen=True):
    """Sent after every step."""

    events: list[Accepted | Failed | TokenOutput]
    num_running: int
    pool_usage: float
    num_new_preemptions: int
