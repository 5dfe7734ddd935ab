"""The layout's rules: which way imports go, and what a wheel holds."""

import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "benchmarks": {"engine", "kernels"},
    "engine": {"kernels"},
    "kernels": set(),
    "measure": {"benchmarks", "engine", "kernels", "results"},
    "results": set(),
    "dashboard": {"results"},
    "server": {"engine"},
}
HEAVY = {"torch", "transformers", "numba", "triton"}


def imported_names(path):
    package = ["longwatch", *path.relative_to(ROOT).parts[:-1]]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parts = package[: len(package) + 1 - node.level] if node.level else []
            yield from (".".join(filter(None, [*parts, node.module, alias.name])) for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_go_one_way(folder):
    names = [(name.split("."), path) for path in (ROOT / folder).rglob("*.py") for name in imported_names(path)]
    assert names
    for parts, path in names:
        if parts[0] == "longwatch" and len(parts) > 1 and path != ROOT / "results/asv_plugin.py":
            target = "engine" if parts[1] in ("LLM", "SamplingParams") else parts[1]
            assert target in {folder, *MAY_IMPORT[folder]}, f"{path} imports {'.'.join(parts)}"
        assert folder not in ("results", "dashboard") or parts[0] not in HEAVY, f"{path} imports {parts[0]}"


def test_the_command_line_and_the_dashboard_start_without_torch():
    program = "import sys, longwatch.cli, longwatch.dashboard.app; longwatch.cli.build_app(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "longwatch.cli.generate" in loaded and not HEAVY & set(loaded)


def test_no_folder_of_ours_can_shadow_the_kernels_package_that_transformers_needs():
    assert not (ROOT / "kernels/__init__.py").exists()
    assert not (ROOT / "tests/kernels/__init__.py").exists()


def test_a_wheel_built_from_the_source_archive_holds_every_tracked_source_file(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    listing = subprocess.run(["git", "ls-files"], cwd=ROOT, capture_output=True, text=True, check=True)
    tracked, copy = listing.stdout.splitlines(), tmp_path / "source"
    for name in tracked:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, copy], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    expected = {f"longwatch/{name}" for name in tracked if name.split("/")[0] in MAY_IMPORT}
    expected |= {name.removeprefix("src/") for name in tracked if name.startswith("src/") and (ROOT / name).is_file()}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("longwatch/")} == expected
