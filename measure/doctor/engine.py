"""Checks that the engine loads, and that it can keep its compiled kernels."""

import os
import shutil
import sysconfig
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from longwatch.measure.doctor.finding import Finding, problem, warning
from longwatch.process import ChildFailed, call


def check_engine() -> Iterator[Finding]:
    if find_spec("torch") is None:
        yield warning("engine", "torch is not installed, which only Longwatch's own engine needs", "pip install torch")
        return
    try:
        version, num_threads, gpu, cache = call(_describe_engine)  # a broken torch can crash on import
    except ChildFailed as error:
        yield problem("engine", f"it cannot be loaded: {error.summary}", "install torch and numba again")
        return
    yield Finding("engine", f"torch {version} on {gpu or f'the CPU, with {num_threads} threads'}")
    if gpu is None and shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        yield warning("engine", "there is an NVIDIA driver, and torch sees no GPU", "install a CUDA build of torch")
    if gpu is not None:
        yield check_triton()
    yield _check_kernel_cache(cache)


def check_triton() -> Finding:
    """Triton builds a small C extension before its first launch."""
    if find_spec("triton") is None:
        return warning("triton", "it is not installed, so the engine cannot use the GPU", "pip install triton")
    compiler = shutil.which(os.environ["CC"]) if "CC" in os.environ else shutil.which("gcc") or shutil.which("clang")
    if compiler is None:
        return warning("triton", "it finds no C compiler, so no GPU kernel can start", "install gcc, or name one in CC")
    if not (header := Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")).is_file():
        fix = f"install Python's headers, such as the package python{sysconfig.get_python_version()}-dev"
        return warning("triton", f"{header} is missing, so no GPU kernel can start", fix)
    return Finding("triton", f"it builds its launchers with {compiler}")


def _describe_engine() -> tuple[str, int, str | None, Path]:
    import torch

    from longwatch.kernels.cpu.compiled_cache import cache_folder

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    return str(torch.__version__), torch.get_num_threads(), gpu, cache_folder()


def _check_kernel_cache(folder: Path) -> Finding:
    nearest = next(one for one in (folder, *folder.absolute().parents) if os.path.exists(one))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        detail = f"{nearest} is not a writable folder, so each cell compiles the kernels, which counts in its memory"
        return warning("kernels", detail, "set LONGWATCH_CACHE to a writable folder")
    if any(folder.glob("*.nbc")):
        return Finding("kernels", f"compiled, in {folder}")
    return Finding("kernels", f"not compiled yet; the first run does that once, into {folder}")
