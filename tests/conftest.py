import os
import shutil

import pytest

# Triton reads this when it is first imported, which transformers may do before the Triton tests are collected.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")
# Test files run side by side, and a compute thread that spins would take the other's core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_databases") and "location" in metafunc.fixturenames:
        metafunc.parametrize("location", ["sqlite", "postgres"], indirect=True)


@pytest.fixture(scope="session")
def postgres():
    from postgres_server import running_server, why_unavailable

    if reason := why_unavailable():
        pytest.skip(reason)
    with running_server() as server:
        yield server


@pytest.fixture
def location(request, tmp_path, monkeypatch):
    """The default database, with nothing in it yet, of a current folder that belongs to no project."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LONGWATCH_DB", raising=False)
    if getattr(request, "param", "sqlite") == "sqlite":
        return tmp_path / "longwatch.db"
    monkeypatch.setenv("LONGWATCH_DB", request.getfixturevalue("postgres").new_schema())
    return os.environ["LONGWATCH_DB"]


@pytest.fixture
def stored(location):
    from stored_results import Results

    return Results(location)
