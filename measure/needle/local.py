"""Runs a job, or the trial before it, on our engine in a child process. Only the child imports torch."""

import logging
from collections.abc import Callable
from functools import partial
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from longwatch.benchmarks.suite import SettingsError
from longwatch.benchmarks.workloads.needle.plan import Job, Question
from longwatch.benchmarks.workloads.needle.prompts import round_prompts
from longwatch.engine.errors import EngineError
from longwatch.measure.needle.estimate import Trial
from longwatch.measure.needle.records import Record, make_record
from longwatch.process import Child, ChildFailed


class JobFailed(Exception):
    """The first line of the message is the cause. The rest, if any, is the end of what the job's process printed."""


def measure_in_child(job: Job, keep: Callable[[Record], None]) -> None:
    _in_child(partial(measure, job), keep)


def trial_in_child(job: Job, shortest_length: int) -> Trial:
    """The engine's warnings are shown here, since the jobs' own output is not."""
    messages: list[Any] = []
    _in_child(partial(_trial, job, shortest_length), messages.append)
    for record in messages[:-1]:
        logging.getLogger(record.name).handle(record)
    return messages[-1]


def measure(job: Job, keep: Callable[[Record], None]) -> None:
    from longwatch import LLM
    from longwatch.benchmarks.workloads.needle.engine import ask, engine_options, warm_up

    llm, is_warm = LLM(job.settings.model, **engine_options(job)), False
    for seed in job.rounds():
        prefill = None
        for prompt in round_prompts(job, seed, llm.get_tokenizer()):
            if not is_warm:
                warm_up(llm, job, prompt.token_ids)
                is_warm = True
            if prefill is None:
                llm.reset_prefix_cache()
            reply = ask(llm, prompt.token_ids, prompt.max_tokens)
            prefill = prefill or reply
            question = Question(job.context_length, prompt.depth_percent, seed)
            keep(make_record(job, question, prompt, reply, prefill))


def _trial(job: Job, shortest_length: int, keep: Callable[[Any], None]) -> None:
    from longwatch.measure.needle.trial import run_trial

    records: SimpleQueue[logging.LogRecord] = SimpleQueue()
    logging.getLogger("longwatch").addHandler(QueueHandler(records))
    trial = run_trial(job, shortest_length)
    while not records.empty():
        keep(records.get())
    keep(trial)


def _in_child(work: Callable[..., None], keep: Callable[[Any], None]) -> None:
    """`work(keep)`, of which only `keep` runs in this process."""
    try:
        with Child(partial(_serve, work)) as child:
            while (message := child.receive()) is not None:
                if isinstance(message, Exception):
                    raise message
                keep(message)
    except ChildFailed as failure:
        raise JobFailed(f"{failure.summary}\n{failure.output}".strip()) from None


def _serve(work: Callable[..., None], pipe: Connection) -> None:
    try:
        work(pipe.send)
    except (EngineError, SettingsError) as refusal:
        pipe.send(refusal)
    pipe.send(None)
