"""Finds the dependencies that two commits pin differently."""

import re

from longwatch.results.history.git import Repository


def changed_pins(repository: Repository, base: str, head: str) -> list[str]:
    """The packages that both commits require, at different versions."""
    files = ["pyproject.toml", "constraints*.txt", "requirements*.txt"]
    diff = repository.diff(base, head, "--", *files)
    pins: dict[str, set[tuple[str, str]]] = {"-": set(), "+": set()}
    for line in diff.splitlines():
        if line[:1] in pins and not line[1:].lstrip().startswith("#"):
            pins[line[0]].update(re.findall(r"([A-Za-z][\w.-]*)(?:\[[\w,-]*\])? ?([=~<>!]=? ?\d[\w.*+,<>=!~]*)", line))
    dropped, added = (
        # pip takes these spellings for one.
        {re.sub(r"[-_.]+", "-", name.lower()) for name, version in side if re.match(r"[=~!]=|[<>]", version)}
        for side in (pins["-"] - pins["+"], pins["+"] - pins["-"])
    )
    return sorted(dropped & added)
