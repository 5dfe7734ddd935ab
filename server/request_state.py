"""A request as the API process follows it."""

import asyncio
from dataclasses import dataclass
from time import monotonic

from longwatch.server.errors import ApiError
from longwatch.server.limits import token_bytes
from longwatch.server.messages import CompletionRequest, TokenOutput


@dataclass(slots=True)
class Progress:
    """Of one choice."""

    num_tokens: int = 0
    last_token_at: float = 0.0


class RequestState:
    def __init__(self, request: CompletionRequest, arrived_at: float) -> None:
        self.request, self.arrived_at = request, arrived_at
        self.prompt_lengths: list[int] = []  # known once the engine has accepted the request
        self.progress = [Progress() for _ in range(request.num_choices)]
        self.num_unfinished = request.num_choices
        self.answer_bytes = 0
        self._news: asyncio.Queue[TokenOutput | ApiError | None] = asyncio.Queue()

    @property
    def num_unread(self) -> int:
        return self._news.qsize()

    def accept(self, prompt_lengths: list[int]) -> int:
        """Returns about the bytes that the echo will take."""
        self.prompt_lengths, self.answer_bytes = prompt_lengths, self.request.echo_bytes(sum(prompt_lengths))
        self._news.put_nowait(None)
        return self.answer_bytes

    def add(self, token: TokenOutput) -> int:
        """Returns about the bytes that the answer has grown by."""
        progress = self.progress[token.choice]
        progress.num_tokens += 1
        progress.last_token_at = monotonic()
        self.num_unfinished -= token.finish_reason is not None
        self._news.put_nowait(token)
        self.answer_bytes += (num_bytes := token_bytes(self.request.params.logprobs))
        return num_bytes

    def fail(self, error: ApiError) -> None:
        self.num_unfinished = 0
        self._news.put_nowait(error)

    async def next(self) -> TokenOutput | None:
        """First None, for the acceptance, and then the tokens. Raises where the request failed."""
        news = await self._news.get()
        if isinstance(news, ApiError):
            raise ApiError(*news.args)  # a copy: one error may end many requests, and would collect their tracebacks
        return news
