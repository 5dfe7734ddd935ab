"""Estimates how long a cell takes on two slow cores, to balance shards and to plan a time budget."""

from .suite import Params, Suite

# For a unit of `Suite.cost`: the slowest rates of SmolLM2-135M and of builtin:tiny on 2 vCPUs of an AMD EPYC, Zen 1.
# The suites without a model count their cost in the first.
_REAL_MODEL_S = 4.7e-3
_BUILT_IN_S = 50e-6
# Loading the model, warming up and checking the output.
_REAL_MODEL_OVERHEAD_S = 10
_BUILT_IN_OVERHEAD_S = 2


def estimated_s(suite: Suite, params: Params, num_samples: int) -> float:
    is_built_in = params.get("model", "").startswith("builtin:")
    overhead_s, unit_s = (_BUILT_IN_OVERHEAD_S, _BUILT_IN_S) if is_built_in else (_REAL_MODEL_OVERHEAD_S, _REAL_MODEL_S)
    return overhead_s + num_samples * suite.cost(params) * unit_s
