"""`longwatch demo`."""

import os
import shlex
import shutil
import sys
import sysconfig
import threading
import webbrowser
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from longwatch.cli.dashboard import DEFAULT_HOST, DEFAULT_PORT, dashboard
from longwatch.results.errors import ResultsError


def demo(
    folder: Annotated[
        Path | None,
        Option(metavar="DIR", help="A new or empty folder, or an earlier demo's. Default: a temporary one."),
    ] = None,
    serves: Annotated[
        bool | None,
        Option("--dashboard/--no-dashboard", help="Serve the dashboard at the end. Default: only on a terminal."),
    ] = None,
    port: Annotated[
        int | None,
        Option("--port", min=0, max=65535, metavar="PORT", help=f"Default: {DEFAULT_PORT}, or else a free one."),
    ] = None,
) -> None:
    """Plant a slowdown and a leak in a throwaway repository, and watch them being measured, confirmed and explained."""
    from longwatch.measure.console import say
    from longwatch.measure.demo.repository import inside_demo, is_longwatch_setting
    from longwatch.measure.demo.run import run_demo

    serves = os.isatty(0) and os.isatty(1) if serves is None else serves
    if serves:
        _free_port(port)  # a busy one is refused before the work
    ignored = ", ".join(filter(is_longwatch_setting, os.environ))
    needs = [f"unset {ignored}"] * bool(ignored)
    if shutil.which("longwatch") is None:  # as after `make demo`
        needs.append(f"add {sysconfig.get_path('scripts')} to PATH")
    with inside_demo(folder) as root:
        try:
            report, is_caught = run_demo(root)
        except KeyboardInterrupt:
            say(f"To go on from here: longwatch demo --folder {shlex.quote(str(root))}")
            raise
        print(report, flush=True)
        say(f"\nThe repository and its results stay in {root} until you delete it.")
        say("The commands above work in that folder" + f", once you {' and '.join(needs)}" * bool(needs) + ".")
        if serves:
            port = _free_port(port)
            _open_browser(f"http://{DEFAULT_HOST}:{port}/")
            dashboard(port=port)
        else:
            flags = "" if port is None else f" --port {port}"
            say(f"To see the alerts: cd {shlex.quote(str(root))} && longwatch dashboard --db longwatch.db{flags}")
    raise Exit(int(not is_caught))


def _free_port(wanted: int | None) -> int:
    from longwatch.dashboard.server import listen

    try:
        with listen(DEFAULT_HOST, DEFAULT_PORT if wanted is None else wanted) as listener:
            return int(listener.getsockname()[1])
    except ResultsError:
        if wanted is not None:
            raise
        return _free_port(0)


def _open_browser(address: str) -> None:
    """Only on a desktop: elsewhere Python would start a text browser in this terminal."""
    if sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        opener = threading.Timer(1, webbrowser.open, [address])  # by then the dashboard is listening
        opener.daemon = True
        opener.start()
