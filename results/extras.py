"""Tells the user which optional extra a command lacks."""

from importlib.util import find_spec

from longwatch.results.errors import ResultsError


def require(extra: str, *modules: str) -> None:
    """Refuses, without importing anything, unless these top-level modules are installed."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise ResultsError(
            f"This needs the optional extra {extra!r} ({', '.join(missing)} not found): "
            f"run pip install '.[{extra}]' in Longwatch's checkout, or add [{extra}] to the wheel's path."
        )
