"""Counts what steps would ask of a GPU, at Llama-3-8B's shape. The engine runs on `meta`, so nothing is computed."""

from importlib.util import find_spec
from typing import Any

from longwatch import SamplingParams
from longwatch.kernels.ops import load_backend

from ..engine_params import engine_arguments
from ..suite import Bench, Params, Reading, Unsupported, WrongOutput
from ..suites import STEP_COUNTS
from .llama_shape import model_folder
from .rig import new_engine

_DECODE_STEPS = 6  # before the one that counts, so that its graph exists


def measure(params: Params, bench: Bench) -> dict[str, Reading]:
    if find_spec("triton") is None:
        raise Unsupported("Triton is not installed")
    length, batch_size = params["context_length"], params["batch_size"]
    max_length = length + batch_size * (length // 4096 + 1) + _DECODE_STEPS + 2  # early requests decode meanwhile
    pool = {"num_kv_blocks": batch_size * (max_length // 16 + 1), "max_num_seqs": batch_size}
    settings = {"device": "meta", "load_format": "dummy", "enable_prefix_caching": False, "verbose": False}
    with model_folder() as folder:
        llm = new_engine(
            folder, max_model_len=max_length, extend_context=True, **pool, **settings, **engine_arguments(params)
        )
    sampling = SamplingParams(temperature=0, max_tokens=max_length - length, ignore_eos=True)
    for number in range(batch_size):
        llm.add_request(str(number), {"prompt_token_ids": [1] * length}, sampling)

    def step() -> tuple[Any, int]:
        with load_backend("triton").Counter() as counter:  # type: ignore[attr-defined]
            outputs = [output.outputs[0] for output in llm.step()]
            llm.stats()
        if errors := [output.error for output in outputs if output.error]:
            raise WrongOutput(f"a request ended with an error: {errors[0]}")
        return counter, len(outputs)

    prefill = [step()]
    while prefill[-1][1] < batch_size:
        prefill.append(step())
    decode = [step() for _ in range(_DECODE_STEPS + 1)][-1:]
    for _ in bench.samples():  # the counts are exact, but a commit that is measured beside this one waits for its turns
        pass
    return {
        f"{kind}_{name}": Reading([max(getattr(counter, name) for counter, _ in steps)])
        for kind, steps in (("prefill", prefill), ("decode", decode))
        for name in STEP_COUNTS
    }
