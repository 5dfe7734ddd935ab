"""The `longwatch` command. Each verb is a file, which imports what is slow inside its function."""

import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

import typer

from longwatch.benchmarks.suite import SettingsError
from longwatch.engine.errors import EngineError
from longwatch.measure.load.errors import EndpointError
from longwatch.results.errors import ResultsError, error_line
from longwatch.results.store.location import hide_passwords
from longwatch.results.text import printable

# Verb, and the "module:function" that runs it, in the order of the help text.
COMMANDS = {
    "demo": "demo:demo",
    "run": "run:run",
    "compare": "compare:compare",
    "bisect": "bisect:bisect",
    "explain": "explain:explain",
    "regressions": "regressions:regressions",
    "accept": "regressions:accept",
    "reopen": "regressions:reopen",
    "notify": "regressions:notify",
    "dashboard": "dashboard:dashboard",
    "report": "dashboard:report",
    "import": "exchange:import_",
    "export": "exchange:export",
    "pull": "exchange:pull",
    "push": "exchange:push",
    "db": "exchange:db",
    "doctor": "doctor:doctor",
    "needle": "needle:needle",
    "patterns": "patterns:patterns",
    "load": "load:load",
    "peers": "peers:peers",
    "generate": "generate:generate",
    "serve": "serve:serve",
}

_EXIT_BAD_INPUT = 2
_EXIT_BROKEN_PIPE = 141


def build_app(verbs: Sequence[str] = tuple(COMMANDS)) -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

    @app.callback()
    def longwatch() -> None:
        """Benchmarks and regression tracking for long-context LLM inference.

        Exit 0: fine. Exit 1: a regression or a failed benchmark. Exit 2: bad input, or nothing to judge.
        """

    for verb in verbs:
        module, function = COMMANDS[verb].split(":")
        command = getattr(import_module(f"{__name__}.{module}"), function)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=verb)
        else:
            app.command(verb)(command)
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit code."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    # Commands make records by the ten thousand and hardly any cycles. Collecting as often as usual costs a tenth.
    gc.set_threshold(20_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    verb = arguments[0] if arguments[0] in COMMANDS else None
    app = build_app([verb]) if verb else build_app()
    if verb == "run":
        arguments = import_module(f"{__name__}.run").with_ray_address(arguments)
    try:
        code = app(arguments, prog_name="longwatch", standalone_mode=False)
        sys.stdout.flush()
    except (ResultsError, EndpointError, EngineError, SettingsError) as error:
        return _refuse(str(error))
    except typer.TyperException as error:
        return _refuse(f"{error.format_message()} See `longwatch {verb + ' ' if verb else ''}--help`.")
    except BrokenPipeError:
        _end_output()  # The reader, such as `head`, has left.
        return _EXIT_BROKEN_PIPE
    except SystemExit as stop:
        # Typer answers a closed pipe with exit 1, which here would claim a regression.
        if not isinstance(stop.__context__, BrokenPipeError):
            raise
        return _EXIT_BROKEN_PIPE
    except OSError as error:
        _end_output()
        return _refuse(error_line(error))
    return code or 0


def _end_output() -> None:
    """Drops what cannot be written. Python would try again at exit, and then exit with 120."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _refuse(message: str) -> int:
    line = printable(" ".join(message.split()))
    print(f"longwatch: {hide_passwords(line)}", file=sys.stderr)
    return _EXIT_BAD_INPUT
