"""Finds the changes in a JSON Lines file of {"id", "values"}. Prints them, and the time on standard error."""

import argparse
import json
import sys
import time
from pathlib import Path

from longwatch.results import detect_changes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    cases = [json.loads(line) for line in parser.parse_args().cases.read_text().splitlines()]
    start = time.perf_counter()
    found = [detect_changes(case["values"]) for case in cases]
    seconds = time.perf_counter() - start
    for case, changes in zip(cases, found, strict=True):
        print(json.dumps({"id": case["id"], "changes": [{"index": one.index, "ratio": one.ratio} for one in changes]}))
    print(f"{1000 * seconds / len(cases):.1f} s per 1,000 series", file=sys.stderr)


if __name__ == "__main__":
    main()
