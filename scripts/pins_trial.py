"""Whether `longwatch compare --run` measures a commit that pins another NumPy on that NumPy, which it downloads.

In a throwaway clone of HEAD, the engine of each side writes down the NumPy that it has loaded.
"""

import argparse
import re
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from command import longwatch
from trial_clone import clone_with

from longwatch.measure.demo import plants

_WITNESS = """
with open({log!r}, "a") as _log:
    print({side!r}, __import__("numpy").__version__, file=_log)
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", help="of NumPy, other than the installed one")
    version = parser.parse_args().version
    with tempfile.TemporaryDirectory() as folder:
        clone, log = Path(folder, "clone"), Path(folder, "loaded")
        base, head = (plants.Plant("engine/llm.py", _WITNESS.format(log=str(log), side=one)) for one in ("old", "new"))
        clone_with(clone, {"old": base})
        pins = clone / "constraints.txt"
        pins.write_text(re.sub(r"(?m)^numpy==\S+", f"numpy=={version}", pins.read_text()))
        plants.commit(clone, head, "Pin another NumPy")
        cell = ("--profile=gate", "--bench=time_to_first_token.*=128,")
        print(longwatch("compare", "trial-old", "HEAD", "--run", *cell, cwd=clone).output)
        loaded = set(log.read_text().splitlines())
    print("Loaded:", ", ".join(sorted(loaded)))
    return 0 if loaded == {f"old {metadata.version('numpy')}", f"new {version}"} else 1


if __name__ == "__main__":
    sys.exit(main())
