"""`longwatch peers`: the engine beside transformers, llama.cpp and OpenVINO, on this machine's CPU."""

import os
from importlib.util import find_spec
from typing import Annotated

from typer import Exit, Option

from longwatch.cli.options import Db, MachineName
from longwatch.measure.console import say
from longwatch.measure.peers.cases import CASES, LLAMA_CPP, OPENVINO, PEERS, choose_cases
from longwatch.results.errors import ResultsError
from longwatch.results.extras import require
from longwatch.results.text import counted

_CASES_HELP = f"With commas: table, all, or any of {', '.join(case.name for case in CASES)}."
_AGAINST_HELP = f"With commas. Default: {', '.join(PEERS)}; the last only where it is installed."
_DEFAULT_PEERS = ",".join(peer for peer in PEERS if peer != OPENVINO or find_spec("openvino_genai"))


def peers(
    cases: Annotated[str, Option(metavar="NAMES", help=_CASES_HELP)] = "table",
    repeats: Annotated[
        int | None, Option(metavar="N", min=1, help="Runs of each prefill and command. Default: 5, and 1 for granite.")
    ] = None,
    against: Annotated[str, Option(metavar="PEERS", help=_AGAINST_HELP, show_default=False)] = _DEFAULT_PEERS,
    threads: Annotated[int, Option(metavar="N", min=1, help="For every engine.")] = min(2, os.cpu_count() or 1),
    model: Annotated[str | None, Option(metavar="NAME", help="A hub name or folder, in place of the cases'.")] = None,
    commit: Annotated[str | None, Option(metavar="SHA", help="To file the results under. Default: HEAD.")] = None,
    db: Db = None,
    machine: MachineName = None,
) -> None:
    """Time the engine beside other engines on the CPU, and store the results for the Scaling page."""
    chosen = choose_cases(cases, against, repeats, model)
    for peer, library in ((LLAMA_CPP, "llama_cpp"), (OPENVINO, "openvino_genai")):
        if any(peer in case.peers for case in chosen):
            require("peers", library, "gguf")
    if threads > (num_cores := os.cpu_count() or 1):
        raise ResultsError(f"--threads {threads} is more than this machine's {counted(num_cores, 'core')}; lower it")

    from longwatch.measure.peers.run import run_peers
    from longwatch.measure.peers.worker import PeerFailure

    try:
        run_peers(chosen, threads, commit, machine, db, print)
    except PeerFailure as failure:
        say(f"longwatch: {failure}")
        raise Exit(1) from None
