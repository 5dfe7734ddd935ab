"""Decisions keep the sizes that they cover, and a project keeps more about its main branch."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("projects", sa.Column("tip_at", sa.Double))
    op.add_column("projects", sa.Column("branch", sa.Text))
    op.add_column("projects", sa.Column("past_tips", sa.Text))
    op.add_column("triage", sa.Column("sizes", sa.Text))
