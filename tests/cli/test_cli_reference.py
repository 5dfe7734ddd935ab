import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from longwatch.cli import COMMANDS, main


@pytest.fixture(scope="module")
def reference():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts/cli_reference.py")))


def test_every_command_argument_and_flag_has_help(reference):
    commands = dict(reference.commands())
    assert {verb.split()[0] for verb in commands} == set(COMMANDS)
    assert [verb for verb, command in commands.items() if not command.help] == []
    params = [(verb, param) for verb, command in commands.items() for param in command.params]
    assert [(verb, param.name) for verb, param in params if not param.help and not param.hidden] == []


def test_the_reference_page_is_current(reference):
    assert reference.PAGE.read_text(encoding="utf-8") == reference.render(), "run python scripts/cli_reference.py"


def test_the_reference_has_every_flag_that_help_prints(reference, capsys):
    sections = dict(section.split("\n", 1) for section in reference.render().split("\n## ")[1:])
    for verb, section in sections.items():
        assert main([*verb.split(), "--help"]) == 0
        options = capsys.readouterr().out.partition("\nOptions:")[2]
        flags = {line.split()[0].strip(",") for line in options.splitlines() if line.startswith("  -")}
        assert "--help" in flags and [flag for flag in flags - {"--help"} if flag not in section] == []
