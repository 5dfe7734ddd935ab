"""Reads one project's results."""

import math
import os
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from functools import cached_property
from statistics import median
from typing import Any, Self

from longwatch.results.encoding import ZEROED_SAMPLES, from_epoch, from_json, unpack_samples, unsealed
from longwatch.results.errors import DatabaseError, NoResultsError, ResultsError
from longwatch.results.goals import executed_cell
from longwatch.results.history.ancestry import Ancestry, BranchGraph
from longwatch.results.history.main_branch import MainBranch
from longwatch.results.hotspots import Hotspots
from longwatch.results.project import folder_project
from longwatch.results.proof import Proof, ProofVerdict
from longwatch.results.records import (
    Cell,
    CellOutcome,
    Commit,
    Kind,
    Machine,
    Observation,
    Point,
    Run,
    RunStatus,
    Seen,
    Series,
    Status,
    Triage,
    by_series,
    least_disturbed,
    outcome,
)
from longwatch.results.store.database import Database, id_list

# A run on another host cannot be asked whether it lives, so a long silence has to tell.
_ABANDONED_AFTER_S = 24 * 3600


def list_projects(database: Database) -> list[str]:
    return [name for (name,) in database.query("SELECT name FROM projects ORDER BY name")]


def stored_branch(database: Database, project: str) -> MainBranch | None:
    sql = "SELECT tip, tip_at, branch, past_tips FROM projects WHERE name = :project AND tip IS NOT NULL"
    for tip, seen_at, name, past_tips in database.query(sql, project=project):
        return MainBranch(tip, seen_at, name or "", frozenset((past_tips or "").split()))
    return None


