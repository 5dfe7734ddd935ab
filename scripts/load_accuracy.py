"""Holds `longwatch load` against a mock server with known delays, on the real clock. Exits 1 beyond 5%.

The mock runs in a process of its own. Run this on an otherwise idle machine.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MOCK = Path(__file__).parent.parent / "tests" / "mock_endpoint.py"
FIRST_TOKEN_S, TOKEN_GAP_S, NUM_TOKENS = 0.25, 0.05, 12
END_TO_END_S = FIRST_TOKEN_S + (NUM_TOKENS - 1) * TOKEN_GAP_S
KNOWN_S = {
    "time_to_first_token": FIRST_TOKEN_S,
    "inter_token_time": TOKEN_GAP_S,
    "time_per_output_token": TOKEN_GAP_S,
    "end_to_end_time": END_TO_END_S,
}
TOLERANCE = 0.05


@contextmanager
def mock(**settings: Any) -> Iterator[str]:
    with subprocess.Popen([sys.executable, MOCK, json.dumps(settings)], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


def load(url: str, flags: str) -> tuple[int, list[dict[str, Any]]]:
    common = f"--context-length 512 --output-tokens {NUM_TOKENS} --repeats 3 --format json"
    command = [sys.executable, "-m", "longwatch.cli", "load", url, *common.split(), *flags.split()]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    return done.returncode, json.loads(done.stdout)["cells"]


def main() -> int:
    with mock(first_token_s=FIRST_TOKEN_S, token_gap_s=TOKEN_GAP_S) as url:
        code, cells = load(url, "--concurrency 4 --request-rate 10 --requests 12")
    worst = 0.0
    for cell in cells:
        known = {f"{name}_{tail}": value for name, value in KNOWN_S.items() for tail in ("p50", "p99")}
        if clients := cell["params"].get("concurrency"):
            known["output_throughput"] = clients * NUM_TOKENS / END_TO_END_S
        print(cell["params"])
        for name, expected in known.items():
            measured = cell["metrics"][name]["value"]
            worst = max(worst, abs(measured / expected - 1))
            print(f"  {name:28} known {expected:8.4f}  reported {measured:8.4f}  {measured / expected - 1:+.1%}")
    print(f"Largest error: {worst:.1%}")
    with mock(fault="short", fault_every=4) as url:
        truncating_code, (cell,) = load(url, "--requests 8")
    print(f"A mock that truncates every fourth answer: exit {truncating_code}, {cell['reason']}")
    is_flagged = truncating_code == 1 and cell["metrics"]["truncated"]["value"] == 2
    return 0 if code == 0 and worst <= TOLERANCE and is_flagged else 1


if __name__ == "__main__":
    sys.exit(main())
