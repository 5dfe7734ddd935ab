import os
import shutil

import pytest

# Triton reads this when it is first imported, which transformers may do before the Triton tests are collected.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """An empty database under the default name, in a current folder that belongs to no project."""
    from stored_results import Results

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LONGWATCH_DB", raising=False)
    return Results(tmp_path / "longwatch.db")
