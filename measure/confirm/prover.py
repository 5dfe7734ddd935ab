"""Measures one pair of commits side by side, narrows a regression down to its commit, and stores each verdict."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property

from longwatch.measure.console import say
from longwatch.measure.explain.profiling import find_hotspots
from longwatch.measure.recording import Recorder
from longwatch.measure.runner.checkouts.environment import series_environment
from longwatch.measure.runner.plan import Task
from longwatch.measure.runner.session import Session
from longwatch.measure.runner.side_by_side.bisection import follow
from longwatch.measure.runner.side_by_side.rounds import CONFIRMING_ROUNDS, measure_in_rounds, needs_another_round
from longwatch.measure.runner.side_by_side.sides import Sides, git_repository
from longwatch.measure.target import Target
from longwatch.results.alerts.findings import MAX_REASON
from longwatch.results.alerts.leads import Lead
from longwatch.results.compare import Row
from longwatch.results.compare.verdict import Verdict
from longwatch.results.errors import ResultsError
from longwatch.results.history.git import Repository
from longwatch.results.proof import Proof, ProofVerdict
from longwatch.results.records import Commit, Kind, Measurement
from longwatch.results.settings import Settings
from longwatch.results.store import Store
from longwatch.results.store.commands import RUNNER_SOURCES
from longwatch.results.text import one_line
from longwatch.results.units import format_ratio


class Prover:
    """`session` records into a scratch database, and `recorder` into the history that `store` reads."""

    def __init__(self, session: Session, store: Store, recorder: Recorder, settings: Settings) -> None:
        self._session, self._store, self._recorder, self._settings = session, store, recorder, settings
        self._known_commits: dict[str, bool] = {}

    def obstacle(self, lead: Lead) -> str:
        """Why it cannot be measured here, if it cannot."""
        series, session = lead.series, self._session
        if series.machine.fingerprint != session.recorder.machine.fingerprint:
            runs = self._store.runs(self._store.run_ids.get(lead.head, ()))
            if sources := {run.source for run in runs if run.machine == series.machine} - RUNNER_SOURCES:
                return f"its results were imported or come from another command ({', '.join(sorted(sources))})"
            return f"it was measured on another machine, {series.machine.name}"
        for one in (lead.base, lead.head):
            if one not in self._known_commits:
                self._known_commits[one] = self._repository.resolve(one) == one
            if not self._known_commits[one]:
                return f"this clone lacks the commit {Commit(one).short}, so fetch it"
        if series.key not in self._tasks:
            where = f"the profile {session.profile!r}" if session.profile else "today's benchmarks"
            return f"it has cells that are not in {where}; --profile, --model and --jobs choose others"
        if series.environment != series_environment(session.project.conf, self._sides.envs[0], False):
            return f"it was measured in another environment, {series.environment}"
        return ""

    def overrun_s(self, lead: Lead) -> float:
        """By how much its rounds are likely to miss the time budget."""
        return max(2 * CONFIRMING_ROUNDS * self._tasks[lead.series.key].estimated_s - self._session.budget.left_s(), 0)

    def settle(self, leads: Sequence[Lead]) -> None:
        """They share their two commits. Each verdict is stored at once, so the end of the budget loses none."""
        commits = [self._repository.commit(one) for one in (leads[0].base, leads[0].head)]
        is_narrow = leads[0].is_recheck or commits[0].hash in commits[1].parents[:1]
        shown = [one for one in self._measure(leads, commits, is_narrowed=is_narrow) if one[2].confirms]
        if not shown or leads[0].is_recheck:
            return
        lead, row, _ = shown[0]
        if not is_narrow:
            culprit = follow(self._sides, commits[0], commits[1], row, self._settings)
            if culprit.commit is None:  # on a noisy machine, a wrong turn is likelier than a drift
                culprit = follow(self._sides, commits[0], commits[1], row, self._settings)
            if culprit.commit is None or culprit.last_good is None or culprit.row is None:
                final = [replace(one, is_narrowed=True, created_at=datetime.now(UTC)) for _, _, one in shown]
                self._recorder.record_proofs(self._store.project, final)
                return
            commits = [culprit.last_good, culprit.commit]
            self._prove(lead, commits, culprit.row, is_narrowed=True)
            if others := [one for one, _, _ in shown[1:]]:
                self._measure(others, commits, is_narrowed=True)

    def profile(self, lead: Lead, proof: Proof) -> None:
        """Stores the proof again, with the functions that grew."""
        commits = [self._repository.commit(one) for one in (proof.base, proof.head)]
        say(f"Profiling {commits[1].short} beside {commits[0].short}.")
        if lead.series.kind is Kind.MEMORY:  # compiles the kernels, which would take minutes with allocations traced
            self._sides.check_out(commits)
            self._sides.measure(self._tasks[lead.series.key], head_first=False, min_sampling_s=0)
        hotspots = find_hotspots(self._sides, commits, lead.series)
        self._recorder.record_proofs(
            self._store.project, [replace(proof, hotspots=hotspots, created_at=datetime.now(UTC))]
        )
        say(f"  {one_line(hotspots.conclusion)}")

    @cached_property
    def _repository(self) -> Repository:
        return git_repository(self._session.project)

    @cached_property
    def _sides(self) -> Sides:
        return Sides(self._session, [self._repository.commit("HEAD")] * 2)

    @cached_property
    def _tasks(self) -> dict[str, Task]:
        """By the keys of their metrics."""
        if self._session.selection and not self._session.selection.num_cells:
            return {}
        return {metric.key: task for task in self._sides.tasks for metric in task.metrics.values()}

    def _measure(
        self, leads: Sequence[Lead], commits: Sequence[Commit], *, is_narrowed: bool
    ) -> list[tuple[Lead, Row, Proof]]:
        say(f"Measuring {commits[1].short} beside {commits[0].short}.")
        self._sides.check_out(commits)
        if self._sides.unjudgeable:
            raise ResultsError(self._sides.unjudgeable)
        tasks = list({id(task): task for task in (self._tasks[lead.series.key] for lead in leads)}.values())
        noisy = {lead.series.key for lead in leads if not lead.is_failure}

        def needs_round(row: Row, num_rounds: int) -> bool:
            return row.series.key in noisy and needs_another_round(row, num_rounds)

        comparison = measure_in_rounds(self._sides, commits, tasks, self._settings, needs_round)
        rows = {row.series.key: row for row in comparison.rows}
        skipped = Row(leads[0].series, Verdict.INCOMPARABLE, note="it was skipped at both commits")
        found = [(lead, rows.get(lead.series.key, skipped)) for lead in leads]
        return [(lead, row, self._prove(lead, commits, row, is_narrowed=is_narrowed)) for lead, row in found]

    def _prove(self, lead: Lead, commits: Sequence[Commit], row: Row, *, is_narrowed: bool) -> Proof:
        proof = Proof(
            series_id=lead.series.id,
            base=commits[0].hash,
            head=commits[1].hash,
            verdict=_verdict(lead, row),
            base_value=row.base,
            head_value=row.head,
            ratio=row.ratio,
            interval=row.interval,
            threshold=self._settings.rule(lead.series).smallest,
            note=row.note[:MAX_REASON],
            is_failure=lead.is_failure,
            is_narrowed=is_narrowed,
            created_at=datetime.now(UTC),
        )
        for commit in commits:
            self._fill_gap(commit)
        self._recorder.record_proofs(self._store.project, [proof])
        size = "" if lead.is_failure or row.ratio is None else f", {format_ratio(row.ratio)}"
        say(f"  {proof.verdict.capitalize()} at {commits[1].short}{size}: {self._sides.name_of(lead.series)}")
        return proof

    def _fill_gap(self, commit: Commit) -> None:
        """Where bisection ends at a commit that the history lacks, its last run becomes that commit's point."""
        history, scratch = self._store.reopened(), self._session.store()
        assert scratch
        (run,) = scratch.runs(scratch.run_ids[commit.hash], limit=1)
        held, place = history.snapshot(commit.hash), (run.machine.fingerprint, run.environment)
        own = (one for one in history.series.values() if (one.machine.fingerprint, one.environment) == place)
        lacking = {one.key for one in own if one.id not in held}
        newest = {
            one.series_id: Measurement(series, one.value, one.samples, one.status, one.reason, one.details)
            for one in scratch.observations(run_ids=[run.id])
            if (series := scratch.series[one.series_id]).key in lacking
        }
        if newest:
            self._recorder.record_finished([(Target(history.project, commit), run, list(newest.values()))])


def _verdict(lead: Lead, row: Row) -> ProofVerdict:
    if lead.is_failure:
        is_there, is_gone = row.is_new_failure and row.base is not None, row.head is not None
    else:
        is_there, is_gone = row.verdict is Verdict.REGRESSED, row.verdict in (Verdict.UNCHANGED, Verdict.IMPROVED)
    return ProofVerdict.CONFIRMED if is_there else ProofVerdict.REFUTED if is_gone else ProofVerdict.INCONCLUSIVE
