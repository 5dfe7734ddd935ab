"""Says how to settle what stored runs could not."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import replace

from longwatch.results.compare.comparison import Comparison, with_notes
from longwatch.results.project import folder_project, folders_upwards
from longwatch.results.store import Store
from longwatch.results.store.revisions import project_repository

RUNNER_SOURCES = {"asv", "compare", "bisect", "confirm"}
_MAX_NAMED_BENCHMARKS = 20


def with_next_step(comparison: Comparison, store: Store, flags: Mapping[str, object]) -> Comparison:
    """`flags` are those of this command that the next needs too."""
    doubtful = [row.series for row in comparison.rows if row.needs_another_run]
    if not doubtful:
        return comparison
    start = f"The stored runs cannot tell whether {len(doubtful)} series changed."
    if comparison.between:
        return with_notes(comparison, f"{start} Measure both sides again, three times each, and compare once more.")
    runs = [run for run in store.runs(store.run_ids.get(comparison.head.hash, ())) if run.source in RUNNER_SOURCES]
    if not runs or not _can_measure(store, comparison):
        return with_notes(comparison, f"{start} Measure both commits again, three times each, and compare once more.")
    names, models = sorted({one.benchmark for one in doubtful}), {one.params.get("model") for one in doubtful}
    bench = f"^({'|'.join(map(re.escape, names))})\\b" if len(names) <= _MAX_NAMED_BENCHMARKS else None
    options = {
        "bench": bench,
        "profile": runs[0].profile,
        "model": models.pop() if runs[0].profile and len(models) == 1 else None,
        "jobs": runs[0].jobs if len({run.jobs for run in runs}) == 1 else None,
        **flags,
    }
    words = [word for name, value in options.items() if value not in (None, "") for word in (f"--{name}", str(value))]
    command = shlex.join(["longwatch", "compare", comparison.base.short, comparison.head.short, "--run", *words])
    return replace(with_notes(comparison, f"{start} To find out, measure both commits side by side:"), command=command)


def _can_measure(store: Store, comparison: Comparison) -> bool:
    has_suite = any(any(folder.glob("asv.conf.json*")) for folder in folders_upwards())
    repository = project_repository(store) if has_suite and folder_project() == store.project else None
    return repository is not None and all(repository.resolve(one.hash) for one in (comparison.base, comparison.head))
