"""Checks what the user asked for, and turns it into jobs. All that can be refused without torch is refused here."""

import math
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from longwatch.benchmarks.engine_params import ATTN_TYPES, KV_CACHE_DTYPES
from longwatch.benchmarks.job_range import job_range
from longwatch.benchmarks.needle_tasks import CITIES, SINGLE, TASKS
from longwatch.benchmarks.suite import SettingsError
from longwatch.benchmarks.workloads.needle.plan import LOOKUP_MODEL, Job, Question, Settings
from longwatch.measure.load.answer import parse_json
from longwatch.measure.needle.haystack_file import read_haystack
from longwatch.measure.needle.records import LATER_SETTINGS, digest

_DEFAULT_MAX_LENGTH = 100_000
_MAX_QUESTIONS = 10_000
_ENDPOINT_MARGIN = 32  # where counting is costly one prompt a round is fitted, and the others may be a little longer
_ENGINE_FLAGS = {
    name: f"--{name}"
    for name in (
        "attn_type",
        "kv_cache_dtype",
        "kv_cache_cpu",
        "pattern_path",
        "sparse_config",
        "device",
        "quantization",
        "tensor_parallel_size",
    )
} | {"chunk_size": "--max_num_batched_tokens"}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of `longwatch needle`, as typed."""

    model: str | None = None
    task: str = SINGLE
    min_length: int = 1000
    max_length: int | None = None
    num_lengths: int = 15
    num_depths: int = 10
    context_lengths: str | None = None
    depth_percents: str | None = None
    rounds: int = 3
    jobs: str | None = None
    together: bool = False
    haystack_file: Path | None = None
    attn_type: str = "dense"
    kv_cache_dtype: str = "auto"
    quantization: str | None = None
    kv_cache_cpu: bool = False
    pattern_path: Path | None = None
    sparse_config: str | None = None
    device: str = "auto"
    tensor_parallel_size: int = 1
    chunk_size: int | None = None
    extend_context: bool = False
    max_tokens: int | None = None
    url: str | None = None
    output_path: Path = Path("needle")
    run_name: str | None = None
    commit: str | None = None
    project: str | None = None
    machine: str | None = None
    db: str | None = None


def plan_jobs(options: Options, served_length: int | None = None) -> list[Job]:
    """One job for each length of the chosen range. `served_length` is an endpoint's limit, where it tells one."""
    if options.model is None or not (options.model or options.url):
        raise SettingsError("Name a model with --model_name, such as builtin:lookup, or a server with --url.")
    for flag, value, choices in (
        ("--task", options.task, TASKS),
        ("--attn_type", options.attn_type, ATTN_TYPES),
        ("--kv_cache_dtype", options.kv_cache_dtype, KV_CACHE_DTYPES),
    ):
        if value not in choices:
            raise SettingsError(f"{flag} is {value!r}: choose one of {', '.join(choices)}.")
    if options.model == LOOKUP_MODEL and (options.together or options.haystack_file or options.max_tokens):
        raise SettingsError(
            f"{LOOKUP_MODEL} has a needle of its own: leave out --together, --haystack-file and --max-tokens."
        )
    if options.together and options.task != SINGLE:
        raise SettingsError(f"--together is for the task {SINGLE}, and {options.task} plants its own: leave it out.")
    if options.haystack_file and TASKS[options.task].has_own_haystack:
        raise SettingsError(f"The task {options.task} makes its own text: leave out --haystack-file.")
    depths = _depths(options)
    if options.together and len(depths) > len(CITIES):
        raise SettingsError(f"--together plants at most {len(CITIES)} needles, not {len(depths)}: lower --depths.")
    text = read_haystack(options.haystack_file) if options.haystack_file else None
    folder = os.path.expanduser(options.model)
    settings = Settings(
        # However it was typed, one folder is one model.
        model=os.path.realpath(folder) if os.path.isdir(folder) and not options.url else options.model,
        attn_type=options.attn_type,
        kv_cache_dtype="fp8" if options.kv_cache_dtype == "fp8_e4m3" else options.kv_cache_dtype,
        sparse_config=_sparse_config(options.sparse_config),
        pattern=_pattern_digest(options.pattern_path),
        haystack=digest(text) if text else "",
        together=depths if options.together else (),
        device=options.device,
        chunk_size=options.chunk_size,
        url=options.url or "",
        max_tokens=options.max_tokens,
        quantization=options.quantization,
        task=options.task,
    )
    limit = (served_length or math.inf) - _ENDPOINT_MARGIN if options.url else _own_length(settings)
    limit -= settings.answer_tokens
    lengths = _lengths(options, limit)
    settings.check_task(lengths[0])
    lengths = sorted(set(lengths if options.jobs is None else lengths[job_range(options.jobs, lengths)]))
    if max(lengths) > limit and not options.extend_context:
        raise SettingsError(
            f"{options.model} takes prompts of up to {limit:,} tokens beside the answer, not {max(lengths):,}:"
            " lower --max_length, narrow --jobs, or pass --extend-context to go past the model's own length."
        )
    if len(lengths) * len(depths) * options.rounds > _MAX_QUESTIONS:
        raise SettingsError(f"That is over {_MAX_QUESTIONS:,} questions: lower --lengths, --depths or --rounds.")
    pattern_path = str(options.pattern_path) if options.pattern_path else None
    return [
        Job(
            settings,
            [Question(length, depth, seed) for seed in range(options.rounds) for depth in depths],
            options.kv_cache_cpu,
            length > limit,
            pattern_path,
            text,
            options.tensor_parallel_size,
        )
        for length in lengths
    ]


