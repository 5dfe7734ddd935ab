"""Keeps released programs working that import a module by the name that it had before it moved."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

# Those that it takes to call the store, detection, comparisons and alerts, and to read what they return.
_MOVED = {
    "analysis": "alerts.analysis",
    "ancestry": "history.ancestry",
    "backup": "store.backup",
    "compare_stored": "compare.stored",
    "database": "store.database",
    "estimate": "compare.estimate",
    "explain": "compare.explain",
    "export": "exchange.export",
    "git": "history.git",
    "merge": "exchange.merge",
    "reports.text": "text",
    "revisions": "store.revisions",
    "shifts": "alerts.shifts",
    "triage": "alerts.triage",
    "verdict": "compare.verdict",
    "writer": "store.writer",
}
_TARGETS = {f"{__package__}.{old}": f"{__package__}.{new}" for old, new in _MOVED.items()}


class MovedModules:
    """A finder and loader for `sys.meta_path`. The old name gives the very same module, so classes stay identical."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _TARGETS else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_TARGETS[module.__name__])
