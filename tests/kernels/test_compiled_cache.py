"""Machine code on disk must follow the sources, or a benchmark would time another commit's kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import longwatch

PROGRAM = """
import torch
from longwatch.kernels import cpu
print(round(cpu.gated_silu(torch.tensor([[1.0, 1.0]])).item(), 3), cpu.pointwise._silu._compiled.cache_hits)
"""


def test_checkouts_share_compiled_kernels_until_a_helper_in_another_file_changes(tmp_path):
    def run(name, edit=lambda source: source):
        package = tmp_path / name / "longwatch"
        shutil.copytree(Path(longwatch.__file__).parent / "kernels", package / "kernels")
        (package / "__init__.py").touch()
        helper = package / "kernels/cpu/simd.py"
        helper.write_text(edit(helper.read_text()))
        settings = {"PYTHONPATH": str(package.parent), "LONGWATCH_CACHE": str(tmp_path / "cache")}
        result = subprocess.run(
            [sys.executable, "-c", PROGRAM], env=os.environ | settings, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.split()

    assert run("first") == ["0.731", "0"]
    assert run("same code elsewhere") == ["0.731", "1"]
    # With + turned into -, the sigmoid becomes 1 / (1 - exp(-x)).
    assert run("edited", lambda source: source.replace('(operator.add, "fadd")', '(operator.add, "fsub")')) == [
        "1.582",
        "0",
    ]
