"""The layout's rules: which way imports go, and what a wheel holds."""

import ast
import shutil
import subprocess
import sys
import zipfile
from collections import Counter, defaultdict
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "kernels": set(),
    "engine": {"kernels"},
    "server": {"engine"},
    "benchmarks": {"engine", "kernels"},
    "results": set(),
    "dashboard": {"results"},
    "measure": {"benchmarks", "engine", "kernels", "results"},
}
FOLDERS = {name: ROOT / name for name in MAY_IMPORT} | {"cli": ROOT / "src/longwatch/cli"}
HEAVY = {"torch", "transformers", "numba", "triton"}
# Users' asv.conf.json names it, and it only hands over to measure/asv.
PLUGIN = "longwatch.results.asv_plugin"
# The workloads also run on old commits, which have only these where they are now.
OLD_COMMITS_HAVE = {
    *(f"longwatch.engine.{name}" for name in ("errors", "source", "lookup_task", "llm")),
    *(f"longwatch.kernels.{name}" for name in ("ops", "layout", "paged", "sparse", "fp8", "cpu")),
}


@cache
def modules():
    """Each module's path, by its dotted name. A package goes by the name of its `__init__`."""
    return {
        ".".join(["longwatch", name, *path.relative_to(folder).with_suffix("").parts]): path
        for name, folder in FOLDERS.items()
        for path in folder.rglob("*.py")
    }


@cache
def imports(module):
    """What it imports anywhere, in functions and for types too: our modules, and other packages by their top name."""
    found = set()
    for node in ast.walk(ast.parse(modules()[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {home_of(alias.name) for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            package = module.split(".")[: -node.level] if node.level else []
            found |= {home_of(".".join(filter(None, [*package, node.module, alias.name]))) for alias in node.names}
    return found


def home_of(name):
    if name in ("longwatch.LLM", "longwatch.SamplingParams"):
        return "longwatch.engine.llm"
    while "." in name and not {name, f"{name}.__init__"} & modules().keys():
        name = name.rpartition(".")[0]
    return name


def modules_in(folder):
    return [module for module in modules() if module.split(".")[1] == folder and module != PLUGIN]


def own(names):
    return {name for name in names if name.startswith("longwatch.")}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_go_one_way(folder):
    pairs = {(module, name) for module in modules_in(folder) for name in own(imports(module))}

    assert pairs
    assert {pair for pair in pairs if pair[1].split(".")[1] not in {folder, *MAY_IMPORT[folder]}} == set()


@pytest.mark.parametrize("folder", FOLDERS)
def test_no_modules_or_sub_packages_import_each_other_in_a_circle(folder):
    """An import counts between the two siblings that hold its ends, so a sub-package is one node among its peers."""
    needs = defaultdict(set)
    for module in modules_in(folder):
        for name in own(imports(module)):
            source, target = module.split("."), (name if name in modules() else f"{name}.__init__").split(".")
            depth = next((n for n, pair in enumerate(zip(source, target, strict=False), 1) if len(set(pair)) > 1), 0)
            if depth:
                needs[".".join(source[:depth])].add(".".join(target[:depth]))

    assert list(TopologicalSorter(needs).static_order())  # a CycleError names the circle


@pytest.mark.parametrize("folder", ["results", "dashboard"])
def test_results_and_the_dashboard_import_neither_torch_nor_asv(folder):
    assert [module for module in modules_in(folder) if imports(module) & {*HEAVY, "asv"}] == []


def test_benchmarks_import_only_what_old_commits_have():
    needed = {name for module in modules_in("benchmarks") for name in own(imports(module))}

    assert {name for name in needed if not name.startswith("longwatch.benchmarks")} <= OLD_COMMITS_HAVE


def test_measurements_reach_the_database_through_the_recorder_alone():
    users = modules_in("measure") + modules_in("cli")

    assert [one for one in users if "longwatch.results.store.writer" in imports(one)] == ["longwatch.measure.recording"]


def test_no_folder_has_more_than_twenty_python_files_side_by_side():
    paths = [*modules().values(), *ROOT.glob("scripts/**/*.py"), *ROOT.glob("tests/**/*.py")]

    assert {folder: count for folder, count in Counter(path.parent for path in paths).items() if count > 20} == {}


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
