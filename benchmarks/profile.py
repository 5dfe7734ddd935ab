"""Reads a profile: the TOML file that says which cells a run measures."""

import hashlib
import itertools
import math
import os
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from .cost import estimated_s
from .engine_params import ENGINE_PARAMS, SPARSE_PREFIX, users_of
from .suite import Param, Params, SettingsError, Suite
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
    # Where the files that `params` name lie on this machine, which is no part of a series' key.
    paths: Params = field(default_factory=dict, compare=False)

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
        return _parse(name, path.read_text("utf-8-sig"), model, folder, is_built_in=name in built_in)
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


def _parse(name: str, text: str, model: str | None, folder: Path, *, is_built_in: bool) -> Profile:
    table = tomllib.loads(text)
    _refuse_unknown_keys(table, ["model", _SAMPLES.name, _TIMEOUT.name, *SUITES], "the top level")
    num_samples, timeout_s = (_checked(p, table.get(p.name, p.default)) for p in (_SAMPLES, _TIMEOUT))
    cells: dict[tuple[str, str], ProfileCell] = {}
    for suite in SUITES.values():
        grids = table.get(suite.name, [])
        for grid in grids if isinstance(grids, list) else [grids]:
            if is_built_in and model and model != table.get("model"):
                grid.pop("pattern_path", None)  # it was searched on the profile's own model
            for cell in _expand(suite, grid, model or table.get("model"), folder):
                own_model = {"model": str(grid.get("model", table.get("model")))} if "model" in cell.params else {}
                weight_s = estimated_s(suite, {**cell.params, **own_model}, num_samples)
                cells[suite.name, cell.label] = replace(cell, weight_s=weight_s)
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
    params = {param.name: param for param in suite.params}
    params |= {param.name: param for param in ENGINE_PARAMS if suite.longest_request and param.name not in params}
    shared = {"model": _model_name(grid.get("model", model), folder)} if suite.longest_request else {}
    for flat in _flattened(grid, where):
        _refuse_unknown_keys(flat, [*shared, *params], where)
        axes = {name: _axis(one, flat, where) for name, one in params.items() if name in flat or not one.is_optional}
        if math.prod(map(len, axes.values())) > MAX_CELLS:
            raise SettingsError(f"{where} has over {MAX_CELLS} cells: vary one setting a table.")
        attn_types = axes.get("attn_type", ["dense"])
        if unused := next((name for name in axes if set(attn_types).isdisjoint(users_of(name))), None):
            raise SettingsError(
                f'{where} has {unused}, which its attention does not use: set attn_type = "{users_of(unused)[0]}".'
            )
        for combination in itertools.product(*axes.values()):
            chosen = dict(zip(axes, combination, strict=True))
            named = {
                name: value
                for name, value in chosen.items()
                if chosen.get("attn_type", "dense") in users_of(name)
                and not (params[name].is_optional and value == params[name].default)
            }
            yield _with_pattern_file(ProfileCell(suite, shared | named), folder)


def _flattened(grid: Mapping[str, Any], where: str) -> Iterator[dict[str, Any]]:
    """The table with `sparse_config`'s keys among its own, once for each `sparse_config` where that is a list."""
    configs = grid.get("sparse_config", {})
    rest = {name: value for name, value in grid.items() if name != "sparse_config"}
    for config in configs if isinstance(configs, list) and configs else [configs]:
        if not isinstance(config, dict):
            raise SettingsError(
                f"{where} has sparse_config = {config!r}: write a line such as sparse_config.mass = 0.9."
            )
        yield rest | {SPARSE_PREFIX + name: value for name, value in config.items()}


def _axis(param: Param, grid: Mapping[str, Any], where: str) -> list[Any]:
    values = grid.get(param.name, param.default)
    if values is None or values == []:
        raise SettingsError(f"{where} needs a value for {param.name}.")
    return [_checked(param, value) for value in (values if isinstance(values, list) else [values])]


def _with_pattern_file(cell: ProfileCell, folder: Path) -> ProfileCell:
    """A series is of the file's name and content, wherever the file lies. `longwatch needle` has the same digest."""
    if (typed := cell.params.get("pattern_path")) is None:
        return cell
    path = folder / os.path.expanduser(typed)
    path = BUILT_IN / typed if not path.exists() and (BUILT_IN / typed).exists() else path
    try:
        digest = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
    except OSError as error:
        raise SettingsError(f"the pattern file {path} cannot be read: {error.strerror}.") from None
    params = {**cell.params, "pattern_path": path.name, "pattern": digest}
    return replace(cell, params=params, paths={"pattern_path": str(path.resolve())})


def _model_name(model: object, folder: Path) -> str:
    if not isinstance(model, str) or not model:
        raise SettingsError('the model is missing: add a line such as model = "builtin:tiny" at the top.')
    # However it was typed, one folder gives one series.
    path = os.path.join(folder, os.path.expanduser(model))
    return os.path.realpath(path) if os.path.isdir(path) else model


def _checked(param: Param, value: Any) -> Any:
    if param.choices:
        is_valid, advice = value in param.choices, f"choose one of {', '.join(param.choices)}"
    elif param.kind == "fraction":
        is_valid, advice = type(value) in (int, float) and 0 <= value <= 1, "give a number from 0 to 1"
    elif param.kind == "flag":
        is_valid, advice = type(value) is bool, "give true or false"
    elif param.kind == "text":
        is_valid, advice = type(value) is str and value.isprintable() and bool(value), "give a name in quotes"
    else:
        is_valid, advice = (
            type(value) is int and value >= param.minimum,
            f"give a whole number of at least {param.minimum}",
        )
    if not is_valid:
        raise SettingsError(f"{param.name} is {value!r}: {advice}.")
    return float(value) if param.kind == "fraction" else value


def _refuse_unknown_keys(table: Mapping[str, Any], known: list[str], where: str) -> None:
    for key in table:
        if key not in known:
            meant = {"max_num_batched_tokens": "chunk_size"}.get(key, SPARSE_PREFIX + key)
            near = [meant] if meant in known else get_close_matches(key.lower(), known, 1, 0.8)
            advice = f"write {near[0]}" if near else f"it takes {', '.join(known)}"
            raise SettingsError(f"{where} has the unknown key {key!r}: {advice}.")
