"""Decisions keep the sizes that they cover, and a project keeps when its tip was set."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("projects", sa.Column("tip_at", sa.Double))
    op.add_column("triage", sa.Column("sizes", sa.Text))
