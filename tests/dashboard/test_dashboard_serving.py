"""The routes, the rules of access, and the two commands."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import pytest
from dashboard_history import MACHINE, PROJECT, commit, source

from longwatch.cli import main
from longwatch.dashboard import snapshot as snapshot_module
from longwatch.dashboard.access import Access
from longwatch.dashboard.app import build_app
from longwatch.results.records import Measurement, Metric, Run
from longwatch.results.store.database import Database
from longwatch.results.store.writer import Writer

DECISION = {"project": PROJECT, "alert": commit(1).hash, "accepted": True, "note": "=SUM(A1)"}
PUBLIC = "0.0.0.0"  # Only named in these tests, never bound.


def add_point(path, index, value, project=PROJECT):
    run = Run(project, commit(index), MACHINE)
    Writer(Database(path, create=True)).import_runs([(run, [Measurement(Metric("parse"), value)])])


@pytest.fixture
def database(tmp_path):
    add_point(tmp_path / "two.db", 0, 1.0)
    add_point(tmp_path / "two.db", 1, 2.0)
    return tmp_path / "two.db"


def client(database, access=None, prefix="/"):
    return build_app(source(database), access, prefix).test_client()


@pytest.mark.parametrize(
    ("access", "headers", "is_allowed"),
    [
        (Access(), {}, True),
        (Access(), {"Origin": "http://localhost", "Sec-Fetch-Site": "same-origin"}, True),
        (Access(), {"Origin": "http://elsewhere.example"}, False),
        (Access(), {"Origin": "http://localhost:3000"}, False),
        (Access(), {"Origin": "null"}, False),
        (Access(), {"Origin": "http://localhost:3000", "Sec-Fetch-Site": "same-site"}, False),
        (Access(), {"Host": "elsewhere.example", "Origin": "http://elsewhere.example"}, False),
        (Access(allowed_hosts=("perf.example",)), {"Host": "perf.example", "Origin": "https://perf.example"}, True),
        (Access(allowed_hosts=("perf.example",)), {"Origin": "http://perf.example"}, True),
        (Access(PUBLIC), {}, False),
        (Access(PUBLIC), {"Authorization": "Bearer "}, False),
        (Access(PUBLIC, "secret"), {}, False),
        (Access(PUBLIC, "secret"), {"Authorization": "Bearer wröng"}, False),
        (Access(PUBLIC, "secret"), {"Authorization": "Bearer secret"}, True),
        (Access(PUBLIC, "secret"), {"Authorization": "Bearer secret", "Origin": "http://elsewhere.example"}, False),
        (Access(token="secret"), {}, False),
    ],
)
def test_a_write_needs_the_same_origin_and_loopback_or_the_token(database, access, headers, is_allowed):
    response = client(database, access).post("/triage", json=DECISION, headers=headers)
    assert response.status_code == (200 if is_allowed else 403)
    assert len(source(database).snapshot().store.triage()) == is_allowed


def test_a_private_dashboard_answers_to_local_names_only_and_a_public_one_to_any(database):
    headers = {"Host": "perf.example:8050"}
    refused = client(database).get("/regressions.csv", headers=headers)
    assert (refused.status_code, refused.text.endswith("--allow-host perf.example")) == (403, True)
    assert "parse" in client(database, Access(PUBLIC)).get("/regressions.csv", headers=headers).text


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ([], 400),
        (DECISION | {"accepted": "yes"}, 400),
        (DECISION | {"note": "n" * 2001}, 400),
        (DECISION | {"alert": "gone"}, 409),
    ],
)
def test_a_malformed_decision_is_refused_and_stores_nothing(database, body, status):
    assert client(database).post("/triage", json=body).status_code == status
    assert source(database).snapshot().store.triage() == []


@pytest.mark.parametrize(
    ("kinds", "status"),
    [
        ([{"kind": "latency", "count": 1, "size": 0.69}], 200),
        ([{"kind": "latency", "count": 1, "size": 0.14}], 409),
        ([{"kind": "latency", "count": 0, "size": 0.69}], 409),
        ([{"kind": "memory", "count": 1, "size": 0.69}], 409),
        ([], 400),
        ("latency", 400),
    ],
)
def test_a_decision_is_stored_only_if_the_alert_is_still_as_the_dialog_listed_it(database, kinds, status):
    assert client(database).post("/triage", json=DECISION | {"kinds": kinds}).status_code == status
    assert len(source(database).snapshot().store.triage()) == (status == 200)


def test_a_note_cannot_become_a_formula_in_the_download(database):
    browser = client(database)
    browser.post("/triage", json=DECISION)
    assert ",'=SUM(A1)," in browser.get("/regressions.csv?state=accepted").text


def test_everything_lies_under_the_prefix(database):
    browser = client(database, prefix="/perf/")
    assert 'src="/perf/assets/navigation.js' in browser.get("/perf/runs").text
    assert browser.get("/").location == "/perf/"
    assert browser.get("/perf/runs/?run=1").location == "/perf/runs?run=1"
    assert browser.get("/perf/healthz").text == browser.get("/healthz").text == "ok"
    assert browser.get("/runs.csv").status_code == 404


def test_health_fails_once_the_database_is_unreadable(database):
    browser = client(database)
    assert browser.get("/healthz").status_code == 200
    database.write_bytes(b"not a database" * 100)
    assert browser.get("/healthz").status_code == 503
    assert "is not a SQLite database" in browser.get("/runs.csv").text


def test_readers_share_one_analysis_until_new_results_arrive(database, monkeypatch):
    calls, real = [], snapshot_module.find_regressions
    monkeypatch.setattr(snapshot_module, "find_regressions", lambda *given: calls.append(1) or real(*given))
    shared = source(database)
    with ThreadPoolExecutor(20) as pool:
        counts = list(pool.map(lambda _: shared.snapshot().regressions.num_commits, range(20)))
    assert (counts, len(calls)) == ([2] * 20, 1)
    add_point(database, 2, 2.0)
    assert shared.snapshot().regressions.num_commits == 3


def test_the_url_chooses_among_several_projects(database):
    add_point(database, 0, 7.0, project="other")
    assert "parse,7.0," in client(database).get("/history.csv?project=other").text
    assert "parse,2.0," in client(database).get("/history.csv").text


def test_the_command_serves_on_loopback_without_importing_torch(database):
    command = [sys.executable, "-X", "importtime", "-m", "longwatch.cli", "dashboard", "--port", "0", "--db", database]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            imported = []
            while (line := process.stderr.readline()).startswith("import time"):
                imported.append(line.rpartition("|")[2].strip())
            address = line.split()[4]
            with urlopen(f"{address}healthz") as response:
                assert (response.read(), response.headers["Server"]) == (b"ok", "longwatch")
        finally:
            process.terminate()
    assert address.startswith("http://127.0.0.1:")
    assert "dash" in imported
    assert "torch" not in imported


def test_a_busy_port_is_one_clear_line(database, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["dashboard", "--db", str(database), "--port", str(port)]) == 2
    assert (
        capsys.readouterr().err
        == f"longwatch: port {port} is in use; stop what uses it, or choose another with --port\n"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dashboard", "--db", "notes.txt"], "is not a SQLite database"),
        (["dashboard", "--project", "unknown"], "has no project 'unknown'"),
        (["dashboard", "--prefix", "/a b/<c>"], "is not a plain URL path"),
        (["dashboard", "--port", "70000"], "--port"),
        (["report", "--output", "two.db"], "is not the name of an HTML file"),
        (["report", "--output", "notes.txt/report.html"], "cannot write"),
        (["report", "--output", "report.html", "--db", "absent.db"], "no results in"),
    ],
)
def test_bad_input_is_one_clear_line(database, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(database.parent)
    monkeypatch.setenv("LONGWATCH_DB", str(database))
    database.with_name("notes.txt").write_text("These are notes, and no database at all.\n" * 9)
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
