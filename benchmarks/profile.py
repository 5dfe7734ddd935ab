"""Reads a profile: the TOML file that says which cells a run measures."""

import itertools
import math
import os
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .cost import estimated_s
from .suite import ENGINE_PARAMS, Param, Params, SettingsError, Suite
from .suites import SUITES

BUILT_IN = Path(__file__).parent / "profiles"
MAX_CELLS = 2000

_SAMPLES = Param("samples", 3, minimum=3)
_TIMEOUT = Param("timeout_s", 1800)


@dataclass(frozen=True)
class ProfileCell:
    """A cell, with the suite that measures it."""

    suite: Suite
    params: Params
    # Its estimated seconds with the model that the profile names, so that --model moves no cell to another shard.
    weight_s: float = field(default=0, compare=False)

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.params.items())


@dataclass(frozen=True)
class Profile:
    name: str
    num_samples: int
    timeout_s: int  # for one cell
    cells: tuple[ProfileCell, ...]
    text: str = field(default="", compare=False)

    @property
    def context_lengths(self) -> list[int]:
        return sorted({cell.params["context_length"] for cell in self.cells if "context_length" in cell.params})


def load_profile(name: str, model: str | None = None, folder: Path = Path()) -> Profile:
    """Read a built-in profile, or the file at `name` under `folder`. `model` replaces the profile's own."""
    built_in = {path.stem: path for path in sorted(BUILT_IN.glob("*.toml"))}
    path = built_in.get(name, folder / os.path.expanduser(name))
    try:
        return _parse(name, path.read_text("utf-8-sig"), model, folder)
    except FileNotFoundError:
        raise SettingsError(
            f"Unknown profile {name!r}: choose one of {', '.join(built_in)}, or give the path of a TOML file."
        ) from None
    except OSError as error:
        raise SettingsError(f"Cannot read the profile {name!r}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SettingsError(f"The profile {name!r} is not UTF-8 text: save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SettingsError(f"The profile {name!r} is not valid TOML: {error}.") from None
    except SettingsError as error:
        raise SettingsError(f"In the profile {name!r}, {error}") from None


def _parse(name: str, text: str, model: str | None, folder: Path) -> Profile:
    table = tomllib.loads(text)
    _refuse_unknown_keys(table, ["model", _SAMPLES.name, _TIMEOUT.name, *SUITES], "the top level")
    num_samples, timeout_s = (_checked(p, table.get(p.name, p.default)) for p in (_SAMPLES, _TIMEOUT))
    cells: dict[tuple[str, str], ProfileCell] = {}
    for suite in SUITES.values():
        grids = table.get(suite.name, [])
        for grid in grids if isinstance(grids, list) else [grids]:
            for cell in _expand(suite, grid, model or table.get("model"), folder):
                own_model = {"model": str(grid.get("model", table.get("model")))} if "model" in cell.params else {}
                weight_s = estimated_s(suite, {**cell.params, **own_model}, num_samples)
                cells[suite.name, cell.label] = ProfileCell(suite, cell.params, weight_s)
            if len(cells) > MAX_CELLS:
                raise SettingsError(f"there are over {MAX_CELLS} cells: split it into several profiles.")
    if not cells:
        raise SettingsError("there are no cells: add a table such as [[inference]] with context_length = 512.")
    return Profile(name, num_samples, timeout_s, tuple(cells.values()), text)


def _expand(suite: Suite, grid: object, model: object, folder: Path) -> Iterator[ProfileCell]:
    """One cell for each combination of the table's lists."""
    where = f"[[{suite.name}]]"
    if not isinstance(grid, dict):
        raise SettingsError(f"{suite.name} must be a table: write {where} on a line of its own.")
    params = (*suite.params, *(ENGINE_PARAMS if suite.longest_request else ()))
    names = [param.name for param in params]
    shared = {"model": _model_name(grid.get("model", model), folder)} if suite.longest_request else {}
    _refuse_unknown_keys(grid, [*shared, *names], where)
    axes = []
    for param in params:
        values = grid.get(param.name, param.default)
        if values is None or values == []:
            raise SettingsError(f"{where} needs a value for {param.name}.")
        axes.append([_checked(param, value) for value in (values if isinstance(values, list) else [values])])
    if math.prod(map(len, axes)) > MAX_CELLS:
        raise SettingsError(f"{where} has over {MAX_CELLS} cells: vary one setting a table.")
    for combination in itertools.product(*axes):
        chosen = zip(params, combination, strict=True)
        named = {param.name: value for param, value in chosen if param in suite.params or value != param.default}
        yield ProfileCell(suite, shared | named)


def _model_name(model: object, folder: Path) -> str:
    if not isinstance(model, str) or not model:
        raise SettingsError('the model is missing: add a line such as model = "builtin:tiny" at the top.')
    # However it was typed, one folder gives one series.
    path = os.path.join(folder, os.path.expanduser(model))
    return os.path.realpath(path) if os.path.isdir(path) else model


def _checked(param: Param, value: Any) -> Any:
    if param.choices and value not in param.choices:
        raise SettingsError(f"{param.name} is {value!r}: choose one of {', '.join(param.choices)}.")
    if not param.choices and (type(value) is not int or value < param.minimum):
        raise SettingsError(f"{param.name} is {value!r}: give a whole number of at least {param.minimum}.")
    return value


def _refuse_unknown_keys(table: Mapping[str, Any], known: list[str], where: str) -> None:
    for key in table:
        if key not in known:
            raise SettingsError(f"{where} has the unknown key {key!r}: it takes {', '.join(known)}.")
