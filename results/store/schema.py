"""The tables. A change here needs a migration; `docs/results.md` describes the columns."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    false,
    text,
)

# Named constraints, so that a later migration can address them on any database.
metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s",
        "ck": "ck_%(table_name)s_%(constraint_name)s",
    }
)


def _id() -> Column[int]:
    return Column("id", Integer, primary_key=True)


def _reference(name: str, table: str) -> Column[int]:
    return Column(name, Integer, ForeignKey(f"{table}.id"), nullable=False)


def _texts(*names: str) -> list[Column[Any]]:
    return [Column(name, Text, nullable=False) for name in names]


projects = Table(
    "projects",
    metadata,
    _id(),
    *_texts("name"),
    Column("tip", Text),
    Column("tip_at", Double),
    Column("branch", Text),
    Column("past_tips", Text),
    UniqueConstraint("name"),
)

commits = Table(
    "commits",
    metadata,
    _id(),
    _reference("project_id", "projects"),
    *_texts("hash", "subject", "parents", "url"),
    Column("date", Double),
    Column("recorded_at", Double, nullable=False),
    UniqueConstraint("project_id", "hash"),
)

machines = Table(
    "machines", metadata, _id(), *_texts("fingerprint", "name", "hardware"), UniqueConstraint("fingerprint")
)

runs = Table(
    "runs",
    metadata,
    _id(),
    _reference("project_id", "projects"),
    _reference("commit_id", "commits"),
    _reference("machine_id", "machines"),
    *_texts("key", "batch", "environment", "source", "status", "host", "profile", "jobs", "shard"),
    Column("pid", Integer),
    Column("dirty", Boolean, nullable=False),
    Column("working_tree", Boolean, nullable=False),
    Column("started_at", Double),
    Column("finished_at", Double),
    Column("updated_at", Double, nullable=False),
    *_texts("packages", "details", "planned"),
    UniqueConstraint("project_id", "key"),
    Index("ix_runs_commit", "commit_id"),
)

series = Table(
    "series",
    metadata,
    _id(),
    _reference("project_id", "projects"),
    _reference("machine_id", "machines"),
    *_texts("environment", "key", "benchmark", "params", "version", "unit", "kind", "suite", "name"),
    Column("higher_is_better", Boolean, nullable=False),
    Column("revision", Integer, nullable=False),
    UniqueConstraint("project_id", "machine_id", "environment", "key"),
)

measurements = Table(
    "measurements",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    _reference("run_id", "runs"),
    _reference("series_id", "series"),
    *_texts("status"),
    Column("value", Double),
    Column("samples", LargeBinary, nullable=False),
    *_texts("reason", "details"),
    Column("disturbed", Boolean, nullable=False, server_default=false()),  # as `details` says, for the index
    CheckConstraint("(status = 'ok') = (value IS NOT NULL)", name="value"),
    Index("ix_measurements_run", "run_id"),
    # Covers the query for a history, whose rows lie scattered over the table.
    Index("ix_measurements_series", "series_id", "run_id", "value"),
    Index(
        "ix_measurements_disturbed",
        "series_id",
        "run_id",
        sqlite_where=text("disturbed"),
        postgresql_where=text("disturbed"),
    ),
)

triage = Table(
    "triage",
    metadata,
    _id(),
    _reference("project_id", "projects"),
    *_texts("commit_hash", "last_good_hash", "series_ids", "note"),
    Column("accepted", Boolean, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("sizes", Text),
)

proofs = Table(
    "proofs",
    metadata,
    _id(),
    _reference("project_id", "projects"),
    _reference("series_id", "series"),
    *_texts("base", "head", "verdict", "note", "hotspots"),
    *(Column(name, Double) for name in ("base_value", "head_value", "ratio", "low", "high")),
    *(Column(name, Double, nullable=False) for name in ("threshold", "created_at")),
    *(Column(name, Boolean, nullable=False) for name in ("is_failure", "is_narrowed")),
)

# Analyses and webhook deliveries. Emptying it loses no result.
cache = Table(
    "cache",
    metadata,
    Column("project_id", Integer, ForeignKey("projects.id"), primary_key=True),
    Column("key", Text, primary_key=True),
    *_texts("content"),
)
