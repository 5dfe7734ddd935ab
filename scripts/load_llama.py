"""Measures a real llama-server with two threads and with one. Exits 1 unless `compare` calls that a regression."""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

LONGWATCH = [sys.executable, "-m", "longwatch.cli"]
WORKLOAD = "--context-length 32 --output-tokens 8 --requests 1 --repeats 8"


def measure(server: str, model: Path, threads: int, db: Path) -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    serve = [server, "--model", str(model), *f"--host 127.0.0.1 --port {port} --threads {threads} -c 1024".split()]
    # A build with MKL has that library's threads as well.
    environ, log_path = os.environ | {"MKL_NUM_THREADS": str(threads)}, db.with_suffix(".log")
    with log_path.open("w") as log, subprocess.Popen(serve, stdout=log, stderr=log, env=environ) as process:
        try:
            filing = f"--project llama.cpp --commit threads-{threads} --pid {process.pid} --wait 60"
            load = ["load", f"http://127.0.0.1:{port}", *WORKLOAD.split(), *filing.split(), "--db", str(db)]
            code = subprocess.run([*LONGWATCH, *load]).returncode
        finally:
            process.terminate()
    if code:
        print(log_path.read_text(errors="replace")[-2000:], file=sys.stderr)
    return code


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("--server", default="llama-server", help="the program to run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder) / "llama.db"
        if any(measure(arguments.server, arguments.model, threads, db) for threads in (2, 1)):
            return 1
        verdict = subprocess.run([*LONGWATCH, "compare", "threads-2", "threads-1", "--all", "--db", str(db)]).returncode
    print(f"compare exited {verdict}")
    return 0 if verdict == 1 else 1


if __name__ == "__main__":
    sys.exit(main())
