"""Run by Alembic, inside the transaction that `upgrade` hands it."""

from alembic import context

from longwatch.results.store.backend import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
