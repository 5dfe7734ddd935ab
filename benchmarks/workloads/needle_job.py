"""One length of the needle test. Each sample is a cold prefill with the needle at another depth."""

from importlib.util import find_spec
from statistics import fmean

from ..engine_params import engine_arguments
from ..needle_tasks import SINGLE, score
from ..suite import Bench, Params, Reading, Unsupported
from ..suites import NEEDLE_DEPTHS
from .needle.engine import BLOCK_SIZE, ask, engine_options, warm_up
from .needle.plan import Job, Question, Reply, Settings
from .needle.prompts import round_prompts
from .rig import new_engine


def measure(params: Params, bench: Bench) -> dict[str, Reading]:
    length, seeds = params["context_length"], range(params.get("rounds", 1))
    settings = Settings(params["model"], task=params.get("task", SINGLE))
    settings.check_task(length)
    if settings.has_own_needle and find_spec("longwatch.engine.lookup_task") is None:
        raise Unsupported(f"this commit has no {settings.model}")
    questions = [Question(length, depth, seed) for seed in seeds for depth in NEEDLE_DEPTHS]
    job = Job(settings, questions, params["offload"] == "on" or params.get("kv_cache_cpu", False))
    options = engine_options(job, params.get("block_size", BLOCK_SIZE)) | engine_arguments(params)
    llm = new_engine(settings.model, **options)
    prompts = [prompt for seed in seeds for prompt in round_prompts(job, seed, llm.get_tokenizer())]
    warm_up(llm, job, prompts[0].token_ids)

    def ask_cold(number: int) -> Reply:
        llm.reset_prefix_cache()
        prompt = prompts[number % len(prompts)]
        return ask(llm, prompt.token_ids, prompt.max_tokens)

    timed = [ask_cold(number) for number in bench.samples()]
    # Each question counts once, however many samples there are.
    replies = [timed[number] if number < len(timed) else ask_cold(number) for number in range(len(prompts))]
    scores: dict[float, list[float]] = {}
    for prompt, reply in zip(prompts, replies, strict=True):
        scores.setdefault(prompt.depth_percent, []).append(score(prompt.expected, reply.text))
    return {
        "accuracy": Reading([fmean(map(fmean, scores.values()))]),
        **{f"accuracy_at_depth_{depth}": Reading([fmean(found)]) for depth, found in scores.items()},
        "cold_time_to_first_token": Reading([reply.first_token_s for reply in timed]),
        "peak_memory": Reading([timed[-1].peak_device_bytes or timed[-1].peak_memory_bytes or 0]),
        "density": Reading([fmean(reply.attention_density or 1 for reply in replies)]),
    }
