"""The figures behind /metrics. Where vLLM has the same one, the name and meaning are vLLM's, after the prefix."""

import os
from contextlib import suppress
from time import monotonic
from typing import Any

import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from longwatch.server.messages import Ready, StepOutput, TokenOutput
from longwatch.server.request_state import RequestState

_SECONDS = [factor * 10.0**power for power in range(-3, 4) for factor in (1, 2.5, 5)]
_TOKENS = [factor * 10**power for power in range(7) for factor in (1, 2, 5)]


class Metrics:
    def __init__(self, model_name: str) -> None:
        self._registry, self._model_name = CollectorRegistry(), model_name

        def family(kind: Any, name: str, meaning: str, *labels: str, **options: Any) -> Any:
            return kind(f"longwatch_{name}", meaning, ["model_name", *labels], registry=self._registry, **options)

        def add(kind: Any, name: str, meaning: str, **options: Any) -> Any:
            return family(kind, name, meaning, **options).labels(model_name)

        def seconds(name: str, meaning: str) -> Any:
            return add(Histogram, f"{name}_seconds", meaning, buckets=_SECONDS)

        self._num_running = 0
        self._running = add(Gauge, "num_requests_running", "Requests in the engine's batch.")
        self._waiting = add(Gauge, "num_requests_waiting", "Requests that wait to run.")
        self._pool_usage = add(Gauge, "kv_cache_usage_perc", "The share of KV blocks that requests hold, 0 to 1.")
        self._preemptions = add(Counter, "num_preemptions", "Requests that gave up their blocks to older ones.")
        self._cache_queries = add(Counter, "prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self._cache_hits = add(Counter, "prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self._prompt_tokens = add(Counter, "prompt_tokens", "Prompt tokens prefilled, cached ones included.")
        self._generation_tokens = add(Counter, "generation_tokens", "Tokens generated.")
        self._first_token = seconds("time_to_first_token", "From arrival to the first token.")
        self._between_tokens = seconds("inter_token_latency", "From one token to the next.")
        self._end_to_end = seconds("e2e_request_latency", "From arrival to the last token.")
        self._queue_time = seconds("request_queue_time", "Waiting in the engine for a first step.")
        self._prompt_length = add(Histogram, "request_prompt_tokens", "A prompt's length.", buckets=_TOKENS)
        self._answer_length = add(Histogram, "request_generation_tokens", "An answer's length.", buckets=_TOKENS)
        ended = family(Counter, "request_success", "Requests that ended, by reason.", "finished_reason")
        self.finished = {reason: ended.labels(model_name, reason) for reason in ("stop", "length", "abort", "error")}
        self._errors = family(Counter, "http_errors", "Errors sent, also those inside a stream.", "status")
        self.restarts = add(Counter, "worker_restarts", "Workers that were started in place of a lost one.")
        self._worker_up = add(Gauge, "worker_up", "1 while a worker is ready.")
        self._memory = family(Gauge, "resident_memory_bytes", "Resident memory of each process.", "process")

    def observe_engine(self, output: StepOutput) -> None:
        self._num_running = output.num_running
        self._pool_usage.set(output.pool_usage)
        self._preemptions.inc(output.num_new_preemptions)

    def observe_token(self, state: RequestState, token: TokenOutput) -> None:
        """Called before the request takes the token."""
        progress, now = state.progress[token.choice], monotonic()
        prompt_length = state.prompt_lengths[token.choice // state.request.n]
        self._generation_tokens.inc()
        if progress.num_tokens:
            self._between_tokens.observe(now - progress.last_token_at)
        else:
            self._first_token.observe(now - state.arrived_at)
            self._prompt_tokens.inc(prompt_length)
            self._cache_queries.inc(prompt_length)
            self._cache_hits.inc(token.num_cached_tokens)
        if token.finish_reason:
            self.finished[token.finish_reason].inc()
            self._end_to_end.observe(now - state.arrived_at)
            self._queue_time.observe(token.queue_s)
            self._prompt_length.observe(prompt_length)
            self._answer_length.observe(progress.num_tokens + 1)

    def count_error(self, status: int) -> None:
        self._errors.labels(self._model_name, status).inc()

    def render(self, worker: Ready | None, num_unfinished: int) -> bytes:
        self._running.set(self._num_running)
        self._waiting.set(max(num_unfinished - self._num_running, 0))
        self._worker_up.set(worker is not None)
        for name, pids in (("api", [os.getpid()]), ("worker", [worker.pid, *worker.rank_pids] if worker else [])):
            resident_bytes = 0
            with suppress(psutil.Error):
                resident_bytes = sum(psutil.Process(pid).memory_info().rss for pid in pids)
            self._memory.labels(self._model_name, name).set(resident_bytes)
        return generate_latest(self._registry)
