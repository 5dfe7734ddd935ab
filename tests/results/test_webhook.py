"""`longwatch notify`, against a receiver on loopback."""

import json
import os
import re
import threading
import time
from dataclasses import replace
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from stored_results import LATENCY, STEPS, commit, metric, sha

from longwatch.cli import main
from longwatch.results.records import Kind
from longwatch.results.reports import webhook

SECRET = "s3cr3t-t0ken"


@pytest.fixture
def hook(monkeypatch):
    """Answers with its `statuses` in turn, where None hangs up, and then with 200."""
    state = SimpleNamespace(messages=[], statuses=[], paths=[], sizes=[], retry_after="", waits=[])

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = state.statuses.pop(0) if state.statuses else 200
            state.messages += [message] * (status == 200)
            state.paths.append(self.path), state.sizes.append(int(self.headers["Content-Length"]))
            if status:
                self.send_response(status, f"No such hook as {self.path}")
                self.send_header("Location", self.path)
                self.send_header("Retry-After", state.retry_after)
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
        monkeypatch.setattr(webhook, "time", SimpleNamespace(time=time.time, sleep=state.waits.append))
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
        f"demo: The number of steps is up 100%, since {sha(1)[:8]} (&lt;!channel&gt; @\u200ball)",
        "To compare the stored results:",
        f"`longwatch compare {sha(0)[:8]} {sha(1)[:8]} --bench suite.steps`",
        "If the change is intended:",
        f"`longwatch accept {sha(1)[:8]}`",
        "• The number of steps is up 100%: 1 → 2",
    ]


def test_a_second_regression_in_a_gap_that_was_sent_is_news(stored, hook):
    stored.writer.record_commits("demo", map(commit, range(5)))
    stored.history({STEPS: [10]}), stored.history({STEPS: [40]}, start=4)
    assert main(["notify"]) == 0
    stored.history({STEPS: [12, 12, 40]}, start=1)

    assert [main(["notify"]), main(["notify"])] == [0, 0]

    assert commits_sent(hook) == [sha(4), sha(1)]


@pytest.mark.parametrize("is_accepted", [False, True])
@pytest.mark.parametrize(
    ("later", "is_news"),
    [
        ({STEPS: (10, 60)}, True),
        ({metric("calls", Kind.COUNTER, "count"): (10, 40)}, True),
        ({metric("calls", Kind.COUNTER, "count"): (10, 12)}, False),
        ({LATENCY: (1.0, "SIGSEGV")}, True),
    ],
)
def test_an_alert_that_grows_is_sent_again_once(stored, hook, is_accepted, later, is_news):
    stored.history({STEPS: [10, 12]})
    assert main(["notify"]) == 0
    assert not is_accepted or main(["accept", sha(1)]) == 0
    stored.history(later)

    assert main(["notify"]) == main(["import", str(stored.path), "--db", "merged.db"]) == 0
    assert main(["notify"]) == main(["notify", "--db", "merged.db"]) == 0

    assert [message["grown"] for message in hook.messages] == [False, True][: 1 + is_news]
    assert len({message["id"] for message in hook.messages}) == 1 + is_news


def test_a_second_regression_that_joins_from_a_shard_is_news(stored, hook):
    other = metric("steps", Kind.COUNTER, "count", size=2)
    stored.history({STEPS: [100, 150, 150], other: [100, None, None]})
    assert main(["notify"]) == 0
    stored.run(3, {other: 210})

    assert (main(["notify"]), commits_sent(hook)) == (0, [sha(1), sha(1)])

    lines = hook.messages[1]["text"].splitlines()
    assert lines[0].startswith("demo, worse than reported before: The number of steps is up 110% (size=2)")
    assert lines[-2].endswith(f"100 → 210; not measured until {sha(3)[:8]}")


