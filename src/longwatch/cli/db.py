"""`longwatch db`."""

from typing import Annotated

from typer import Argument, Typer

from longwatch.cli.options import Db

db = Typer(help="Look after the database.", rich_markup_mode=None)


@db.command()
def backup(
    destination: Annotated[
        str | None,
        Argument(
            metavar="[DESTINATION]",
            help="A new file, a folder, or the URL of a new PostgreSQL database. Default: a dated file.",
        ),
    ] = None,
    db: Db = None,
) -> None:
    """Copy the whole database, also while runs write to it, and print where the copy is.

    It overwrites nothing. The copy is a database like any other, so to restore it, back it up to where it should be.
    """
    from longwatch.results.store.backend import open_backend
    from longwatch.results.store.backup import back_up

    print(back_up(open_backend(db), destination))
