"""Changes another library's attributes, or the environment, for the length of a block.

`unittest.mock` does the same, but its imports would raise the floor of every `peakmem_` benchmark by 2 MB.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any


@contextmanager
def patched(owner: Any, **substitutes: Any) -> Iterator[None]:
    originals = {name: vars(owner)[name] for name in substitutes}
    try:
        for name, substitute in substitutes.items():
            setattr(owner, name, substitute)
        yield
    finally:
        for name, original in originals.items():
            setattr(owner, name, original)


@contextmanager
def with_variables(variables: Mapping[str, str], without: Iterable[str] = ()) -> Iterator[None]:
    original = dict(os.environ)
    try:
        for name in without:
            del os.environ[name]
        os.environ.update(variables)
        yield
    finally:
        os.environ.clear()
        os.environ.update(original)