def refuse_engine_flags(options: Options) -> None:
    """An endpoint has its own settings, and results must not be labelled with others."""
    if given := [flag for name, flag in _ENGINE_FLAGS.items() if getattr(options, name) != getattr(Options, name)]:
        raise SettingsError(f"{given[0]} sets up our engine, and --url measures a server as it is: leave one out.")


def default_run_name(job: Job, commit: str, edits: str) -> str:
    """Other settings, another commit or other edits give another name and so a fresh run."""
    settings = job.settings
    # Runs from before there was such a setting keep their names.
    fields = {name: value for name, value in asdict(settings).items() if (name, value) not in LATER_SETTINGS.items()}
    words = [
        re.split(r"[/:]", settings.model.rstrip("/"))[-1][:60],
        "" if settings.task == SINGLE else settings.task,
        "endpoint" if settings.url else settings.attn_type,
        "" if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype,
        settings.quantization,
        "together" if settings.together else "",
        f"{job.tensor_parallel_size}ranks" if job.tensor_parallel_size > 1 else "",
        digest([fields, job.kv_cache_cpu, commit + edits])[:6],
    ]
    return re.sub(r"[^\w.-]", "_", "-".join(filter(None, words))).lstrip(".-")


def _own_length(settings: Settings) -> int:
    from longwatch.engine.source import resolve_model

    return resolve_model(settings.model, settings.quantization).max_length


def _lengths(options: Options, limit: float) -> list[int]:
    if options.context_lengths is not None:
        numbers = _numbers(options.context_lengths, "--context-lengths", "4000,16000")
        if any(isinstance(number, float) for number in numbers):
            raise SettingsError(f"--context-lengths takes whole numbers, not {options.context_lengths!r}.")
        return sorted(map(int, numbers))
    longest = options.max_length or max(int(min(_DEFAULT_MAX_LENGTH, limit)), options.min_length)
    if longest < options.min_length:
        raise SettingsError(f"--max_length {longest:,} is below --min_length {options.min_length:,}: raise it.")
    return _evenly_spaced(options.min_length, longest, options.num_lengths)


def _depths(options: Options) -> list[float]:
    if options.depth_percents is None:
        return list(dict.fromkeys(_evenly_spaced(0, 100, options.num_depths)))
    depths = sorted(set(_numbers(options.depth_percents, "--depth-percents", "10,50,90")))
    if depths[-1] > 100:
        raise SettingsError(f"--depth-percents go from 0 to 100, and {depths[-1]:g} is past that.")
    return depths


def _evenly_spaced(first: int, last: int, count: int) -> list[int]:
    """Rounded, and with both ends, as MInference spaces its lengths and depths."""
    step = (last - first) / max(count - 1, 1)
    return [round(first + number * step) for number in range(count)]


def _numbers(text: str, flag: str, example: str) -> list[float]:
    parts = [part.strip() for part in text.split(",")]
    # A leading zero is refused so that "1,000" is never read as 1 and 0.
    if not all(re.fullmatch(r"(0|[1-9][0-9]{0,9})(\.[0-9]{1,6})?", part) for part in parts):
        raise SettingsError(f"{flag} takes plain numbers between commas, such as {example}, not {text!r}.")
    return [int(number) if number.is_integer() else number for number in map(float, parts)]


def _sparse_config(text: str | None) -> dict[str, Any]:
    if not isinstance(config := parse_json(text or "{}"), dict):
        raise SettingsError(f"""--sparse-config takes a JSON object, such as '{{"mass": 0.9}}', not {text!r}.""")
    return dict(sorted(config.items()))


def _pattern_digest(path: Path | None) -> str:
    try:
        return digest(path.read_bytes()) if path else ""
    except OSError as error:
        raise SettingsError(f"Cannot read the pattern file {path}: {error.strerror}.") from None
