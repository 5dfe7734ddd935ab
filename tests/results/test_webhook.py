"""`longwatch notify`, against a receiver on loopback."""

import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from stored_results import LATENCY, STEPS, commit, sha

from longwatch.cli import main

SECRET = "s3cr3t-t0ken"


@pytest.fixture
def hook(monkeypatch):
    """Answers with its `statuses` in turn, where None hangs up, and then with 200."""
    state = SimpleNamespace(messages=[], statuses=[])

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = state.statuses.pop(0) if state.statuses else 200
            state.messages += [message] * (status == 200)
            if status:
                self.send_response(status, f"No such hook as {self.path}")
                self.send_header("Location", self.path)
                self.end_headers()

        def do_GET(self):
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("LONGWATCH_WEBHOOK_URL", f"http://127.0.0.1:{server.server_port}/{SECRET}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield state
        server.shutdown()


def commits_sent(hook):
    return [message["commit"] for message in hook.messages]


@pytest.mark.both_databases
def test_each_alert_is_sent_once_across_nights_and_merges(stored, hook):
    stored.history({STEPS: [1, 2]})
    assert [main(["notify"]), main(["notify"])] == [0, 0]
    stored.history({STEPS: [3, 3]}, start=2)
    assert main(["notify"]) == 0
    assert main(["db", "backup", "copy.db"]) == main(["import", "copy.db", "--db", "merged.db"]) == 0
    assert main(["notify", "--db", "merged.db"]) == 0

    assert commits_sent(hook) == [sha(1), sha(2)]
    assert [(row["benchmark"], row["ratio"]) for row in hook.messages[0]["rows"]] == [("suite.steps", 2)]


def test_an_alert_that_moves_into_its_gap_is_not_news(stored, hook):
    stored.writer.record_commits("demo", map(commit, range(5)))
    stored.history({STEPS: [1]}), stored.history({STEPS: [2]}, start=4)
    assert main(["notify"]) == 0
    stored.history({STEPS: [2, 2, 2]}, start=1)

    assert main(["notify"]) == 0

    assert (commits_sent(hook), stored.regressions().alerts[0].commit.hash) == ([sha(4)], sha(1))


@pytest.mark.parametrize(("flags", "sent_at_first"), [([], []), (["--suspected"], [sha(1)])])
def test_a_suspected_alert_waits_for_its_confirmation_unless_asked_for(stored, hook, flags, sent_at_first):
    stored.history({LATENCY: [1, 2]})
    assert (main(["notify", *flags]), commits_sent(hook)) == (0, sent_at_first)
    stored.history({LATENCY: [2, 2]}, start=2)
    assert (main(["notify", *flags]), commits_sent(hook)) == (0, [sha(1)])


@pytest.mark.parametrize("status", [500, 302, None])
def test_a_failed_delivery_is_sent_next_time_and_the_url_is_never_shown_or_stored(
    stored, hook, capsys, status, tmp_path
):
    stored.history({STEPS: [1, 2, 3]})
    hook.statuses.append(status)

    assert (main(["notify"]), commits_sent(hook)) == (2, [sha(2)])
    assert (main(["notify"]), commits_sent(hook)) == (0, [sha(2), sha(1)])

    shown = "".join(capsys.readouterr())
    assert "Could not send" in shown and SECRET not in shown and "127.0.0.1" not in shown
    assert not any(SECRET.encode() in path.read_bytes() for path in tmp_path.glob("longwatch.db*"))


@pytest.mark.parametrize("url", ["file:///{}", "{}", "http://[{}", "http://me:{}@127.0.0.1/", "http://127.0.0.1/a {}"])
def test_a_malformed_url_is_refused_without_being_shown(stored, monkeypatch, capsys, url):
    monkeypatch.setenv("LONGWATCH_WEBHOOK_URL", url.format(SECRET))

    assert main(["notify"]) == 2

    err = capsys.readouterr().err
    assert "must be an http" in err and SECRET not in err


def test_without_a_url_nothing_counts_as_sent_and_a_subject_stays_text(stored, monkeypatch, capsys):
    monkeypatch.setenv("LONGWATCH_WEBHOOK_URL", "")
    stored.run(0, {STEPS: 1})
    stored.run(replace(commit(1), subject="<!channel> @all"), {STEPS: 2})

    assert [main(["notify"]), main(["notify", "--dry-run"])] == [0, 0]

    assert json.loads(capsys.readouterr().out)["text"].splitlines() == [
        f"demo: confirmed regression in counter at {sha(1)[:8]} &lt;!channel&gt; @\u200ball",
        "• suite.steps: 1 → 2 (2.00×)",
    ]
