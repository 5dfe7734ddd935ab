"""The memory and time that a job should take, from the model's shape and a few seconds of measuring."""

from dataclasses import dataclass

from longwatch.benchmarks.needle_tasks import SINGLE, TASKS
from longwatch.benchmarks.workloads.needle.plan import Job

# Where a pattern's density starts to fall, and the power of the length by which it falls: a fixed budget of keys
# gives 1, and a fixed share of the attention mass about a half.
_DENSITY_LAWS = {"sparse": (1_000, 0.5), "adaptive": (1_000, 0.6), "a_shape": (2_200, 1.0), "minference": (14_000, 1.0)}
_PROMPT_BYTES_PER_TOKEN = 200  # a few copies of the prompt as Python lists, its block keys, and the sparse index


@dataclass(frozen=True)
class Trial:
    """A short prefill on the engine of the longest job."""

    num_tokens: int
    seconds: float
    density: float
    decode_s: float  # for one token
    start_s: float  # from the process's start to a loaded model
    flops_per_token: int  # outside attention
    flops_per_pair: int  # of a query and a key, over all layers and heads
    kv_bytes_per_token: int
    max_pool_bytes: int  # of the first tier, beyond which blocks are offloaded
    base_bytes: int  # the libraries, the weights and a step's workspace
    device: str


@dataclass(frozen=True)
class Estimate:
    memory_bytes: int
    offloaded_bytes: int
    seconds: float


def estimate(job: Job, trial: Trial) -> Estimate:
    length, attn_type = job.context_length, job.settings.attn_type

    def flops(start: float, stop: float, density: float) -> float:
        return (stop - start) * trial.flops_per_token + (stop**2 - start**2) / 2 * density * trial.flops_per_pair

    rate = flops(0, trial.num_tokens, trial.density) / trial.seconds
    density, seconds = _density(attn_type, length, trial), trial.start_s
    answer_tokens = TASKS[job.settings.task].answer_tokens / 2
    for depths in job.rounds().values():
        cached = [0.0] + [length if job.settings.together else length * depth / 100 for depth in depths[1:]]
        cached = cached if job.settings.task == SINGLE else [0.0] * len(depths)  # an early needle ends what they share
        seconds += sum(flops(start, length, density) for start in cached) / rate
        # The last tile and the answer are dense.
        seconds += len(depths) * (flops(max(length - 64, 0), length, 1) / rate + trial.decode_s * answer_tokens)
    kv_bytes = job.max_length * trial.kv_bytes_per_token
    pool_bytes = min(kv_bytes, trial.max_pool_bytes)
    memory_bytes = trial.base_bytes + pool_bytes + length * _PROMPT_BYTES_PER_TOKEN
    return Estimate(memory_bytes, kv_bytes - pool_bytes, seconds)


def _density(attn_type: str, length: int, trial: Trial) -> float:
    if attn_type not in _DENSITY_LAWS:
        return 1.0
    start, power = _DENSITY_LAWS[attn_type]
    known_length, known_density = (trial.num_tokens, trial.density) if trial.density < 0.8 else (start, 1.0)
    return min(1.0, known_density * (known_length / length) ** power)
