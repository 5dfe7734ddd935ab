"""The database: opening, reading and writing it."""

from longwatch.results.store.reader import Store, list_projects, to_point

__all__ = ["Store", "list_projects", "to_point"]
