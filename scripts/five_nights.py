"""Plays five nights of .github/workflows/nightly.yml on a throwaway clone of HEAD, and checks what comes of them.

Usage: python scripts/five_nights.py FOLDER. It keeps each job's clone, log and summary there, and exits 1 on a miss.
"""

import json
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

from workflow_player import Job, Night

from longwatch.results.alerts import find_regressions
from longwatch.results.records import Kind, RunStatus
from longwatch.results.settings import Settings
from longwatch.results.store import Store

NUM_CELLS = 4
PROFILE = 'model = "builtin:tiny"\n[[inference]]\ncontext_length = [16, 32, 48, 64]\noutput_tokens = 1\n'
# This tries the nightly machinery and not the detector, so it must pass on a busy machine too.
THRESHOLD = "\n[tool.longwatch]\nthreshold = 900\n"
REGRESSION = """
def _slowed(step):
    def slow_step(self):
        __import__("time").sleep(0.2)
        return step(self)

    return slow_step


LLM.step = _slowed(LLM.step)
"""


def git(folder: Path, *arguments: str | Path) -> str:
    identity = ["-c", "user.name=Longwatch", "-c", "user.email=longwatch@localhost", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", "-C", folder, *identity, *arguments], text=True).strip()


def land(clone: Path, subject: str, additions: dict[str, str]) -> str:
    for name, text in additions.items():
        with (clone / name).open("a") as file:
            file.write(text)
    git(clone, "add", "--all")
    git(clone, "commit", "--quiet", "--message", subject)
    git(clone, "push", "--quiet", "origin", "HEAD")
    return git(clone, "rev-parse", "HEAD")


def start_webhook(messages: list[Any]) -> str:
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    server = HTTPServer(("127.0.0.1", 0), Receiver)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/hook"


def main(folder: Path) -> int:
    folder.mkdir(parents=True)
    remote, clone = folder / "remote.git", folder / "developer"
    git(folder, "clone", "--quiet", "--bare", "--single-branch", Path(__file__).absolute().parent.parent, remote)
    git(folder, "clone", "--quiet", remote, clone)
    messages: list[Any] = []
    settings = {"vars.LONGWATCH_PROFILE": "five.toml", "secrets.LONGWATCH_WEBHOOK_URL": start_webhook(messages)}
    nights: list[tuple[list[Job], Job]] = []

    def night(**faults: Any) -> None:
        nights.append(Night(folder / f"night-{len(nights) + 1}", remote, settings, **faults).play())
        shards, publisher = nights[-1]
        failed = [step for job in (*shards, publisher) for step in job.failed_steps]
        print(f"Night {len(nights)}. Failed steps: {failed}\n{publisher.summary}", flush=True)

    commits = [land(clone, "Add a small profile", {"five.toml": PROFILE, "pyproject.toml": THRESHOLD})]
    night()
    commits += [land(clone, "Change a note", {"NOTES": "one\n"})]
    night()
    night()
    commits += [planted := land(clone, "Slow every step down", {"engine/llm.py": REGRESSION})]
    commits += [land(clone, "Change the note again", {"NOTES": "two\n"})]
    night(kill_at={0: "Cell 2 of"})
    commits += [land(clone, "Change the note once more", {"NOTES": "three\n"})]
    night()

    # What a newcomer gets from the remote, with none of the runners' files.
    subprocess.run([sys.executable, "-m", "longwatch.cli", "pull", "--db", "final.db"], cwd=clone, check=True)
    store = Store.open(clone / "final.db")
    runs, alerts = store.runs(), find_regressions(store, Settings.load(clone)).alerts
    timed = [one.id for one in store.series.values() if one.kind is Kind.LATENCY and one.name == "time_to_first_token"]
    executions = Counter(point.num_executions for one in timed for point in store.history(one))
    failed_steps = [[step for job in (*shards, last) for step in job.failed_steps] for shards, last in nights]
    checks = {
        "one machine, under 8 host names": (len(store.machines), len({run.host for run in runs})) == (1, 8),
        "exactly the five commits": [commit.hash for commit in store.commits] == commits,
        "each cell once at each commit": (len(timed), executions) == (NUM_CELLS, {1: NUM_CELLS * len(commits)}),
        "night 3 measured nothing": all("No new commit" in job.log for job in nights[2][0]),
        "night 4 lost one run": [run.status for run in runs].count(RunStatus.INCOMPLETE) == 1,
        "night 4 alone missed cells": ["Missing:" in last.summary for _, last in nights] == [0, 0, 0, 1, 0],
        "night 5 resumed": "Resuming: 1 of" in nights[4][0][0].log,
        "only the kill and the verdict failed a step": failed_steps == [[], [], [], ["measure"], ["verdict"]],
        "a report every night": all((last.folder / "report.html").is_file() for _, last in nights),
        "one alert, at the planted commit": [(one.commit.hash, one.state) for one in alerts]
        == [(planted, "confirmed")],
        "the webhook had it once": [message["commit"] for message in messages] == [planted],
    }
    for name, holds in checks.items():
        print(f"{'ok  ' if holds else 'MISS'} {name}")
    return int(not all(checks.values()))


if __name__ == "__main__":
    if len(sys.argv) != 2 or Path(sys.argv[1]).exists():
        sys.exit("Usage: python scripts/five_nights.py FOLDER, where FOLDER does not exist yet.")
    sys.exit(main(Path(sys.argv[1]).absolute()))
