import os
from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]  # Triton is for Linux only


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
