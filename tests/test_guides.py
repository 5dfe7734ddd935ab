"""The guides that need no download, run as they are written."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parent.parent / "docs"
IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "Test"), ("EMAIL", "test@example.com"))
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("guide", "expected"),
    [
        ("guide-server.md", [r"^Verdict: .* in 1\.1 against 1\.0", r"Why: cache hit rate 9", r"^Suspected: .* 1\.1"]),
        (
            "guide-asv.md",
            [
                r"which commit: longwatch regressions$",
                r"^Confirmed: benchmarks\.time_distinct is .* slower",
                r"grew most in distinct \(words\.py",
            ],
        ),
    ],
)
def test_a_guides_commands_give_what_it_shows(tmp_path, guide, expected):
    text = (DOCS / guide).read_text(encoding="utf-8")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    commands = "".join(re.findall(r"^```sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL)).replace("8123", port)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    done = subprocess.run(
        # Exit 1 is a regression, which the guides are about.
        ["bash", "-c", f"trap '[ $? = 1 ] || exit 2' ERR\n{commands}"],
        cwd=tmp_path,
        env=os.environ | IDENTITY | {"PATH": path},
        capture_output=True,
        text=True,
        timeout=600,
    )

    assert done.returncode in (0, 1), done.stderr
    for output in (done.stdout, text):
        assert [one for one in expected if not re.search(one, output, re.MULTILINE)] == [], output