class Store:
    """A view of one project that remembers what it has read. Make a new one to see new results; that is cheap.

    `project` defaults to the current folder's, or to the only one. `tip` picks the branch that `history` follows.
    """

    def __init__(self, database: Database, project: str | None = None, tip: str | None = None) -> None:
        known = dict(database.query("SELECT name, id FROM projects ORDER BY name"))
        if not known:
            raise NoResultsError(f"no results in {database}; measure with `longwatch run`, or use `longwatch import`")
        name = project or (next(iter(known)) if len(known) == 1 else folder_project())
        if name is None or name not in known:
            problem = f"no project {project!r}" if project else "several projects"
            raise ResultsError(f"{database} has {problem}; pass --project with one of: {', '.join(known)}")
        self.database = database
        self.project: str = name
        self._project_id = known[name]
        self._chosen_tip = tip
        self.main_branch = stored_branch(database, name)
        self.tip = tip or (self.main_branch.tip if self.main_branch else None)
        self._is_tip_exact = bool(tip or (self.main_branch and self.main_branch.seen_at))
        # For each series, a number that grows whenever it gains a measurement. Read first: if a writer is at work,
        # an analysis then holds more than its number says, and is done again, but never less.
        self.revisions: dict[int, int] = dict(
            self._query("SELECT id, revision FROM series WHERE project_id = :project")
        )
        # Runs that start later are left out, so each run's commit is always known.
        self._run_index = self._query(
            "SELECT r.id, c.hash, r.working_tree, r.machine_id FROM runs r JOIN commits c ON c.id = r.commit_id"
            " WHERE r.project_id = :project ORDER BY COALESCE(r.started_at, c.date, c.recorded_at), r.id"
        )

    @classmethod
    def open(cls, location: str | os.PathLike[str] | None = None, project: str | None = None) -> Self:
        return cls(Database(location), project)

    def reopened(self) -> "Store":
        """On the same branch, with what has been stored since."""
        return Store(self.database, self.project, self._chosen_tip)

    @cached_property
    def ancestry(self) -> Ancestry:
        rows = self._query(
            "SELECT hash, date, subject, parents, url FROM commits WHERE project_id = :project"
            " ORDER BY COALESCE(date, recorded_at), id"
        )
        commits = [
            Commit(commit_hash, from_epoch(date), subject, tuple(parents.split()), url)
            for commit_hash, date, subject, parents, url in rows
        ]
        return Ancestry(commits)

    @cached_property
    def run_ids(self) -> dict[str, list[int]]:
        """The runs of each measured commit, oldest first, working-tree runs aside."""
        by_commit: dict[str, list[int]] = {}
        for run_id, commit_hash, working_tree, _ in self._run_index:
            if not working_tree:
                by_commit.setdefault(commit_hash, []).append(run_id)
        return by_commit

    @cached_property
    def working_tree_run_ids(self) -> list[int]:
        return [run_id for run_id, _, working_tree, _ in self._run_index if working_tree]

    @cached_property
    def run_machines(self) -> dict[int, int]:
        """Each run's key in `machines`."""
        return {run_id: machine_id for run_id, _, _, machine_id in self._run_index}

    @cached_property
    def commits(self) -> list[Commit]:
        """The measured commits of every branch, oldest first."""
        return [commit for commit in self.ancestry.ordered if commit.hash in self.run_ids]

    @cached_property
    def commit_position(self) -> dict[str, int]:
        """Places in `commits`."""
        return {commit.hash: index for index, commit in enumerate(self.commits)}

    @cached_property
    def graph(self) -> BranchGraph:
        """The commits that the tip contains."""
        is_behind = self.tip in self.ancestry.commits and not self._is_tip_exact  # as format 0001 left it on merging
        return self.graph_of(self.ancestry.newest_descendant(self.tip) if self.tip and is_behind else self.tip)

    def graph_of(self, tip: str | None) -> BranchGraph:
        past_tips = self.main_branch.past_tips if self.main_branch else ()
        return BranchGraph(self.ancestry, self.ancestry.line(tip, past_tips, self.run_ids), self.run_ids)

    @cached_property
    def line(self) -> list[Commit]:
        """The tip's first-parent line, measured or not, oldest first."""
        return self.graph.line

    @cached_property
    def measured(self) -> list[Commit]:
        """The commits of `line` that have results."""
        return [commit for commit in self.line if commit.hash in self.run_ids]

    @cached_property
    def line_position(self) -> dict[str, int]:
        """Places in `line`. A commit of a merged branch has the place of its merge."""
        return self.graph.places

    @cached_property
    def machines(self) -> dict[int, Machine]:
        rows = self._query("SELECT id, fingerprint, name, hardware FROM machines")
        return {one: Machine(fingerprint, name, from_json(hardware)) for one, fingerprint, name, hardware in rows}

    @cached_property
    def series(self) -> dict[int, Series]:
        rows = self._query(
            "SELECT params, id, machine_id, environment, benchmark, unit, kind, higher_is_better, version, suite, name"
            " FROM series WHERE project_id = :project ORDER BY id"
        )
        all_params = from_json(f"[{','.join(params for params, *_ in rows)}]")  # one call is much quicker than many
        series = {}
        for row, params in zip(rows, all_params, strict=True):
            _, series_id, machine_id, environment, benchmark, unit, kind, higher_is_better, version, suite, name = row
            if machine := self.machines.get(machine_id):
                metric = (benchmark, params, unit, Kind(kind), bool(higher_is_better), version, suite, name)
                series[series_id] = Series(*metric, id=series_id, machine=machine, environment=environment)
        return series

    def packages(self, run_ids: Iterable[int]) -> dict[int, dict[str, str]]:
        rows = self._query(f"SELECT id, packages FROM runs WHERE id IN {id_list(run_ids)}")
        return {run_id: from_json(packages) for run_id, packages in rows}

    def runs(self, ids: Iterable[int] | None = None, *, limit: int | None = None) -> list[Run]:
        """Newest first."""
        wanted = None if ids is None else set(ids)
        hashes = {run_id: commit_hash for run_id, commit_hash, _, _ in reversed(self._run_index)}
        chosen = [run_id for run_id in hashes if wanted is None or run_id in wanted][:limit]
        rows = self._query(f"SELECT id, {', '.join(_RUN_COLUMNS)} FROM runs WHERE id IN {id_list(chosen)}")
        fields = {run_id: dict(zip(_RUN_COLUMNS, row, strict=True), id=run_id) for run_id, *row in rows}
        return [self._run(fields[run_id], self.ancestry.commits[hashes[run_id]]) for run_id in chosen]

    def run_counts(self, run_ids: Iterable[int]) -> dict[int, Counter[Status]]:
        """How many measurements of each status the runs hold."""
        counts: dict[int, Counter[Status]] = {run_id: Counter() for run_id in run_ids}
        sql = f"SELECT run_id, status, COUNT(*) FROM measurements WHERE run_id IN {id_list(counts)} GROUP BY 1, 2"
        for run_id, status, count in self._query(sql):
            counts[run_id][Status(status)] = count
        return counts

    def cell_outcomes(self, run: Run) -> list[CellOutcome]:
        """Every cell that the run planned or holds. One failed metric fails its cell. The probe is no cell."""
        outcomes = {cell: CellOutcome(cell, None) for cell in run.planned}
        precedence = [None, Status.SKIPPED, Status.OK, Status.FAILED]
        for observation in self.observations(run_ids=[run.id]):
            series = self.series[observation.series_id]
            if series.kind is Kind.PROBE:
                continue
            cell = executed_cell(series)
            if cell not in outcomes or precedence.index(observation.status) > precedence.index(outcomes[cell].status):
                outcomes[cell] = CellOutcome(cell, observation.status, observation.reason)
        return list(outcomes.values())

    def observations(
        self, *, run_ids: Iterable[int] | None = None, series_ids: Iterable[int] | None = None
    ) -> list[Observation]:
        """Measurements with their samples, in the order in which they were stored."""
        rows = self._query(
            "SELECT series_id, run_id, status, value, samples, reason, details FROM measurements"
            f" WHERE {self._selection(run_ids, series_ids)} ORDER BY id"
        )
        statuses = {status.value: status for status in Status}
        observations = []
        for series_id, run_id, status, value, packed, reason, details in rows:
            if packed[-len(ZEROED_SAMPLES) :] == ZEROED_SAMPLES or "\0" in reason:
                self.database.check()
            if series_id in self.series:
                samples, parsed = unpack_samples(packed), from_json(details) if details else None
                observations.append(Observation(series_id, run_id, statuses[status], value, samples, reason, parsed))
        return observations

    def observations_at(self, commit_hash: str, series_ids: Iterable[int] | None = None) -> list[Observation]:
        return self.observations(run_ids=self.run_ids.get(commit_hash, ()), series_ids=series_ids)

    def runs_measuring(self, series_ids: Iterable[int]) -> set[int]:
        """The runs in which any of these series has a value or a failure, working-tree runs aside."""
        rows = self._query(
            "SELECT id FROM runs WHERE project_id = :project AND NOT working_tree AND EXISTS (SELECT 1 FROM"
            f" measurements m WHERE run_id = runs.id AND series_id IN {id_list(series_ids)} AND m.status != :skipped)",
            skipped=Status.SKIPPED.value,
        )
        return {run_id for (run_id,) in rows}

    def values(
        self, *, run_ids: Iterable[int] | None = None, series_ids: Iterable[int] | None = None
    ) -> list[tuple[int, int, float]]:
        """Series, run and value of the measurements that succeeded undisturbed: the quick way to read many."""
        selection = f"{self._selection(run_ids, series_ids)} AND value IS NOT NULL AND NOT disturbed"
        return self._query(f"SELECT series_id, run_id, value FROM measurements WHERE {selection}")

    def snapshot(self, commit_hash: str) -> dict[int, Point]:
        """Every series' point at one commit."""
        grouped = by_series(self.observations_at(commit_hash))
        return {one: to_point(self.ancestry.commits[commit_hash], group) for one, group in grouped.items()}

    def history(self, series_id: int) -> list[Point]:
        """A series' points along `line`, oldest first."""
        return self._points(series_id, self._line_runs, None)

    def first_holding(self, points: Sequence[Point], commit: Commit) -> Commit:
        """Where a history shows a commit: one of a merged branch is shown by the first point after its merge."""
        place = self.line_position.get(commit.hash, math.inf)
        return next((one.commit for one in points if self.line_position[one.commit.hash] >= place), commit)

    def merged_points(self, series_id: int, hashes: Iterable[str]) -> list[Point]:
        """A series' points at some of the commits in `graph.merged`, oldest first."""
        runs = {run: self.ancestry.position[one] for one in hashes for run in self.run_ids[one]}
        return self._points(series_id, runs, runs)

    def _points(self, series_id: int, position: dict[int, int], read: Iterable[int] | None) -> list[Point]:
        """`position` has the runs that count, with their commits' places in the ancestry. `read` limits the query."""
        values: dict[int, list[float]] = {}
        sql = f"SELECT run_id FROM measurements WHERE disturbed AND series_id = {int(series_id)}"
        troubled = {position[run_id] for (run_id,) in self._query(sql) if run_id in position}
        sql = f"SELECT run_id, value FROM measurements WHERE {self._selection(read, [series_id])}"
        for run_id, value in self._query(sql):
            if run_id not in position:
                continue
            if value is None:
                troubled.add(position[run_id])
            else:
                values.setdefault(position[run_id], []).append(value)
        line, ok = self.ancestry.ordered, Status.OK
        points = {
            index: Point(line[index], ok, group[0] if len(group) == 1 else median(group), len(group))
            for index, group in values.items()
        }
        if troubled:
            grouped = defaultdict(list)
            run_ids = [run_id for index in troubled for run_id in self.run_ids[line[index].hash]]
            for observation in self.observations(run_ids=run_ids, series_ids=[series_id]):
                grouped[position[observation.run_id]].append(observation)
            points |= {index: to_point(line[index], group) for index, group in grouped.items()}
        return [points[index] for index in sorted(points)]

    def triage(self) -> list[Triage]:
        """Every decision ever made, oldest first."""
        rows = self._query(
            "SELECT commit_hash, last_good_hash, series_ids, accepted, note, created_at, sizes FROM triage"
            " WHERE project_id = :project ORDER BY created_at, id"  # a merge can bring an older decision later
        )
        decisions = []
        for commit, last_good, ids, accepted, note, at, sizes in rows:
            seen = None if sizes is None else tuple(Seen(*one) for one in from_json(sizes))
            ids, at = frozenset(from_json(ids)), datetime.fromtimestamp(at, UTC)
            decisions.append(Triage(commit, last_good, ids, bool(accepted), note, at, seen))
        return decisions

    @cached_property
    def proofs(self) -> list[Proof]:
        """Oldest first."""
        rows = self._query(
            f"SELECT {', '.join(_PROOF_COLUMNS)} FROM proofs WHERE project_id = :project ORDER BY created_at, id"
        )
        proofs = (_proof(dict(zip(_PROOF_COLUMNS, row, strict=True))) for row in rows)
        return [proof for proof in proofs if proof.series_id in self.series]

    def cached(self, key: str) -> str | None:
        """None too where it is damaged, since it can be worked out again."""
        try:
            rows = self._query("SELECT content FROM cache WHERE project_id = :project AND key = :key", key=key)
        except DatabaseError:
            return None
        return unsealed(rows[0][0]) if rows else None

    @cached_property
    def _line_runs(self) -> dict[int, int]:
        return {run: self.ancestry.position[one.hash] for one in self.measured for run in self.run_ids[one.hash]}

    def _selection(self, run_ids: Iterable[int] | None, series_ids: Iterable[int] | None) -> str:
        if run_ids is None:
            return f"series_id IN {id_list(self.series if series_ids is None else series_ids)}"
        of_runs = f"run_id IN {id_list(run_ids)}"
        return of_runs if series_ids is None else f"{of_runs} AND series_id IN {id_list(series_ids)}"

    def _query(self, sql: str, **params: Any) -> list[Any]:
        return self.database.query(sql, project=self._project_id, **params)

    def _run(self, fields: dict[str, Any], commit: Commit) -> Run:
        status, pid, updated_at = RunStatus(fields["status"]), fields.pop("pid"), fields.pop("updated_at")
        if status is RunStatus.RUNNING and not _is_alive(fields["host"], pid, updated_at):
            status = RunStatus.INCOMPLETE
        machine = self.machines[fields.pop("machine_id")]
        fields |= {name: from_json(fields[name]) for name in ("packages", "details")}
        fields |= {name: from_epoch(fields[name]) for name in ("started_at", "finished_at")}
        fields |= {name: bool(fields[name]) for name in ("dirty", "working_tree")}
        fields |= {"status": status, "planned": tuple(Cell(*cell) for cell in from_json(fields["planned"]))}
        return Run(self.project, commit, machine, **fields)


