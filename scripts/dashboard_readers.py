"""Twenty readers ask for every page, over and over, during a real `asv run` of the smoke profile in a throwaway clone.

python scripts/dashboard_readers.py

They make the request that the browser makes for a page, and download its CSV. Exit 1 on any error.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import requests
from dashboard_speed import serving

VIEWS = ("", "history", "history?series=1", "scaling", "compare", "runs")
# Asking for a series before the first one is stored is the reader's mistake, and rightly refused.
TOO_EARLY = ("has no series '1'", "no results in")


class Visit(NamedTuple):
    view: str
    seconds: float
    size: int
    error: str | None


def page_request(callback: dict[str, Any], view: str) -> dict[str, Any]:
    path, _, query = view.partition("?")
    values = {"pathname": f"/{path}", "search": f"?{query}"}
    outputs = [
        dict(zip(("id", "property"), one.split("."), strict=True)) for one in callback["output"].strip(".").split("...")
    ]
    inputs = [one | {"value": values.get(one["property"])} for one in callback["inputs"]]
    return {"output": callback["output"], "outputs": outputs, "inputs": inputs, "changedPropIds": ["url.pathname"]}


def visit(session: requests.Session, site: str, callback: dict[str, Any], view: str) -> Visit:
    path, _, query = view.partition("?")
    start = time.monotonic()
    try:
        page = session.post(f"{site}_dash-update-component", json=page_request(callback, view), timeout=60)
        seconds = time.monotonic() - start
        download = session.get(f"{site}{path or 'regressions'}.csv?{query}", timeout=60)
    except requests.RequestException as error:
        return Visit(view, time.monotonic() - start, 0, repr(error))
    refusals = [one.text for one in (page, download) if not one.ok or "cannot be shown" in one.text]
    errors = [text[:400] for text in refusals if not any(words in text for words in TOO_EARLY)]
    return Visit(view, seconds, len(page.content), errors[0] if errors else None)


def read(site: str, run: subprocess.Popen[bytes], reader: int, pause_s: float) -> list[Visit]:
    visits = []
    with requests.Session() as session:
        callback = next(
            one for one in session.get(f"{site}_dash-dependencies").json() if "page.children" in one["output"]
        )
        for view in itertools.islice(itertools.cycle(VIEWS), reader, None):
            visits.append(visit(session, site, callback, view))
            if run.poll() is not None:
                break
            time.sleep(pause_s)
    return visits


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--readers", type=int, default=20)
    parser.add_argument("--pause", type=float, default=1.0, help="seconds between one reader's pages")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        clone, database = Path(folder, "clone"), str(Path(folder, "results.db"))
        subprocess.run(["git", "clone", "--quiet", Path(__file__).parents[1], clone], check=True)
        environment = os.environ | {"LONGWATCH_DB": database, "LONGWATCH_PROFILE": "smoke"}
        command = [sys.executable, "-m", "asv", "run"]
        with (
            serving(database) as site,
            subprocess.Popen(command, cwd=clone, env=environment, stdin=subprocess.DEVNULL, stdout=sys.stderr) as run,
            ThreadPoolExecutor(arguments.readers) as pool,
        ):
            start = time.monotonic()
            readers = [pool.submit(read, site, run, reader, arguments.pause) for reader in range(arguments.readers)]
            visits = [one for reader in readers for one in reader.result()]
    errors = Counter(f"{one.view}: {one.error}" for one in visits if one.error)
    times = [one.seconds for one in visits]
    print(f"asv run: exit {run.returncode} after {time.monotonic() - start:.0f} s.")
    print(f"{arguments.readers} readers: {len(visits):,} pages and as many downloads, {errors.total()} errors.")
    print(f"A page took {median(times):.2f} s in the median, and {max(times):.2f} s at worst.")
    print(f"The Runs page was seen in {len({one.size for one in visits if one.view == 'runs'})} states.")
    for error, count in errors.most_common(5):
        print(f"{count} × {error}")
    return int(bool(errors) or run.returncode != 0)


if __name__ == "__main__":
    sys.exit(main())
