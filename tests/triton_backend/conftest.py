import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]  # Triton is for Linux only


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Each test runs in Triton's interpreter and on a GPU, but one process can do only one of the two."""
    import torch

    interpreting = os.environ.get("TRITON_INTERPRET") == "1"
    if request.param == "cpu" and not interpreting:
        pytest.skip("needs Triton's interpreter: set TRITON_INTERPRET=1")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and torch finds none")
    if request.param == "cuda" and interpreting:
        pytest.skip("needs compiled kernels: unset TRITON_INTERPRET")
    return request.param


@pytest.fixture(scope="session")
def compiled():
    """The builds of a matrix for one card. The compiler needs a process without the interpreter."""

    @cache
    def builds(matrix, arch):
        script = Path(__file__).parents[2] / "scripts" / "compile_kernels.py"
        command = [sys.executable, script, "--matrix", matrix, "--arch", str(arch), "--format", "json"]
        process = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"TRITON_INTERPRET": "0"})
        assert process.stdout, process.stderr
        return json.loads(process.stdout)

    return builds
