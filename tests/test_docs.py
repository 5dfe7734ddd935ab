"""The manual's links, and the source files that it names."""

import re
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCE_FOLDERS = (
    *("benchmarks", "dashboard", "engine", "kernels", "measure", "results", "server", "src/longwatch/cli"),
    *("scripts", "tests", "docs", ".ci", ".github"),
)
FENCED = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
FROM_THE_TOP = rf"(?<![\w/.-])(?:{'|'.join(map(re.escape, SOURCE_FOLDERS))})/[\w/.*-]*"
NOT_OURS = {
    *("kernels/__init__.py", "tests/kernels/__init__.py"),  # which must never exist
    *("benchmarks/workloads/prefill.py", "benchmarks/benchmarks.py", "kernels/sparse.py.bak"),  # the reader makes these
    "engine/x.py",  # which stands for any file
    *("vllm/benchmarks/serve.py", "lib/endpoint_request_func.py"),
}

each_page = pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@cache
def source_paths():
    files = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*") if path.suffix != ".pyc"]
    files += ROOT.glob("src/longwatch/*.py")
    # By their files alone, since a folder that was moved leaves its bytecode behind.
    return {path for file in files if file.is_file() for path in (file, *file.parents)}


def exists(name):
    """A name that does not start at the top, such as `plan.py`, may lie in any folder."""
    pattern = str(ROOT / name) if re.match(FROM_THE_TOP, name) else name
    return any(path.match(pattern) for path in source_paths())


@each_page
def test_every_relative_link_and_anchor_resolves(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(link, page)] == []


@each_page
def test_every_source_path_exists(page):
    spans = re.findall(r"`([^`]+)`", prose(page))
    python_files = [span for span in spans if re.fullmatch(r"[\w/]+\.py", span)]
    paths = re.findall(FROM_THE_TOP, " ".join([*spans, *FENCED.findall(page.read_text(encoding="utf-8"))]))
    missing = sorted(name for name in {*python_files, *paths} - NOT_OURS if not exists(name))
    assert not missing, " ".join(missing)
