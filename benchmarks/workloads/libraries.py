"""The libraries under the engine, which all commits share."""

import gc
import os

from ..suite import SettingsError

PACKAGES = ("numba", "numpy", "torch", "transformers", "triton")


def preload(model: str | None = None) -> None:
    """Pay for the slow imports once, ahead of forking. Nothing here may start CUDA or a pool of compute threads."""
    # A library that asks at import whether there is a GPU would otherwise start CUDA, which no fork can then use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    import torch  # noqa: F401
    from numba.core.registry import cpu_target

    # Numba otherwise loads its tables in each process, at the first call of a kernel.
    cpu_target.typing_context.refresh()
    cpu_target.target_context.refresh()
    if model and not model.startswith("builtin:"):
        from transformers import AutoTokenizer, LlamaConfig  # noqa: F401
    # A collection in a cell would otherwise copy the pages of all these objects, at a random moment.
    gc.freeze()


def max_model_length(model: str, quantization: str | None = None, load_format: str = "auto") -> int:
    """Fetches the model if need be. It is called before any cell, so the engine here is the installed one."""
    from longwatch.engine.errors import EngineError
    from longwatch.engine.source import resolve_model

    try:
        return resolve_model(model, quantization, load_format).max_length
    except EngineError as error:
        raise SettingsError(str(error)) from None