def test_the_text_gives_the_cause_and_makes_no_link_but_the_commits(stored, hook):
    phase = metric("ttft.attention", Kind.PHASE)
    subject = "[fix](https://a.example) www.b.example <https://c.example|see>"
    stored.writer.record_commits("demo", [commit(0), commit(1)])
    stored.run(0, {LATENCY: 1.0, phase: 0.5}, packages={"torch": "2.0"})
    slow = replace(commit(2), subject=subject, url="https://forge.example/commit/2")
    stored.run(slow, {LATENCY: 2.0, phase: 1.5}, packages={"torch": "2.1"})

    assert main(["notify", "--suspected"]) == 0

    [message] = hook.messages
    for part in ("attention grew by 1 s", f"May also be the cause: {sha(1)[:8]}", "torch 2.0"):
        assert part in message["text"]
    assert re.findall(r"\w+://\S+|www\.|\]\(|<", message["text"]) == [slow.url]
    assert (message["subject"], message["rows"][0]["explanation"]["phase"]) == (subject, "attention")


def send_a_huge_alert(stored, monkeypatch, path):
    monkeypatch.setenv("LONGWATCH_WEBHOOK_URL", os.environ["LONGWATCH_WEBHOOK_URL"].removesuffix(f"/{SECRET}") + path)
    cells = [metric("*😀" * 400, Kind.COUNTER, "count", name_=f"{index}" + "*😀" * 400) for index in range(60)]
    stored.run(0, dict.fromkeys(cells, 1))
    subject = "@everyone **now** <@123>"
    stored.run(replace(commit(1), subject=subject, url="https://forge.example/1"), dict.fromkeys(cells, 2))
    assert main(["notify"]) == 0


def test_discord_gets_its_own_payload_within_its_limit(stored, hook, monkeypatch):
    send_a_huge_alert(stored, monkeypatch, "/api/webhooks/123/token?thread_id=4")

    [message] = hook.messages
    assert hook.paths == ["/api/webhooks/123/token?thread_id=4&wait=true"]
    assert 1900 < len(message["content"].encode("utf-16-le")) / 2 <= 2000
    assert message["content"].splitlines()[0].endswith("@\u200beveryone \\*\\*now\\*\\* \\<@\u200b123\\>)")
    assert message["content"].endswith("…\nhttps://forge.example/1")
    assert message["allowed_mentions"] == {"parse": []}


@pytest.mark.parametrize(
    ("path", "service"),
    [("/powerautomate/automations/direct/workflows/a1/triggers/manual/paths/invoke?sig=x", ""), ("/relay", "Teams")],
)
def test_teams_gets_an_adaptive_card_within_its_limit(stored, hook, monkeypatch, path, service):
    monkeypatch.setenv("LONGWATCH_WEBHOOK_SERVICE", service)
    send_a_huge_alert(stored, monkeypatch, path)

    [message] = hook.messages
    [attachment] = message["attachments"]
    card = attachment["content"]
    assert (message["type"], attachment["contentType"]) == ("message", "application/vnd.microsoft.card.adaptive")
    assert (card["type"], card["actions"][0]["url"]) == ("AdaptiveCard", "https://forge.example/1")
    assert {block["type"] for block in card["body"]} == {"RichTextBlock"}
    assert "**now** <@\u200b123>" in card["body"][0]["inlines"][0]["text"]
    assert hook.sizes[0] <= 28_000 and hook.paths == [path] and message["commit"] == sha(1)


def test_an_unknown_service_is_refused(stored, hook, monkeypatch, capsys):
    monkeypatch.setenv("LONGWATCH_WEBHOOK_SERVICE", "irc")
    assert main(["notify"]) == 2
    assert "slack, teams, discord" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("retry_after", "num_refusals", "waits", "code"),
    [
        ("7", 2, [7, 7], 0),
        ("0.5", 1, [0.5], 0),
        (formatdate(1_000_030, usegmt=True), 1, [30], 0),
        ("soon", 1, [1], 0),
        ("3600", 1, [], 2),
        ("50", 3, [50, 50], 2),
        ("0", 5, [0] * 4, 2),
    ],
)
def test_a_busy_webhook_is_waited_for_within_a_bound(stored, hook, retry_after, num_refusals, waits, code):
    stored.history({STEPS: [1, 2, 3]})
    hook.statuses, hook.retry_after, webhook.time.time = [429] * num_refusals, retry_after, lambda: 1_000_000

    assert (main(["notify"]), hook.waits, len(hook.messages)) == (code, waits, 0 if code else 2)

    assert (main(["notify"]), commits_sent(hook)) == (0, [sha(1), sha(2)])
