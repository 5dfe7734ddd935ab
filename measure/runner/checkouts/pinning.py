"""Decides which of a commit's pins its environment must follow, and has it do so."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from longwatch.measure.console import say
from longwatch.measure.installed import PACKAGE
from longwatch.measure.runner.checkouts.environment import library_folders, put_ahead
from longwatch.measure.runner.checkouts.libraries import Libraries
from longwatch.measure.runner.checkouts.pins import Pins, PinsError, read_pins
from longwatch.measure.runner.checkouts.project import AsvProject
from longwatch.results.history.git import ask_git

# Of Longwatch itself, a cell's process runs only these.
_OWN_CODE = (":(glob)engine/**/*.py", ":(glob)kernels/**/*.py", ":(glob)src/longwatch/*.py")
_ANY_CODE = ("*.py", "*.pyx", ":!tests", ":!docs")
_IMPORT = re.compile(r"""(?m)(?:^|[:;])\s*(?:from +(\w+)|c?import +([\w., ]+))|import\w*\(\s*["'](\w+)""")


def pin_sides(project: AsvProject, envs: Sequence[Any], hashes: Sequence[str], *, follow: bool) -> list[str]:
    """Puts each side on its own version of the packages that the two pin differently, or raises `PinsError`.

    Returns notes for the report.
    """
    base, head = sides = [_pins(project, commit) for commit in hashes]
    names = {*base.requirements, *head.requirements}
    differing = {name for name in names if base.requirements.get(name) != head.requirements.get(name)}
    unused: set[str] = set()
    followed: set[str] = set()
    for env, commit, pins in zip(envs, hashes, sides, strict=True) if differing else ():
        libraries = _libraries(env)
        unmet = [pin for name, pin in libraries.unmet(pins).items() if name in differing]
        wanted = _used(project, libraries, commit, unmet)
        unused |= {pin.name for pin in unmet if pin not in wanted}
        followed |= {pin.name for pin in wanted}
        try:
            if wanted and not follow:
                raise PinsError("--pins installed measures both on the installed ones")
            _put_on(project, env, libraries, wanted, pins)
        except PinsError as error:
            changes = _changes(base, head, followed)
            raise PinsError(f"the commits pin different versions of {changes}, and {error}") from None
    notes = [f"Each commit ran on its own pins of {_changes(base, head, followed)}."] if followed else []
    if unused:
        notes.append(f"The pins of {', '.join(sorted(unused))} differ, but the benchmarks do not import them.")
    return notes


def pin_commit(project: AsvProject, env: Any, commit: str, *, follow: bool) -> None:
    """For a plain run: puts the commit on its own pins or raises `PinsError`, or else only warns."""
    put_ahead(env, None)
    try:
        pins = _pins(project, commit)
        if not pins.requirements:
            return
        libraries = _libraries(env)
        unmet = list(libraries.unmet(pins).values())
        if follow:
            _put_on(project, env, libraries, _used(project, libraries, commit, unmet), pins)
        elif others := [f"{pin} ({found})" for pin in unmet if (found := libraries.version(pin.name)) and not pin.url]:
            listed = ", ".join(others[:8]) + f" and {len(others) - 8} more" * (len(others) > 8)
            say(
                f"  Warning: {commit[:8]} pins other versions than are installed: {listed}. --pins follow uses its own."
            )
    except PinsError as error:
        if follow:
            raise
        say(f"  Warning: {error}.")


def _put_on(project: AsvProject, env: Any, libraries: Libraries, wanted: list[Requirement], pins: Pins) -> None:
    if wanted:
        put_ahead(env, libraries.overlay(wanted, pins, Path(project.conf.env_dir, "pins")))


def _pins(project: AsvProject, commit: str) -> Pins:
    return read_pins(project.repository, commit, project.conf.repo_subdir) if project.repository else Pins({}, [])


def _libraries(env: Any) -> Libraries:
    return Libraries(env.find_executable("python"), library_folders(env))


def _used(project: AsvProject, libraries: Libraries, commit: str, pins: list[Requirement]) -> list[Requirement]:
    """Those that the benchmarks can load."""
    if not pins or not project.repository:
        return []
    paths = _OWN_CODE if project.has_suites else _ANY_CODE
    texts = [ask_git(project.repository.root, "grep", "-h", "--no-color", "import", commit, "--", *paths) or ""]
    texts += [path.read_text(errors="replace") for path in Path(project.conf.benchmark_dir).rglob("*.py")]
    statements = " ".join(map(" ".join, _IMPORT.findall("\n".join(texts))))
    modules = set(re.findall(r"(?<![\w.])\w+", statements))
    reached = libraries.reached_by(modules - {PACKAGE} if project.has_suites else modules)
    # What is not installed does not say which modules it has, so "PyYAML" must count for `import yaml`.
    stems = {name for name in reached if len(name) > 2}
    return [
        pin
        for pin in pins
        if pin.name in reached
        or (not libraries.version(pin.name) and stems & {*pin.name.split("-"), pin.name.removeprefix("py")})
    ]


def _changes(base: Pins, head: Pins, names: set[str]) -> str:
    return ", ".join(f"{name} ({_spelled(base, name)} → {_spelled(head, name)})" for name in sorted(names))


def _spelled(pins: Pins, name: str) -> str:
    pin = pins.requirements.get(name)
    if pin is None or pin.url:
        return "any" if pin is None else "a URL"
    return next((part.version for part in pin.specifier if part.operator == "=="), str(pin.specifier))
