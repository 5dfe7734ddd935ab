"""The first schema."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _required(column_type: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, column_type, nullable=False) for name in names]


def _create(table: str, references: dict[str, str], *items: Any, key: tuple[str, ...] = ("id",)) -> None:
    foreign_keys = [
        sa.ForeignKeyConstraint([column], [f"{target}.id"], name=f"fk_{table}_{column}")
        for column, target in references.items()
    ]
    op.create_table(table, *items, sa.PrimaryKeyConstraint(*key, name=f"pk_{table}"), *foreign_keys)


def upgrade() -> None:
    _create(
        "projects",
        {},
        *_required(sa.Integer, "id"),
        *_required(sa.Text, "name"),
        sa.Column("tip", sa.Text),
        sa.UniqueConstraint("name", name="uq_projects"),
    )
    _create(
        "commits",
        {"project_id": "projects"},
        *_required(sa.Integer, "id", "project_id"),
        *_required(sa.Text, "hash", "subject", "parents", "url"),
        sa.Column("date", sa.Double),
        *_required(sa.Double, "recorded_at"),
        sa.UniqueConstraint("project_id", "hash", name="uq_commits"),
    )
    _create(
        "machines",
        {},
        *_required(sa.Integer, "id"),
        *_required(sa.Text, "fingerprint", "name", "hardware"),
        sa.UniqueConstraint("fingerprint", name="uq_machines"),
    )
    _create(
        "runs",
        {"project_id": "projects", "commit_id": "commits", "machine_id": "machines"},
        *_required(sa.Integer, "id", "project_id", "commit_id", "machine_id"),
        *_required(sa.Text, "key", "batch", "environment", "source", "status", "host", "profile", "jobs", "shard"),
        sa.Column("pid", sa.Integer),
        *_required(sa.Boolean, "dirty", "working_tree"),
        sa.Column("started_at", sa.Double),
        sa.Column("finished_at", sa.Double),
        *_required(sa.Double, "updated_at"),
        *_required(sa.Text, "packages", "details", "planned"),
        sa.UniqueConstraint("project_id", "key", name="uq_runs"),
    )
    op.create_index("ix_runs_commit", "runs", ["commit_id"])
    _create(
        "series",
        {"project_id": "projects", "machine_id": "machines"},
        *_required(sa.Integer, "id", "project_id", "machine_id"),
        *_required(sa.Text, "environment", "key", "benchmark", "params", "version", "unit", "kind", "suite", "name"),
        *_required(sa.Boolean, "higher_is_better"),
        *_required(sa.Integer, "revision"),
        sa.UniqueConstraint("project_id", "machine_id", "environment", "key", name="uq_series"),
    )
    _create(
        "measurements",
        {"run_id": "runs", "series_id": "series"},
        *_required(sa.BigInteger().with_variant(sa.Integer, "sqlite"), "id"),
        *_required(sa.Integer, "run_id", "series_id"),
        *_required(sa.Text, "status"),
        sa.Column("value", sa.Double),
        *_required(sa.LargeBinary, "samples"),
        *_required(sa.Text, "reason", "details"),
        sa.CheckConstraint("(status = 'ok') = (value IS NOT NULL)", name="ck_measurements_value"),
    )
    op.create_index("ix_measurements_run", "measurements", ["run_id"])
    op.create_index("ix_measurements_series", "measurements", ["series_id", "run_id", "value"])
    _create(
        "triage",
        {"project_id": "projects"},
        *_required(sa.Integer, "id", "project_id"),
        *_required(sa.Text, "commit_hash", "last_good_hash", "series_ids", "note"),
        *_required(sa.Boolean, "accepted"),
        *_required(sa.Double, "created_at"),
    )
    _create(
        "cache",
        {"project_id": "projects"},
        *_required(sa.Integer, "project_id"),
        *_required(sa.Text, "key", "content"),
        key=("project_id", "key"),
    )
