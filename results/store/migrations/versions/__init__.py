"""The migration scripts, which Alembic loads by path."""
