"""Runs `longwatch load` and `compare` as a user does."""

import json

from longwatch.cli import main

SMALL = "--context-length 40 --output-tokens 4 --requests 2"


def load(mock, flags=SMALL, *more):
    with mock.in_thread() as url:
        return main(["load", url, *flags.split(), *more])


def compared(capsys, *commits):
    capsys.readouterr()
    code = main(["compare", *commits, "--format", "json"])
    return code, {
        row["benchmark"].removeprefix("endpoint."): row for row in json.loads(capsys.readouterr().out)["rows"]
    }
