"""Files the needle test's records in the database."""

from typing import Any

from longwatch.results.asv_plugin.machine import this_machine
from longwatch.results.asv_plugin.workspace import has_edits
from longwatch.results.git import Repository
from longwatch.results.project import folder_project


def this_origin(commit: str | None, project: str | None, machine_name: str | None) -> dict[str, Any]:
    """Where a record was measured. It travels in the result file, so a copy is stored as it would be at home."""
    repository, machine = Repository.find(), this_machine(machine_name)
    head = repository and repository.resolve(commit or "HEAD")
    return {
        "project": project or folder_project() or "longwatch",
        "commit": head or commit or "unversioned",
        "dirty": bool(repository and head and not commit and has_edits(repository.root)),
        "machine": machine.name,
        "hardware": dict(machine.hardware),
    }
