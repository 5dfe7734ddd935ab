"""`longwatch doctor`."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from enum import StrEnum
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from longwatch.cli.options import Db
from longwatch.measure.doctor.finding import Finding, Level, problem, warning
from longwatch.results.errors import ResultsError

# In a process of its own, since a broken torch can crash on import.
_ASK_ENGINE = """
import json, torch
from longwatch.kernels.cpu.compiled_cache import cache_folder
gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
print(json.dumps([torch.__version__, torch.get_num_threads(), gpu, str(cache_folder())]))
"""


class DoctorFormat(StrEnum):
    TABLE = "table"
    JSON = "json"


def doctor(
    seconds: Annotated[
        int, Option(metavar="N", min=0, max=86_400, help="How long to measure the noise. 0 leaves that out.")
    ] = 20,
    output_format: Annotated[
        DoctorFormat, Option("--format", case_sensitive=False, help="How to print the result.")
    ] = DoctorFormat.TABLE,
    db: Db = None,
) -> None:
    """Check the set-up, and say what size of regression this machine can show. Exits 2 if it finds a problem."""
    from longwatch.measure.doctor.checks import check_setup
    from longwatch.measure.doctor.disturbances import find_disturbances
    from longwatch.measure.doctor.noise import record_rounds
    from longwatch.measure.doctor.report import finding_text, noise_text, report_json
    from longwatch.measure.doctor.sensitivity import judge_noise
    from longwatch.results.settings import Settings

    findings, noise = [], None
    for finding in chain(check_setup(db), _check_engine(), find_disturbances()):
        findings.append(finding)
        if output_format is DoctorFormat.TABLE:
            print(finding_text(finding), flush=True)
    if seconds:
        try:
            settings = Settings.load()
        except ResultsError:  # which is among the findings
            settings = Settings()
        print(f"Measuring the machine's noise for {seconds} s.", file=sys.stderr)
        noise = judge_noise(record_rounds(seconds), settings)
    if output_format is DoctorFormat.JSON:
        print(report_json(findings, noise))
    elif noise:
        print(f"\n{noise_text(noise)}")
    raise Exit(2 if any(finding.level is Level.PROBLEM for finding in findings) else 0)


def _check_engine() -> Iterator[Finding]:
    if find_spec("torch") is None:
        yield warning("engine", "torch is not installed, which only Longwatch's own engine needs", "pip install torch")
        return
    done = subprocess.run([sys.executable, "-P", "-c", _ASK_ENGINE], capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        yield problem("engine", f"it cannot be loaded: {cause}", "install torch and numba again")
        return
    version, num_threads, gpu, cache = json.loads(done.stdout.splitlines()[-1])
    yield Finding("engine", f"torch {version} on {gpu or f'the CPU, with {num_threads} threads'}")
    if gpu is None and shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        yield warning("engine", "there is an NVIDIA driver, and torch sees no GPU", "install a CUDA build of torch")
    yield _check_kernel_cache(Path(cache))


def _check_kernel_cache(folder: Path) -> Finding:
    nearest = next(one for one in (folder, *folder.absolute().parents) if os.path.exists(one))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        detail = f"{nearest} is not a writable folder, so each cell compiles the kernels, which counts in its memory"
        return warning("kernels", detail, "set LONGWATCH_CACHE to a writable folder")
    if any(folder.glob("*.nbc")):
        return Finding("kernels", f"compiled, in {folder}")
    return Finding("kernels", f"not compiled yet; the first run does that once, into {folder}")
