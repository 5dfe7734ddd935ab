"""A throwaway PostgreSQL. It listens only on a socket in a private folder, and asks for a password."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

PASSWORD = "throwaway-s3cret"


@dataclass(frozen=True)
class Server:
    folder: Path

    def url(self, database="postgres", user="tester", password=PASSWORD):
        return f"postgresql://{user}:{password}@/{database}?host={self.folder}&port=5432"

    def connect(self, database="postgres"):
        import psycopg

        return psycopg.connect(self.url(database), autocommit=True)

    def execute(self, sql):
        with self.connect() as connection:
            connection.execute(sql)

    def new_schema(self):
        """The URL of an empty schema, which is much quicker to make than a database."""
        name = unused_name()
        self.execute(f"CREATE SCHEMA {name}")
        return f"{self.url()}&options=-csearch_path%3D{name}"


def unused_name():
    return f"test_{uuid.uuid4().hex}"


def why_unavailable():
    if _programs() is None:
        return "PostgreSQL is not installed"
    return None if find_spec("psycopg") else "psycopg is not installed"


@contextmanager
def running_server():
    programs = _programs()
    # Not under pytest's folder, which only its owner may enter, and whose path may be too long for a socket.
    with tempfile.TemporaryDirectory(prefix="longwatch-pg-", dir="/tmp") as name:
        folder = Path(name)
        (folder / "password").write_text(PASSWORD)
        options = {"cwd": folder, "stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (folder, folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        setup = ["-D", "data", "-U", "tester", "-A", "password", "--pwfile=password", "-EUTF8", "--no-locale", "-N"]
        settings = ["--listen_addresses=", "--port=5432", "--fsync=off", "--shared_buffers=16MB", "--jit=off"]
        with open(folder / "log", "w") as log:
            done = subprocess.run([programs / "initdb", *setup], stdout=log, **options)
            assert done.returncode == 0, (folder / "log").read_text()
            command = [programs / "postgres", "-D", "data", "-k", folder, *settings]
            process = subprocess.Popen(command, stdout=log, **options)
        try:
            yield _when_ready(Server(folder), process)
        finally:
            process.send_signal(signal.SIGQUIT)
            process.wait()


def _when_ready(server, process):
    import psycopg

    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        try:
            server.execute("SELECT 1")
            return server
        except psycopg.OperationalError:
            time.sleep(0.05)
    raise AssertionError((server.folder / "log").read_text())


def _programs():
    """Debian keeps them off the PATH."""
    found = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=shutil.which("initdb"))
    return Path(found).resolve().parent if found else None
