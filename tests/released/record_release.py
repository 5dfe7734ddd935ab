"""Writes `data/` from whichever Longwatch this Python has installed. See README.md before you run it."""

import ast
import enum
import inspect
import json
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from functools import cached_property
from importlib import import_module
from itertools import groupby
from pathlib import Path
from textwrap import fill

sys.path.insert(0, str(Path(__file__).parents[1]))

import released_commands as commands
import released_surface as surface
from released_commands import DATA, RUNNER, longwatch

DOCUMENTED = {
    "longwatch": ["LLM", "SamplingParams"],
    "longwatch.cli": ["main", "build_app"],
    "longwatch.results": ["detect_changes"],
    "longwatch.results.asv_plugin": ["setup"],
    "longwatch.benchmarks.suite": [
        "Params",
        "Suite",
        "Param",
        "Metric",
        "Bench",
        "Reading",
        "Unsupported",
        "WrongOutput",
    ],
    "longwatch.benchmarks.suites": ["SUITES"],
    "longwatch.benchmarks.tracking": ["asv_benchmarks"],
    "longwatch.benchmarks.workloads.rig": ["Rig"],
}
WHOLE_MODULES = [
    *(f"longwatch.results.{name}" for name in ("store", "detect", "compare", "alerts")),
    *(f"longwatch.engine.{name}" for name in ("errors", "source", "lookup_task")),
    *(f"longwatch.kernels.{name}" for name in ("ops", "layout", "paged", "sparse", "fp8", "cpu")),
]
PROFILES = ("default", "kernels", "million", "nightly", "nightly-gpu", "smoke")


def main():
    _write("python.toml", {module: _names(module) for module in [*DOCUMENTED, *WHOLE_MODULES]})
    _write("commands.toml", surface.command_line())
    with tempfile.TemporaryDirectory() as name:
        folders = [Path(name, str(number)) for number in range(6)]
        for folder in folders:
            folder.mkdir()
        _write("profiles.toml", _profiles(folders[0]))
        _record_database(folders[1])
        _write("fields.toml", _fields(*folders[2:]))


def _names(module_name):
    module, found = import_module(module_name), {}
    for name in DOCUMENTED.get(module_name) or _defined_in(module):
        thing = getattr(module, name)
        found[name] = surface.describe(thing)
        for member, value in vars(thing).items() if isinstance(thing, type) else ():
            is_own = isinstance(value, property | cached_property | classmethod | staticmethod | enum.Enum)
            if member[0] != "_" and (is_own or inspect.isfunction(value)) and f"{member}=" not in found[name]:
                found[f"{name}.{member}"] = surface.describe(getattr(thing, member))
    return found


def _defined_in(module):
    names = list(getattr(module, "__all__", ()))
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names += [one.id for target in targets for one in ast.walk(target) if isinstance(one, ast.Name)]
    return [name for name in dict.fromkeys(names) if name[0] != "_"]


def _profiles(folder):
    tables = {"benchmarks": {}}
    for profile in PROFILES:
        found = commands.discover(folder, LONGWATCH_PROFILE=profile)
        tables[profile] = commands.cells_by_suite(found)
        tables["benchmarks"] |= {one["name"]: commands.unit_and_version(one) for one in found}
    return tables | {"benchmarks": dict(sorted(tables["benchmarks"].items()))}


def _record_database(folder):
    longwatch(folder, f"{commands.NEEDLE} --depth-percents 0,100", **RUNNER)
    shutil.rmtree(DATA / "results", ignore_errors=True)
    shutil.copytree(folder / "needle", DATA / "results", ignore=shutil.ignore_patterns(".*", "*.svg"))
    commands.measure_suites(folder)
    commands.measure_needle(folder, "v1")
    commands.measure_needle_on_a_server(folder, "v1")
    commands.measure_load(folder, "v1")
    commands.measure_peers(folder, f"{commands.SHORT_PEER_CASES},{commands.LONG_PEER_CASES}")
    with closing(sqlite3.connect(folder / "longwatch.db")) as database:
        with database:
            database.execute("UPDATE runs SET host = 'runner' WHERE host != ''")
            database.execute("UPDATE commits SET url = ''")
        dump = "".join(f"{line.rstrip()}\n" for statement in database.iterdump() for line in statement.splitlines())
    (DATA / "database.sql").write_text(dump, "utf-8")
    (DATA / "export.jsonl").write_text(longwatch(folder, "export"), "utf-8")


def _fields(history, project, empty, served):
    commands.import_history(history)
    good, bad = commands.asv_project(project)
    bisection = commands.in_subprocess(project, f"bisect {good} {bad} --bench cost --format json", exits=1)
    outputs = surface.outputs_on_history(history) | {
        "bisect": json.loads(bisection.stdout),
        "load": surface.load_output(empty),
        "doctor": json.loads(longwatch(empty, "doctor --seconds 1 --format json")),
        "needle": json.loads(next((DATA / "results").glob("*.json")).read_text()),
    }
    for method in outputs["doctor"]["noise"]["visible"]:
        method["percent"] = None  # as it is on a machine that is too noisy to show any regression
    columns = {"export": surface.csv_header(longwatch(history, "export --format csv"))}
    commands.restore_database(served)
    commands.import_history(served)
    with commands.serving(served, "dashboard") as url:
        for table, name in surface.TABLES.items():
            columns[f"/{table}.csv"] = surface.csv_header(commands.http(f"{url}/{table}.csv?project={name}")[1])
    fields = {}
    for name, value in outputs.items():
        paths = groupby(sorted(surface.fields(value), key=lambda one: one.split(":")), lambda one: one.split(":")[0])
        fields[name] = [list(forms)[-1] for _, forms in paths]
    return {"fields": fields, "columns": columns}


def _write(name, tables):
    lines = ["# Written by record_release.py."]
    for title, table in tables.items():
        lines += ["", f"[{_key(title)}]", *(f"{_key(key)} = {_value(value)}" for key, value in table.items())]
    (DATA / name).write_text("\n".join(lines) + "\n", "utf-8")


def _key(key):
    return key if key.isidentifier() else json.dumps(key)


def _value(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {json.dumps(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list) and value:
        items = " ".join(json.dumps(item).replace(" ", "\0") + "," for item in value)
        lines = fill(
            items, 120, initial_indent="  ", subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
        return "[\n" + lines.replace("\0", " ") + "\n]"
    return json.dumps(value)


if __name__ == "__main__":
    main()
