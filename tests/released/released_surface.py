"""Describes today's names, flags and fields in the form that the files in `data/` have for the release's."""

import csv
import enum
import inspect
import io
import json
import os
import re
import tomllib
from functools import cached_property

from mock_endpoint import Mock
from released_commands import DATA, LOAD, json_lines, longwatch
from typer.main import get_command

from longwatch.cli import build_app

# The keys inside these are data, and no part of the format.
_OPEN_OBJECTS = {"params", "packages", "sparse_config"}
# Each table of the dashboard, and a project that has rows for it.
TABLES = dict.fromkeys(("regressions", "history", "scaling", "compare", "runs"), "toy")
TABLES |= {"load": "server", "needle": "longwatch"}


def released(name):
    return tomllib.loads((DATA / name).read_text("utf-8"))


def describe(thing):
    """A signature without annotations, "= VALUE" for a plain constant, and "" for anything else."""
    if isinstance(thing, enum.Enum):
        return f"= {thing.value!r}"
    if isinstance(thing, bool | int | float | str):
        return f"= {thing!r}"
    if isinstance(thing, property | cached_property):
        return "attribute"
    if isinstance(thing, type) and issubclass(thing, enum.Enum | BaseException):
        return ""
    if not (inspect.isroutine(thing) or isinstance(thing, type)):
        return ""
    parameters = [
        one.replace(annotation=one.empty, default=_plain(one.default))
        for one in inspect.signature(thing).parameters.values()
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def _plain(default):
    """`...` stands for a default that has no literal, such as a function."""
    if isinstance(default, enum.Enum):
        return default.value
    is_literal = default is None or isinstance(default, bool | int | float | str) or default == ()
    return default if is_literal or default is inspect.Parameter.empty else ...


def command_line(group=None, prefix=""):
    """{verb: {spellings: facts}}. An argument is spelled by its position."""
    verbs = {}
    for name, command in (group or get_command(build_app())).commands.items():
        if hasattr(command, "commands"):
            verbs |= command_line(command, f"{prefix}{name} ")
            continue
        arguments = [param for param in command.params if param.param_type_name == "argument"]
        verbs[prefix + name] = {
            f"argument {arguments.index(param) + 1}"
            if param in arguments
            else " ".join([*param.opts, *param.secondary_opts]): _facts(param)
            for param in command.params
        }
    if "peers" in verbs and verbs["peers"]["--threads"]["default"] == min(2, os.cpu_count()):
        verbs["peers"]["--threads"]["default"] = "2, or all cores if fewer"
    if "peers" in verbs:  # OpenVINO joins only where it is installed
        verbs["peers"]["--against"]["default"] = verbs["peers"]["--against"]["default"].removesuffix(",openvino")
    return verbs


def _facts(param):
    default = getattr(param.default, "value", param.default)
    facts = {
        "type": param.type.name,
        "default": os.fspath(default) if isinstance(default, os.PathLike) else default,
        "choices": [getattr(one, "value", one) for one in getattr(param.type, "choices", ())] or None,
        "min": getattr(param.type, "min", None),
        "max": getattr(param.type, "max", None),
        "variable": param.envvar,
        "required": param.required or None,
        "many": param.multiple or param.nargs == -1 or None,
    }
    return {name: value for name, value in facts.items() if value is not None}


def fields(value, path=""):
    """Each path to a value, with its JSON type, such as "rows[].ratio: number". A null has only its path."""
    if value is None:
        return {path}
    if isinstance(value, dict) and value and path.rpartition(".")[2] not in _OPEN_OBJECTS:
        return set().union(*(fields(item, f"{path}.{key}".lstrip(".")) for key, item in value.items()))
    if isinstance(value, list) and value:
        return set().union(*(fields(item, path and f"{path}[]") for item in value))
    names = {bool: "boolean", int: "number", float: "number", str: "string", dict: "object", list: "list"}
    return {f"{path}: {names[type(value)]}"}


def missing_fields(output, value):
    today = fields(value)
    for path in [one.partition(":")[0] for one in today]:
        today.add(path)
        # What was null or empty at the release may have gained contents.
        for step in re.finditer(r"\.|\[", path):
            parent = path[: step.start()]
            today |= {parent, f"{parent}: {'object' if step[0] == '.' else 'list'}"}
    return sorted(set(released("fields.toml")["fields"][output]) - today)


def outputs_on_history(folder):
    """What each command prints about the database of `import_history`."""
    return {
        "export": json_lines(longwatch(folder, "export")),
        "compare": json.loads(longwatch(folder, "compare c5 c6 --format json", exits=1)),
        "regressions": json.loads(longwatch(folder, "regressions --format json", exits=1)),
        "notify": json_lines(longwatch(folder, "notify --dry-run")),
    }


def load_output(folder):
    with Mock().in_thread() as url:
        command = f"load {url} {LOAD} --pid {os.getpid()} --project server --commit v1 --format json"
        return json.loads(longwatch(folder, command))


def csv_header(text):
    return next(csv.reader(io.StringIO(text.removeprefix("\ufeff"))))
