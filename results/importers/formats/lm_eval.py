"""The `results_*.json` of lm-evaluation-harness, from version 0.4."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from longwatch.results.importers.context import Context, Piece
from longwatch.results.importers.fields import Fields, as_type, dig, get_date, get_flag, get_text
from longwatch.results.importers.load_test import settings
from longwatch.results.importers.source import BrokenFile, Source
from longwatch.results.records import Kind, Measurement, Metric, Params
from longwatch.results.spelling import param_value

NAME = "lm-eval"
_MODEL_KEYS = ("pretrained", "model", "model_name", "path")
# Arguments that say where the model is and how to reach it, which changes no answer and may be secret.
_PLUMBING = re.compile(
    r".*(url|key|secret|password|headers?|cert\w*|_dir)|((auth|hf|access|api)_)?token|tokenizer\w*|tokenized_requests|"
    r"num_concurrent|max_retries|timeout|trust_remote_code|(max_)?batch_size|device(_map)?|gpu_memory_utilization"
)
_LOWER_IS_BETTER = re.compile(r"perplexity|bits_per_byte|brier|^[wt]er$")


def recognises(record: Fields) -> bool:
    return all(isinstance(record.get(name), dict) for name in ("results", "versions", "config"))


def read(records: Iterable[Fields], source: Source, context: Context) -> Iterator[Piece]:
    for record in records:
        date, shared = get_date(record, "date"), _shared_params(record)
        measurements = [one for task in dig(record, "results") for one in _scores(record, task, shared, context)]
        if not measurements:
            raise BrokenFile("it has no score such as `acc,none`; it must come from lm-eval 0.4 or later")
        versions = {name: get_text(record, f"{name}_version", "") for name in ("lm_eval", "transformers")}
        packages = {name: version for name, version in versions.items() if version}
        # Its `git_hash` is that of whichever folder it was started in.
        commit = context.commit("", date)
        yield context.run(NAME, commit, context.machine(), date, started_at=date, packages=packages), measurements


def _scores(record: Fields, task: str, shared: Params, context: Context) -> Iterator[Measurement]:
    shots, version = dig(record, "n-shot").get(task), dig(record, "versions").get(task)
    for key, value in dig(record, "results", task).items():
        name, comma, filter_name = key.partition(",")
        if not comma or name.endswith("_stderr") or value in ("N/A", None):
            continue
        is_higher = get_flag(dig(record, "higher_is_better", task), name, not _LOWER_IS_BETTER.search(name))
        own: dict[str, Any] = {"num_fewshot": shots, "filter": filter_name != "none" and filter_name}
        if name.isdecimal():  # RULER names a score after its length, and gives -1 for one that was not run.
            if value == -1:
                continue
            name, own["context_length"] = "score", param_value(name)
        params, suite = context.params({**shared, **settings(own)}), f"lm_eval.{task}"
        label = "" if version in (None, "N/A") else str(version).removesuffix(".0")
        metric = Metric(f"{suite}.{name}", params, "", Kind.ACCURACY, is_higher, label, suite, name)
        yield Measurement(metric, as_type(value, key, float))


def _shared_params(record: Fields) -> Params:
    config = dig(record, "config")
    arguments = _arguments(config, "model_args")
    model = next(filter(None, map(arguments.get, _MODEL_KEYS)), record.get("model_name"))
    kept = {name: value for name, value in arguments.items() if not (name in _MODEL_KEYS or _PLUMBING.fullmatch(name))}
    prompting = {
        "chat_template": bool(record.get("chat_template")),
        "system_instruction": get_text(record, "system_instruction_sha", "")[:8],
        "gen_kwargs": _arguments(config, "gen_kwargs"),
    }
    own = settings({"model": model, "backend": config.get("model"), "limit": config.get("limit"), **prompting})
    # False and 0 are choices here, since only what the user typed is listed.
    return {**{name: value for name, value in kept.items() if value in (False, 0)}, **settings(kept), **own}


def _arguments(config: Fields, key: str) -> Fields:
    """Earlier versions keep them as they were typed: `pretrained=gpt2,dtype=float32`."""
    if not isinstance(text := config.get(key), str):
        return dig(config, key)
    pairs = (item.partition("=") for item in text.split(","))
    return {name.strip(): _typed(value.strip()) for name, equals, value in pairs if equals}


def _typed(text: str) -> Any:
    if re.fullmatch(r"\d+\.\d+", text):
        return float(text)
    return {"true": True, "false": False, "none": None}.get(text.lower(), param_value(text))
