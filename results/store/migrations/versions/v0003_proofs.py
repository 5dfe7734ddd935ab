"""Proofs from measuring two commits side by side, and a mark on the times whose threads waited for a core."""

import sqlalchemy as sa
from alembic import op

from longwatch.results.encoding import from_json
from longwatch.results.records import is_disturbed

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "proofs",
        sa.Column("id", sa.Integer, nullable=False),
        sa.Column("project_id", sa.Integer, nullable=False),
        sa.Column("series_id", sa.Integer, nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("base", "head", "verdict", "note", "hotspots")),
        *(sa.Column(name, sa.Double) for name in ("base_value", "head_value", "ratio", "low", "high")),
        *(sa.Column(name, sa.Double, nullable=False) for name in ("threshold", "created_at")),
        *(sa.Column(name, sa.Boolean, nullable=False) for name in ("is_failure", "is_narrowed")),
        sa.PrimaryKeyConstraint("id", name="pk_proofs"),
        sa.ForeignKeyConstraint(["project_id"], ["projects.id"], name="fk_proofs_project_id"),
        sa.ForeignKeyConstraint(["series_id"], ["series.id"], name="fk_proofs_series_id"),
    )
    op.add_column("measurements", sa.Column("disturbed", sa.Boolean, nullable=False, server_default=sa.false()))
    connection, marked = op.get_bind(), sa.text("disturbed")
    rows = connection.execute(sa.text("SELECT id, details FROM measurements WHERE details LIKE '%cpu_wait%'"))
    if ids := [{"id": one} for one, details in rows if is_disturbed(from_json(details))]:
        connection.execute(sa.text("UPDATE measurements SET disturbed = TRUE WHERE id = :id"), ids)
    op.create_index(
        "ix_measurements_disturbed",
        "measurements",
        ["series_id", "run_id"],
        sqlite_where=marked,
        postgresql_where=marked,
    )
