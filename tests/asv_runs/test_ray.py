"""`longwatch run --ray`. Ray runs only in other processes, and only on loopback."""

import os
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from longwatch.cli.run import with_ray_address
from longwatch.measure.runner.ray import node
from longwatch.results.exchange.export import export_rows
from longwatch.results.records import RunStatus
from longwatch.results.store.database import Database

needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="needs the optional extra 'ray'")

# The doomed node finishes one cell and hangs in its second. The other waits for that.
WAITS_FOR_THE_KILL = """node, flag = os.environ.get("TOY_NODE"), os.environ["TOY_LOG"] + ".doomed"
    if node == "doomed" and number == 0 and os.path.exists(flag + ".once"): open(flag, "w").close(); time.sleep(300)
    if node == "doomed": open(flag + ".once", "w").close(); node = "released"
    any(node != "survivor" or os.path.exists(flag) or time.sleep(0.05) for _ in range(6000))
    assert not node or not __file__.startswith(os.environ["TOY_ROOT"])"""


@pytest.fixture(autouse=True)
def ray_of_its_own(monkeypatch):
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        monkeypatch.delenv(name)
    # Each of Ray's dozen processes would compile it afresh.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    # Ray's sockets need a shorter path than pytest's folders have.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        yield


def start(*arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *arguments], text=True, **pipes)


def wait_for_file(path, process):
    deadline = time.monotonic() + 280
    while not os.path.exists(path):
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.05)


def cells(path):
    rows = (row for row in export_rows(Database(path)) if row["kind"] != "probe")
    fields = ("commit", "environment", "benchmark", "params", "status", "samples")
    return sorted(str([row[field] for field in fields]) for row in rows)


def addresses_and_commands(process):
    """Every address that the process and its descendants listen on or talk to, and their command lines."""
    addresses, commands = set(), []
    for one in [root := psutil.Process(process.pid), *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            commands.append(" ".join(one.cmdline()))
            addresses |= {end.ip for link in one.net_connections() for end in (link.laddr, link.raddr) if end}
    return {address.removeprefix("::ffff:") for address in addresses}, "\n".join(commands)


@needs_ray
@pytest.mark.skipif(sys.platform != "linux", reason="gives one node fewer cores, which needs Linux")
@pytest.mark.slow
def test_two_nodes_of_which_one_is_killed_midway_give_the_cells_of_a_serial_run(toy, longwatch, monkeypatch):
    toy.write({"mine.toml": "[[toy]]\ncontext_length = [1, 2, 3]\n"})
    toy.commit_toy("10 * length + number"), toy.commit_toy("20 * length", before=WAITS_FOR_THE_KILL)
    monkeypatch.setenv("TOY_ROOT", str(toy.root))
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    with start(Path(__file__).with_name("loopback_cluster.py")) as cluster:
        assert longwatch("run", "ALL", "--profile", "mine.toml", "--db", "serial.db")[0] == 0
        address = cluster.stdout.readline().strip()
        assert address.startswith("127.0.0.1:"), cluster.communicate()
        with start("-m", "longwatch.cli", "run", "ALL", "--profile", "mine.toml", "--ray", address) as run:
            try:
                wait_for_file(os.environ["TOY_LOG"] + ".doomed", run)
                print("kill", file=cluster.stdin, flush=True)
                _, err = run.communicate(timeout=280)
            finally:
                run.kill()
        cluster.communicate(timeout=120)

    assert run.returncode == 0, err
    assert err.count("trying again") == 1
    assert len(cells("serial.db")) == 18 and cells("longwatch.db") == cells("serial.db")
    store, num_cores = toy.store(), len(os.sched_getaffinity(0))
    assert {run.status for run in store.runs()} == {RunStatus.COMPLETE}
    cores = [run.machine.hardware["cores"] for run in store.runs() for _ in store.cell_outcomes(run)]
    assert sorted(cores) == [1] + [num_cores] * 5
    assert longwatch("run", "NEW", "--profile", "mine.toml", "--ray", address)[2] == "No new commit to measure.\n"
    assert {row["details"]["node"] for row in toy.rows("toy.latency")} == {socket.gethostname()}


@needs_ray
@pytest.mark.slow
def test_a_local_cluster_stays_on_loopback_and_ends_with_a_killed_run(toy):
    toy.commit_toy(before="if length == 2: open(os.environ['TOY_LOG'] + '.busy', 'w').close(); time.sleep(300)")
    with start("-m", "longwatch.cli", "run", "--ray") as run:
        try:
            wait_for_file(os.environ["TOY_LOG"] + ".busy", run)
            addresses, commands = addresses_and_commands(run)
            processes = psutil.Process(run.pid).children(recursive=True)
        finally:
            run.kill()

    assert addresses and addresses <= {"127.0.0.1", "::1"}
    # That process is the one that asks the clouds' metadata services.
    assert "raylet" in commands and "dashboard.py" not in commands
    assert [row["value"] for row in toy.rows("toy.latency")] == [10]
    deadline = time.monotonic() + 120
    while processes and time.monotonic() < deadline:
        processes = [one for one in psutil.wait_procs(processes, 0.2)[1] if not is_zombie(one)]
    assert not processes


def is_zombie(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@needs_ray
def test_an_address_that_is_malformed_or_does_not_answer_is_refused_at_once():
    from longwatch.measure.runner.ray.cluster import connected
    from longwatch.results.errors import ResultsError

    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        for address, message in [
            (f"127.0.0.1:{unanswered.getsockname()[1]}", "No Ray cluster answers"),
            ("127.0.0.1:port", "Bad Ray address"),
            ("ray://127.0.0.1:1", "Bad Ray address"),
        ]:
            with pytest.raises(ResultsError, match=message), connected(address):
                pass


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ("--ray", "--ray=local"),
        ("--ray NEW", "--ray=local NEW"),
        ("--ray --model=builtin:tiny", "--ray=local --model=builtin:tiny"),
        ("--ray head:6379 NEW", "--ray head:6379 NEW"),
        ("NEW --ray auto", "NEW --ray auto"),
    ],
)
def test_the_address_after_ray_is_optional(typed, read):
    assert with_ray_address(typed.split()) == read.split()


def test_a_node_unpacks_on_a_python_whose_tarfile_has_no_filters(tmp_path, monkeypatch):
    extractall = tarfile.TarFile.extractall
    monkeypatch.delattr(tarfile, "tar_filter", raising=False)
    monkeypatch.setattr(tarfile.TarFile, "extractall", lambda self, path: extractall(self, path))  # as in 3.11.2
    (tmp_path / "sent").mkdir()
    (tmp_path / "sent/link").symlink_to("../engine")

    node._unpack(node._pack(tmp_path / "sent"), tmp_path / "received")

    assert os.readlink(tmp_path / "received/link") == "../engine"
