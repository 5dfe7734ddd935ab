"""What the pages of sweeps say alike about cells: where they come from, how they changed, and why they failed."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from longwatch.dashboard.figures.curves import describe_place
from longwatch.dashboard.figures.style import format_difference
from longwatch.dashboard.table import Column, Entry, params_entry
from longwatch.dashboard.widgets import Node, blocks, tables
from longwatch.results.params import told_apart
from longwatch.results.records import Commit, Params, Series, ratio_of
from longwatch.results.sweeps.curves import CurvePoint
from longwatch.results.wording import SEPARATOR, joined, metric_title, shorten

FAILURE = Column("failure", "Failure")
NOT_MEASURED = Entry(None, "Not measured")
OTHER_WORKLOAD = Entry(None, "Another workload")
_MAX_NAMED, _MAX_REASONS = 6, 3


def origin_columns(base: Commit | None) -> list[Column]:
    """For a download. `base` is the second commit, if one is shown."""
    names = ("params", "commit", "machine", "environment", *["base commit"] * bool(base))
    return [Column(name, hidden=True) for name in names]


def origin_entries(series: Series, params: Params, commit: Commit, base: Commit | None) -> dict[str, Entry]:
    place = {"commit": commit.hash, "machine": series.machine.name, "environment": series.environment}
    place |= {"base commit": base.hash} if base else {}
    return {"params": params_entry(params, "")} | {name: Entry(value, "") for name, value in place.items()}


def metric_options(series: Series, others: Iterable[Series]) -> dict[str, str]:
    """For a select: by their ids, the series that one execution measures along with this one."""
    place = series.cell, series.machine, series.environment
    mates = sorted((one for one in others if (one.cell, one.machine, one.environment) == place), key=lambda one: one.id)
    traits = {str(one.id): {"unit": one.unit, "workload": one.version[:8]} for one in mates}
    return told_apart({str(one.id): metric_title(one) for one in mates}, traits)


def base_columns(name: str, title: str) -> list[Column]:
    """Beside the column `name`, its figure at a second commit. That sorts by the ratio, which is downloaded too."""
    return [Column(f"base {name}", title, numeric=True, sorts_by=f"ratio {name}"), Column(f"ratio {name}", hidden=True)]


def base_entries(name: str, base: Entry, value: float | None, unit: str) -> dict[str, Entry]:
    """For `base_columns`. `value` is the figure at the commit that is shown."""
    if isinstance(base.value, str) or base.value is None or value is None:
        return {f"base {name}": base}
    change = format_difference(base.value, value, unit)
    text = joined(base.shown, "same" if change in ("0%", "same") else f"now {change}")
    return {f"base {name}": base._replace(text=text), f"ratio {name}": Entry(ratio_of(base.value, value), "")}


def against(name: str, unit: str, base: CurvePoint | None, point: CurvePoint | None) -> dict[str, Entry]:
    """`base_entries` for a point of a curve, which either commit may lack."""
    if base is None:
        return base_entries(name, NOT_MEASURED, None, unit)
    entry = tables.value_entry(base.value, unit)
    if point is None:
        return {name: NOT_MEASURED} | base_entries(name, entry, None, unit)
    return base_entries(name, entry if base.version == point.version else OTHER_WORKLOAD, point.value, unit)


def failure_notices(failures: Iterable[tuple[str, str]], remark: str = "", lead: str = "Failed") -> list[Node]:
    """Each failure is given as what failed, and why."""
    by_reason: dict[str, dict[str, None]] = defaultdict(dict)
    for name, reason in failures:
        by_reason[shorten(reason, 200).rstrip(".")][name] = None
    groups = [(list(names), reason) for reason, names in by_reason.items()]
    sentences = [f"{lead}: {listed(names)} ({reason})." for names, reason in groups[:_MAX_REASONS]]
    if rest := [name for names, _ in groups[_MAX_REASONS:] for name in names]:
        sentences.append(f"For other reasons, which the table gives: {listed(rest)}.")
    return [blocks.notice(" ".join([*sentences, remark]).strip(), "broken")] if groups else []


def places(axis: str, positions: Iterable[float]) -> str:
    """“4K and 16K tokens”, “2 and 4 requests a second”, and “batch 1 and batch 4”."""
    names = [describe_place(axis, x) for x in positions]
    unit = names[-1].partition(" ")[2] if names[-1][0].isdigit() else ""
    return listed([name.removesuffix(f" {unit}") for name in names[:-1]] + names[-1:])


def listed(names: Sequence[str]) -> str:
    """“a, b and c”, or the first few and a count. Names of several parts stand between semicolons."""
    if len(names) > _MAX_NAMED + 1:
        names = [*names[:_MAX_NAMED], f"{len(names) - _MAX_NAMED:,} more"]
    if any(SEPARATOR in name for name in names):
        return "; ".join(names)
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
