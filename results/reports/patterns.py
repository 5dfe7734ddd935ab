"""Warns of patterns in the settings that have no effect."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

from longwatch.results.records import Metric
from longwatch.results.settings import UNJUDGED_KINDS, Settings, has_param, matches, split_pattern
from longwatch.results.store import Store, list_projects
from longwatch.results.store.database import Database
from longwatch.results.units import format_metric, format_params


def pattern_warnings(settings: Settings, database: Database) -> list[str]:
    """One file of settings serves all of a database's projects, so a match in any of them counts."""
    projects = list_projects(database) if settings.metrics else []
    series = [one for project in projects for one in Store(database, project).series.values()]
    judged = [one for one in series if one.kind not in UNJUDGED_KINDS]
    warnings = []
    for pattern, keys in settings.metrics.items():
        if not judged or any(matches(pattern, one) for one in judged):
            continue
        start = f"The pattern {pattern!r} in [tool.longwatch.metrics] matches"
        if not any(matches(pattern, one) for one in series):
            warnings.append(
                f"{start} no stored series, so it does nothing. The nearest is {_nearest(pattern, judged)!r}."
            )
        elif keys.keys() & {"max", "min"}:
            warnings.append(f"{start} only phases or probes. They get no verdict, so its budget does nothing.")
    return warnings


def _nearest(pattern: str, series: Sequence[Metric]) -> str:
    """The pattern with its name and its parameters mended."""
    name, wanted = split_pattern(pattern)
    if not wanted and "=" in pattern:
        return _closest(pattern, map(format_metric, series))
    if not any(matches(name or "*", one) for one in series):
        name = _closest(name, (text for one in series for text in (one.benchmark, one.name, one.kind.value) if text))
    left, params = [one for one in series if matches(name or "*", one)], {}
    for key, value in wanted.items():
        if known := {f"{k}={v}": (k, str(v)) for one in left for k, v in one.params.items() if k not in params}:
            if not any(has_param(one, key, value) for one in left):
                key, value = known[_closest(f"{key}={value}", known)]
            left, params[key] = [one for one in left if has_param(one, key, value)], value
    return f"{name}({format_params(params)})" if params else name


def _closest(text: str, names: Iterable[str]) -> str:
    return get_close_matches(text, list(set(names)), n=1, cutoff=0)[0]
