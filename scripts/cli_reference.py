"""Writes docs/cli.md from the commands themselves. A test fails while that page is out of date."""

import inspect
import re
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Any

from typer.main import get_command

from longwatch.cli import build_app

PAGE = Path(__file__).parents[1] / "docs/cli.md"

_INTRODUCTION = """# Command line

<!-- Written by `python scripts/cli_reference.py`. To change it, change the commands' help. -->

Flags follow the verb, and `--help` works everywhere. Data goes to standard output, and progress and messages to
standard error. Exit 0: fine. Exit 1: a regression or a failed benchmark. Exit 2: bad input, or nothing to judge.
"""


def commands(group: Any = None, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each verb, such as "db backup", in the order of the help text."""
    group = group or get_command(build_app())
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix}{name} ")
        elif not command.hidden:
            yield prefix + name, command


def render() -> str:
    verbs = list(commands())
    lines = [_INTRODUCTION, "| Verb | Does |", "|---|---|"]
    for verb, command in verbs:
        summary = re.split(r"(?<=\.)\s", " ".join(command.help.split()))[0]
        lines.append(f"| [`{verb}`](#{verb.replace(' ', '-')}) | {_text(summary)} |")
    for verb, command in verbs:
        params = [param for param in command.params if not param.hidden]
        usage = " ".join(["longwatch", verb, *(_name(one) for one in params if one.required or _is_argument(one))])
        paragraphs = [_text(one) for one in inspect.cleandoc(command.help).split("\n\n")]
        lines += ["", f"## {verb}", "", "```", usage, "```", "", "\n\n".join(paragraphs)]
        if params:
            lines += ["", "| Argument | Meaning |", "|---|---|", *map(_row, params)]
    return "\n".join(lines) + "\n"


def _is_argument(param: Any) -> bool:
    return bool(param.param_type_name == "argument")


def _name(param: Any) -> str:
    choices = getattr(param.type, "choices", None)
    value = param.metavar or ("|".join(map(_plain, choices)) if choices else param.name.upper())
    if _is_argument(param):
        return str(value)
    flags = ", ".join([*param.opts, *param.secondary_opts])
    return flags if param.is_flag else f"{flags} {value}"


def _row(param: Any) -> str:
    meaning = _text(param.help or "")
    if param.show_default and param.default not in (None, "", (), []) and param.default is not False:
        meaning += f" Default: `{_plain(param.default)}`."
    if param.envvar:
        meaning += f" Variable: `{param.envvar}`."
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in (f"`{_name(param)}`", meaning)) + " |"


def _plain(value: Any) -> str:
    return str(value.value if isinstance(value, Enum) else value)


def _text(help_text: str) -> str:
    """Help is plain text, but for its `code`."""
    parts = re.split(r"(`[^`]*`)", " ".join(help_text.split()))
    return "".join(part if index % 2 else re.sub(r"[*<]", r"\\\g<0>", part) for index, part in enumerate(parts))


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
