"""One length of the needle test. Each sample is a cold prefill with the needle at another depth."""

from importlib.util import find_spec
from statistics import fmean

from ..suite import Bench, Params, Reading, Unsupported
from ..suites import NEEDLE_DEPTHS, engine_arguments
from .needle.engine import ask, engine_options, warm_up
from .needle.plan import Job, Question, Reply, Settings
from .needle.prompts import round_prompts
from .rig import new_engine


def measure(params: Params, bench: Bench) -> dict[str, Reading]:
    settings = Settings(params["model"], params["attn_type"], params["kv_cache_dtype"])
    if settings.has_own_needle and find_spec("longwatch.engine.lookup_task") is None:
        raise Unsupported(f"this commit has no {settings.model}")
    questions = [Question(params["context_length"], depth, 0) for depth in NEEDLE_DEPTHS]
    job = Job(settings, questions, params["offload"] == "on")
    llm = new_engine(settings.model, **engine_options(job), **engine_arguments(params))
    prompts = list(round_prompts(job, 0, llm.get_tokenizer()))
    warm_up(llm, job, prompts[0].token_ids)
    replies: list[Reply] = []
    for number in bench.samples():
        llm.reset_prefix_cache()
        prompt = prompts[number % len(prompts)]
        replies.append(ask(llm, prompt.token_ids, prompt.max_tokens))
    # Further samples repeat the questions, and must not weigh one depth more than another.
    firsts = replies[: len(prompts)]
    found = {one.depth_percent: float(one.answer in reply.text) for one, reply in zip(prompts, firsts, strict=True)}
    return {
        "accuracy": Reading([fmean(found.values())]),
        **{f"accuracy_at_depth_{depth}": Reading([value]) for depth, value in found.items()},
        "cold_time_to_first_token": Reading([reply.first_token_s for reply in replies]),
        "peak_memory": Reading([replies[-1].peak_device_bytes or replies[-1].peak_memory_bytes or 0]),
        "density": Reading([fmean(reply.attention_density or 1 for reply in firsts)]),
    }
