"""Sets asv up inside this process, for the `longwatch` commands that measure."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout

from asv.console import log
from asv.plugin_manager import plugin_manager

from longwatch.measure.asv.plugin import install
from longwatch.measure.installed import config_folder, folder_config, installed_config
from longwatch.measure.runner.session import Session


@contextmanager
def launched(
    settings: Mapping[str, str | None], bench: str | None, source: str, project: str | None = None
) -> Iterator[Session]:
    """`settings` such as {"profile": "smoke"} become LONGWATCH_* variables, which is how benchmarks receive them."""
    # Only a plain run can do with the installed package: the other commands need two commits.
    conf = installed_config() if source == "asv" and config_folder() is None else folder_config()
    install()
    for plugin in conf.plugins:
        plugin_manager.import_plugin(plugin)
    with ExitStack() as stack:
        stack.callback(_restore_variables, dict(os.environ))
        os.environ.update({f"LONGWATCH_{name.upper()}": value for name, value in settings.items() if value})
        stack.enter_context(redirect_stdout(sys.stderr))  # asv's progress; standard output is for data
        stack.enter_context(_asv_log(logging.INFO if source == "asv" else logging.WARNING))
        yield stack.enter_context(Session(conf, None, [bench] if bench else [], project, source))


def _restore_variables(variables: Mapping[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)


@contextmanager
def _asv_log(level: int) -> Iterator[None]:
    root = logging.getLogger()
    handlers, old_level = list(root.handlers), root.level
    log.enable()
    root.setLevel(level)
    try:
        yield
    finally:
        log.flush()
        root.handlers[:] = handlers
        root.setLevel(old_level)
