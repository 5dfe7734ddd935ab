"""Five nights of the nightly workflow on a clone of HEAD. Each job's clone, log and summary stay in `tmp_path`."""

import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from toy_project import ROOT, Project
from workflow_player import Night

from longwatch.results.alerts import find_regressions
from longwatch.results.records import RunStatus
from longwatch.results.settings import Settings
from longwatch.results.store import Store

NUM_CELLS = 4
PROFILE = 'model = "builtin:tiny"\n[[inference]]\ncontext_length = [16, 32, 48, 64]\noutput_tokens = 1\n'
REGRESSION = """
def _slowed(step):
    def slow_step(self):
        __import__("time").sleep(0.02)
        return step(self)

    return slow_step


LLM.step = _slowed(LLM.step)
"""


@pytest.fixture
def webhook():
    """Its URL, and the messages that it has received."""
    messages = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/hook", messages
        server.shutdown()


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_five_nights_store_each_cell_once_and_report_the_one_regression_once(tmp_path, webhook, longwatch, monkeypatch):
    remote, clone = tmp_path / "remote.git", Project(tmp_path / "developer")
    Project(tmp_path).git("clone", "--bare", "--single-branch", ROOT, remote)
    Project(tmp_path).git("clone", remote, clone.root)
    url, messages = webhook
    settings = {"vars.LONGWATCH_PROFILE": "five.toml", "secrets.LONGWATCH_WEBHOOK_URL": url}
    commits, nights = [], []

    def land(subject, additions):
        for name, text in additions.items():
            with (clone.root / name).open("a") as file:
                file.write(text)
        commits.append(clone.commit(subject=subject))
        clone.git("push", "origin", "HEAD")
        return commits[-1]

    def night(**faults):
        nights.append(Night(tmp_path / f"night-{len(nights) + 1}", remote, settings, **faults).play())

    land("Add a small profile", {"five.toml": PROFILE})
    night()
    land("Change a note", {"NOTES": "one\n"})
    night()
    night()
    planted = land("Slow every step down", {"engine/llm.py": REGRESSION})
    land("Change the note again", {"NOTES": "two\n"})
    night(kill_at={0: "Cell 1 of"})
    land("Change the note once more", {"NOTES": "three\n"})
    night()

    failed_steps = [[step for job in (*shards, publisher) for step in job.failed_steps] for shards, publisher in nights]
    assert failed_steps == [[], [], [], ["measure", "verdict"], ["verdict"]]
    assert all("No new commit" in shard.log for shard in nights[2][0])
    assert ["Missing:" in publisher.summary for _, publisher in nights] == [False, False, False, True, False]
    assert "Resuming: 1 of" in nights[4][0][0].log
    assert all((publisher.folder / "report.html").is_file() for _, publisher in nights)

    # What a newcomer gets from the remote, with none of the runners' files.
    monkeypatch.chdir(clone.root)
    assert longwatch("pull")[0] == 0
    store = Store.open()
    assert (len(store.machines), len({run.host for run in store.runs()})) == (1, 8)
    assert [run.status for run in store.runs()].count(RunStatus.INCOMPLETE) == 1
    assert [commit.hash for commit in store.commits] == commits
    timed = [series.id for series in store.series.values() if series.benchmark == "inference.time_to_first_token"]
    executions = Counter(point.num_executions for one in timed for point in store.history(one))
    assert (len(timed), executions) == (NUM_CELLS, {1: NUM_CELLS * len(commits)})
    alerts = find_regressions(store, Settings.load(clone.root)).alerts
    assert [alert.commit.hash for alert in alerts if alert.state == "confirmed"] == [planted]
    assert [(message["commit"], "slow_step (engine/llm.py" in message["text"]) for message in messages] == [
        (planted, True)
    ]
