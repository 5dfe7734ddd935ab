"""`longwatch pull` and `longwatch push`."""

import sys
from typing import Annotated

from typer import Option

from longwatch.cli.options import Db

DEFAULT_BRANCH = "longwatch-history"

Remote = Annotated[str, Option(metavar="NAME", help="The git remote that keeps the history.")]
Branch = Annotated[str, Option(metavar="NAME", help="The branch that holds the history, and nothing else.")]


def pull(remote: Remote = "origin", branch: Branch = DEFAULT_BRANCH, db: Db = None) -> None:
    """Merge the history from a git branch into the database. A branch that is not there yet is no error."""
    from longwatch.results.exchange.branch import DataBranch

    num_added = DataBranch(remote, branch).pull(db)
    done = "has no history yet" if num_added is None else f"had {num_added:,} new measurements"
    print(f"The branch {branch} {done}.", file=sys.stderr)


def push(remote: Remote = "origin", branch: Branch = DEFAULT_BRANCH, db: Db = None) -> None:
    """Store the database on a git branch, merged with whatever others have pushed there."""
    from longwatch.results.exchange.branch import DataBranch
    from longwatch.results.store.database import Database

    has_changed = DataBranch(remote, branch).push(Database(db))
    print(f"Pushed the history to {branch}." if has_changed else f"The branch {branch} is up to date.", file=sys.stderr)
