"""Has worker processes execute the cells of Longwatch's own suites. `fork_server` is their side."""

import os
from collections.abc import Callable
from functools import partial

from longwatch.measure.runner.worker import fork_server
from longwatch.measure.runner.worker.messages import BenchmarkFolder, Outcome, Request, Selection
from longwatch.process import Child, ChildFailed, call
from longwatch.results.errors import ResultsError
from longwatch.results.records import Status

_Worker = Child[Request, list[Outcome]]


def check_selection(folder: BenchmarkFolder) -> Selection:
    """Refuses bad settings before any work. Progress, such as a download's, goes straight to standard error."""
    try:
        selection = call(partial(fork_server.select, folder), shows_output=True)
    except ChildFailed:
        raise ResultsError(f"The benchmarks in {folder.path.name} cannot be loaded: mend the error above.") from None
    if isinstance(selection, str):
        raise ResultsError(selection)
    return selection


class Workers:
    """One for each model, so that what was imported for one never counts in another's memory."""

    def __init__(self, folder: BenchmarkFolder) -> None:
        """The first starts at once. Its imports take seconds, which can pass while commits are checked out."""
        self._folder = folder
        self._unused = [self._start()]
        self._by_model: dict[tuple[str | None, bool], _Worker] = {}

    def measure(self, request: Request, watch: Callable[[], None] = lambda: None) -> list[Outcome]:
        """An outcome for each checkout. `watch` may raise to give up, and the workers are then good only to close."""
        shares_libraries = not any(checkout and checkout.libraries for checkout in request.checkouts)
        model = request.cell.params.get("model"), shares_libraries
        if model not in self._by_model:
            self._by_model[model] = (
                self._unused.pop() if self._unused and shares_libraries else self._start(shares_libraries)
            )
        worker = self._by_model[model]
        worker.send(request)
        try:
            return worker.receive(watch)
        except ChildFailed as error:  # even this costs one cell only
            self._by_model.pop(model).close()
            reason = f"the worker ended with status {error.exit_code}\n{error.output}"
            return [Outcome.without_values(request.metrics, Status.FAILED, reason, is_lost=True)] * len(
                request.checkouts
            )

    def close(self) -> None:
        for worker in (*self._unused, *self._by_model.values()):
            worker.close()

    def _start(self, shares_libraries: bool = True) -> _Worker:
        variables = {**os.environ, **self._folder.variables}
        variables.pop("PYTHONPATH", None)
        serve = partial(fork_server.serve, self._folder, shares_libraries)
        return Child(serve, python=self._folder.python, variables=variables)