_RUN_COLUMNS = (
    *("machine_id", "key", "batch", "environment", "source", "status", "host", "profile", "jobs", "shard", "pid"),
    *("dirty", "working_tree", "started_at", "finished_at", "updated_at", "packages", "details", "planned"),
)
_PROOF_COLUMNS = (
    *("series_id", "base", "head", "verdict", "note", "hotspots", "base_value", "head_value", "ratio", "low", "high"),
    *("threshold", "created_at", "is_failure", "is_narrowed"),
)


def _proof(fields: dict[str, Any]) -> Proof:
    low, high, profile = fields.pop("low"), fields.pop("high"), fields.pop("hotspots")
    fields |= {name: bool(fields[name]) for name in ("is_failure", "is_narrowed")}
    fields |= {"verdict": ProofVerdict(fields["verdict"]), "created_at": from_epoch(fields["created_at"])}
    hotspots = Hotspots.from_dict(from_json(profile)) if profile else None
    return Proof(**fields, interval=None if low is None else (low, high), hotspots=hotspots)


def to_point(commit: Commit, observations: Sequence[Observation]) -> Point:
    status, reason = outcome(observations)
    executions = least_disturbed(observations)
    values = [one.value for one in executions if one.value is not None]
    if status is not Status.OK:
        return Point(commit, status, None, len(values), reason)
    return Point(commit, status, median(values), len(values), reason, executions[0].is_disturbed)


def _is_alive(host: str, pid: int | None, updated_at: float) -> bool:
    if pid is None or host != socket.gethostname():
        return time.time() - updated_at < _ABANDONED_AFTER_S
    import psutil

    try:
        process = psutil.Process(pid)
        # A process that began after the run's last sign of life has only inherited its number.
        return bool(process.status() != psutil.STATUS_ZOMBIE and process.create_time() < updated_at + 60)
    except psutil.Error:
        return False
