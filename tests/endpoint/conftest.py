import pytest


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("DB", "MODEL", "JOBS", "MACHINE", "API_KEY"):
        monkeypatch.delenv(f"LONGWATCH_{name}", raising=False)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
