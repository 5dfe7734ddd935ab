"""Keeps asv's own result files up to date, so that `asv publish` and `asv compare` go on working."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asv import util
from asv.results import Results
from asv.runner import BenchmarkResult

from longwatch.files import replacing
from longwatch.measure.console import say
from longwatch.measure.runner.plan import Slot
from longwatch.results.records import Measurement, Status


def load_results(results: Results, folder: str, load_data: Any = Results.load_data) -> None:
    """A file that a kill cut short would fail every later run of its commit, so it is set aside."""
    path = Path(folder, results._filename)
    try:
        json.loads(path.read_bytes())
    except FileNotFoundError:
        pass
    except ValueError:
        aside = path.replace(path.with_suffix(".damaged"))
        say(f"Warning: {path} is damaged, and was set aside as {aside.name}.")
    load_data(results, folder)


def write_json(path: str, *args: Any, write: Any = util.write_json, **options: Any) -> None:
    """In place of asv's own, which empties a file before it knows that there is room for the new content."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        write(str(draft), *args, **options)


def add_result(
    results: Results, benchmark: dict[str, Any], measured: Mapping[Slot, Measurement], **options: Any
) -> None:
    """Adds what `measured` holds of one benchmark. `options` are those of `Results.add_result`."""
    own = {index: measurement for (name, index), measurement in measured.items() if name == benchmark["name"]}
    combinations = range(math.prod(map(len, benchmark["params"])))
    values, samples, numbers = zip(*(_columns(own.get(index)) for index in combinations), strict=True)
    exit_code = int(any(one.status is Status.FAILED for one in own.values()))
    reasons = "\n\n".join(one.reason.partition("\n")[0] for one in own.values() if one.reason)
    result = BenchmarkResult(values, samples, numbers, exit_code, reasons, None)
    results.add_result(benchmark, result, selected_idx=list(own), **options)


def _columns(measurement: Measurement | None) -> tuple[Any, ...]:
    """asv's value, samples and number of calls. None means failed to it, NaN skipped, and True "see the samples"."""
    if measurement and measurement.status is Status.OK:
        return True, list(measurement.samples), 1
    return None if measurement and measurement.status is Status.FAILED else math.nan, None, None
