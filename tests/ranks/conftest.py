import pickle
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

sys.path += [str(Path(__file__).parents[1] / name) for name in ("engine", "server")]

from engine_cases import engine, write_checkpoint

from longwatch.engine.core import executor
from longwatch.process import Child


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """4 query and 2 KV heads, so that three ranks are more than the KV heads."""
    return write_checkpoint(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="module")
def ranked(request):
    """Makes engines on three processes that are kept, since a start takes seconds. Only the latest engine works."""
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # these steps are too small to share
    kept = []

    class KeptRelay(executor._Relay):
        def __init__(self, functions):
            super().__init__(())
            kept.extend(stack.enter_context(Child(one, shows_output=True)) for one in functions[len(kept) :])
            for child, function in zip(kept, functions, strict=False):
                assert child.ask(pickle.dumps(("__init__", *function.args))) is None
                self.children.append(child)
                self.processes.append(psutil.Process(child.pid))

        def close(self):
            self.children, self.processes = [], []
            super().close()

    def make(model, tensor_parallel_size, **settings):
        with mock.patch.object(executor, "_Relay", KeptRelay):
            return engine(model, tensor_parallel_size=tensor_parallel_size, **settings)

    with ExitStack() as stack:
        yield make
