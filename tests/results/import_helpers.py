"""Runs `longwatch import` as a user does, and reads back what it stored."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from longwatch.cli import main

SAMPLES = Path(__file__).parent / "import_samples"
A, B, C = "a" * 40, "b" * 40, "c" * 40


@dataclass
class Longwatch:
    folder: Path
    capsys: pytest.CaptureFixture
    out: str = ""
    err: str = ""

    def run(self, *arguments):
        code = main([str(argument) for argument in arguments])
        self.out, self.err = self.capsys.readouterr()
        return code

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = content if isinstance(content, str | bytes) else json.dumps(content, indent=1)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    def load(self, *arguments):
        """Imports, and returns everything that the database then holds."""
        assert self.run("import", *arguments) == 0, self.err
        return self.rows()

    def rows(self, *arguments):
        out, err = self.out, self.err
        self.run("export", *arguments)
        rows, self.out, self.err = [json.loads(line) for line in self.out.splitlines()], out, err
        return rows

    def verdicts(self, base, head):
        self.run("compare", base, head, "--format", "json")
        return {row["benchmark"]: row["verdict"] for row in json.loads(self.out)["rows"]}


@pytest.fixture(name="lw")
def longwatch_in_an_empty_folder(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("LONGWATCH_DB", "LONGWATCH_MACHINE"):
        monkeypatch.delenv(name, raising=False)
    return Longwatch(tmp_path, capsys)


def pick(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]
