"""Where asv finds the benchmarks of every suite."""

from .suites import SUITES
from .tracking import asv_benchmarks

for _suite in sorted(SUITES):
    for _attribute, _benchmark in asv_benchmarks(_suite).items():
        _benchmark.__name__ = f"{_suite}.{_benchmark.__name__}"
        globals()[f"{_attribute}_of_{_suite}"] = _benchmark

# asv puts a module's name before those of its benchmarks, unless it is the package's. Series are keyed by those names.
__name__ = __name__.rpartition(".")[0]
