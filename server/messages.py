"""What the API process and its worker tell each other. They share a socket pair, so pickles can be trusted."""

import pickle
from typing import Any

from msgspec import Struct

from longwatch.engine.outputs import Logprob
from longwatch.engine.params import SamplingParams
from longwatch.server.errors import ApiError
from longwatch.server.limits import MAX_PLACES, token_bytes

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
    template_variables: dict[str, Any]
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
    echo: bool
    is_prompt_only: bool

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def num_places(self) -> int:
        """In the queue."""
        return min(self.num_choices, MAX_PLACES)

    def echo_bytes(self, num_prompt_tokens: int) -> int:
        """About what the prompts' log-probabilities take until the request ends."""
        count = self.params.prompt_logprobs
        return 0 if count is None else self.n * num_prompt_tokens * token_bytes(count)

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


class Echo(Struct, frozen=True):
    """A prompt, to be sent before its answer. With log-probabilities, the lists have its tokens from the second on."""

    text: str
    first_token: str = ""  # which has no log-probability
    token_ids: list[int] = []
    logprobs: list[dict[int, Logprob]] = []
    lead: int = 0  # characters that the tokens have before the text, such as a start token's name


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
    echo: Echo | None = None  # with a choice's first token


class StepOutput(Struct, frozen=True):
    """Sent after every step."""

    events: list[Accepted | Failed | TokenOutput]
    num_running: int
    pool_usage: float
    num_new_preemptions: int
