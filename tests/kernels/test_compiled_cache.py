"""Machine code on disk must follow the sources, or a benchmark would time another commit's kernels."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

from llvmlite import ir
from numba.core import event

import longwatch
from longwatch.kernels.cpu import compiled_cache, pointwise
from longwatch.kernels.cpu.compiled_cache import cache_folder

PROGRAM = """
import torch
from longwatch.kernels import cpu
print(round(cpu.gated_silu(torch.tensor([[1.0, 1.0]])).item(), 3), cpu.pointwise._silu._compiled.cache_hits)
"""


def test_checkouts_share_a_compiled_kernel_until_a_file_that_it_is_made_of_changes(tmp_path):
    def run(name, *edits):
        package = tmp_path / name / "longwatch"
        shutil.copytree(Path(longwatch.__file__).parent / "kernels", package / "kernels")
        (package / "__init__.py").touch()
        for file, old, new in edits:
            source = (package / "kernels" / file).read_text()
            assert old in source
            (package / "kernels" / file).write_text(source.replace(old, new))
        settings = {"PYTHONPATH": str(package.parent), "LONGWATCH_CACHE": str(tmp_path / "cache")}
        result = subprocess.run(
            [sys.executable, "-c", PROGRAM], env=os.environ | settings, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.split()

    assert run("first") == ["0.731", "0"]
    assert run("unrelated edits", ("fp8.py", "The two", "Both"), ("cpu/decode.py", "SPLIT = ", "SPLIT = 2 * ")) == [
        "0.731",
        "1",
    ]
    # With + turned into -, the sigmoid becomes 1 / (1 - exp(-x)).
    assert run("edited", ("cpu/simd.py", '(operator.add, "fadd")', '(operator.add, "fsub")')) == ["1.582", "0"]


def test_a_plain_llvm_function_is_compiled_once_and_again_if_its_file_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(compiled_cache, "cache_folder", lambda module: tmp_path)
    modules = []

    def define(module):
        modules.append(module)
        function = ir.Function(module, ir.FunctionType(ir.IntType(64), []), "seven")
        ir.IRBuilder(function.append_basic_block()).ret(ir.IntType(64)(7))

    def call():
        return ctypes.CFUNCTYPE(ctypes.c_int64)(compiled_cache.address_of_function("any", "seven", define))()

    with event.install_recorder("numba:run_pass") as seen:  # what the benchmarks watch, to start such a process afresh
        assert (call(), call(), len(modules)) == (7, 7, 1)
    assert [one.is_start for _, one in seen.buffer] == [True, False]
    for file in tmp_path.iterdir():
        file.write_bytes(b"damaged")
    assert (call(), len(modules)) == (7, 2)


def test_a_constant_from_outside_the_package_is_part_of_the_key(monkeypatch):
    before = cache_folder.__wrapped__("longwatch.kernels.cpu.decode")
    monkeypatch.setattr(pointwise, "MIN_SCALE", 1.0)
    assert cache_folder.__wrapped__("longwatch.kernels.cpu.decode") != before
