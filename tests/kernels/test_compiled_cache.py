"""Machine code on disk must follow the sources, or a benchmark would time another commit's kernels."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import ir
from numba.core import event

import longwatch
from longwatch.kernels.cpu import compiled_cache
from longwatch.kernels.cpu.compiled_cache import cache_folder

PROGRAM = """
import torch
from longwatch.kernels import cpu
print(round(cpu.gated_silu(torch.tensor([[1.0, 1.0]])).item(), 3), cpu.pointwise._silu._compiled.cache_hits)
"""
TINY_KERNEL = """
from longwatch.kernels.cpu import pointwise
print(pointwise._silu._compiled.cache_hits)
"""


def copy_kernels(checkout):
    package = checkout / "longwatch"
    shutil.copytree(Path(longwatch.__file__).parent / "kernels", package / "kernels")
    shutil.copy(Path(longwatch.__file__).with_name("process.py"), package)
    (package / "__init__.py").touch()
    return package


@pytest.mark.slow
def test_checkouts_share_a_compiled_kernel_until_their_kernels_differ(tmp_path):
    def run(name, *edits):
        package = copy_kernels(tmp_path / name)
        (package / "beside.py").write_text(f"NAME = {name!r}")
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
    (first,) = (tmp_path / "cache/numba").iterdir()
    unused, foreign = first.with_name("a" * 20), first.with_name("notes")
    for folder in (first, unused, foreign):
        folder.mkdir(exist_ok=True)
        os.utime(folder, (0, 0))
    assert run("edited outside kernels") == ["0.731", "1"]
    # With + turned into -, the sigmoid becomes 1 / (1 - exp(-x)).
    assert run("edited", ("cpu/simd.py", '(operator.add, "fadd")', '(operator.add, "fsub")')) == ["1.582", "0"]
    # Compiling has cleared away the folder that nobody loads from.
    assert first.exists() and foreign.exists() and not unused.exists()


def test_an_edit_to_any_file_in_kernels_gives_another_folder_and_no_other_edit_does(tmp_path, monkeypatch):
    kernels, folder = copy_kernels(tmp_path) / "kernels", cache_folder.__wrapped__
    monkeypatch.setattr(compiled_cache, "_KERNELS", kernels)
    (kernels / "cpu/__pycache__").mkdir(exist_ok=True)
    for name in ("../engine.py", "cpu/__pycache__/new.pyc", "cpu/.simd.py.swp"):
        (kernels / name).write_text("new")
    assert folder() == cache_folder()

    folders = [folder()]
    for file in [*kernels.rglob("*.py"), kernels / "imported_by_nobody.py", kernels / "cpu/table.json"]:
        with file.open("a") as stream:
            stream.write("\n")
        folders.append(folder())
    (kernels / "fp8.py").rename(kernels / "fp9.py")
    assert len({*folders, folder()}) == len(folders) + 1 > 30


@pytest.mark.slow
def test_a_kernel_with_a_zeroed_sector_is_compiled_again(tmp_path):
    def run():
        variables = os.environ | {"LONGWATCH_CACHE": str(tmp_path)}
        return subprocess.run([sys.executable, "-c", TINY_KERNEL], env=variables, capture_output=True, text=True).stdout

    assert run() == "0\n"
    (file,) = tmp_path.rglob("*.nbc")
    whole = file.read_bytes()
    file.write_bytes(whole[:512] + bytes(512) + whole[1024:])
    assert run() == "0\n"


def test_a_plain_llvm_function_is_compiled_once_and_again_if_its_file_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(compiled_cache, "cache_folder", lambda: tmp_path)
    modules = []

    def define(module):
        modules.append(module)
        function = ir.Function(module, ir.FunctionType(ir.IntType(64), []), "seven")
        ir.IRBuilder(function.append_basic_block()).ret(ir.IntType(64)(7))

    def call():
        return ctypes.CFUNCTYPE(ctypes.c_int64)(compiled_cache.address_of_function("seven", define))()

    with event.install_recorder("numba:run_pass") as seen:  # what the benchmarks watch, to start such a process afresh
        assert (call(), call(), len(modules)) == (7, 7, 1)
    assert [one.is_start for _, one in seen.buffer] == [True, False]
    for file in tmp_path.iterdir():
        file.write_bytes(b"damaged")
    assert (call(), len(modules)) == (7, 2)
