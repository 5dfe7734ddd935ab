"""Values and names as people read them."""

import math

from longwatch.results.records import Metric, Params

_SCALES = {
    "seconds": ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")),
    "bytes": ((2.0**40, "TiB"), (2.0**30, "GiB"), (2.0**20, "MiB"), (2.0**10, "KiB"), (1.0, "B")),
    "fraction": ((0.01, "%"),),
}


def display_unit(value: float, unit: str) -> tuple[float, str]:
    """The multiple of `unit` that suits a value, such as (0.001, "ms")."""
    if unit not in _SCALES:
        return 1.0, unit
    return next((one for one in _SCALES[unit] if abs(value or 1) >= one[0]), _SCALES[unit][-1])


def format_value(value: float | None, unit: str) -> str:
    if value is None:
        return "-"
    if unit == "ratio":
        return f"{value:.4g}×"
    scale, unit = display_unit(value, unit)
    value /= scale
    number = f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value:.3g}"
    return number + unit_suffix(unit)


def unit_suffix(unit: str) -> str:
    """What follows a number. "unit" is asv's default."""
    return "" if unit in ("", "count", "unit") else unit if unit == "%" else "×" if unit == "ratio" else f" {unit}"


def format_duration(seconds: float) -> str:
    """For a time that someone waits through, which may be minutes or hours."""
    for least, size, unit in ((6000, 3600, "h"), (100, 60, "min"), (1, 1, "s")):
        if seconds >= least:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds * 1000:.0f} ms"


def format_change(before: float | None, after: float | None, unit: str) -> str:
    return f"{format_value(before, unit)} → {format_value(after, unit)}"


def format_ratio(ratio: float | None) -> str:
    if ratio is None or not math.isfinite(ratio):
        return "-"
    if 0 < abs(ratio) < 0.1:
        return f"{ratio:.2g}×"
    return f"{ratio:,.0f}×" if abs(ratio) >= 100 else f"{ratio:.2f}×"


def format_params(params: Params) -> str:
    return ", ".join(f"{name}={value}" for name, value in params.items())


def format_metric(metric: Metric) -> str:
    """The text that `--bench` searches."""
    return f"{metric.benchmark}({format_params(metric.params)})" if metric.params else metric.benchmark
