"""Checks on users' settings, each with a message that names the setting."""

import math
from collections.abc import Collection
from numbers import Integral, Real

from longwatch.engine.errors import EngineError


def check_int(name: str, value: object, minimum: int | None = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or (minimum is not None and int(value) < minimum):
        bound = "" if minimum is None else f" of at least {minimum}"
        raise EngineError(f"{name} must be a whole number{bound}, not {value!r}.")
    return int(value)


def check_optional_int(name: str, value: object, minimum: int | None = 1) -> int | None:
    return None if value is None else check_int(name, value, minimum)


def check_number(name: str, value: object, low: float = 0, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or value < low or not value <= min(high, 1e300):
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise EngineError(f"{name} must be a number {bounds}, not {value!r}.")
    return float(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise EngineError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    return value


def check_flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise EngineError(f"{name} must be True or False, not {value!r}.")
    return bool(value)
