"""Which commits `NEW` means. The database decides, by the runs with the same profile, jobs and shard."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import takewhile

from asv import results

from longwatch.measure.runner.session import Session
from longwatch.results.records import Run, RunStatus


@dataclass(frozen=True)
class NewCommits:
    hashes: list[str]  # in the order in which to measure them
    # The newest and the oldest new commit of each branch. Runs keep these, so that `--resume` knows of the commits
    # that an interrupted invocation never reached.
    spans: list[tuple[str, str]]


def new_commits(session: Session) -> NewCommits:
    """In a `pool`, any machine's runs count, since tonight's hardware may not be last night's."""
    store, project, options = session.store(), session.project, session.options
    pool, resume = options.pool, options.resume or options.pool
    selection = (session.recorder.source, session.profile, options.jobs, options.shard)
    runs = [
        run
        for run in (store.runs() if store else ())
        if (run.source, run.profile, run.jobs, run.shard) == selection
        and not run.working_tree
        and (pool or session.is_own(run))
    ]
    complete = [run for run in runs if run.status is RunStatus.COMPLETE]
    done = {run.commit.hash for run in complete}
    known = {run.commit.hash for run in runs} if pool else done
    if store is None and not pool:  # a project that has just taken up the plugin
        known = set(results.iter_existing_hashes(project.conf.results_dir))
    hashes, spans = [], []
    for branch in project.conf.branches:
        line = project.asv_repo.get_branch_commits(branch)
        fresh = list(takewhile(lambda one: one not in known, line))
        if pool and len(fresh) == len(line):
            fresh = line[:1]  # the history starts here
        spans += [(fresh[0], fresh[-1])] if fresh else []
        wanted = {*fresh, *(_meant(line, runs) - done if resume else ())}
        chosen = [one for one in line if one in wanted]
        if pool and chosen:
            done_here = {run.commit.hash for run in complete if session.is_own(run)}
            chosen[1:1] = _base(line[line.index(chosen[0]) + 1 :], known, done_here)
        hashes += chosen
    return NewCommits(list(dict.fromkeys(hashes)), spans)


def _meant(line: Sequence[str], runs: Sequence[Run]) -> set[str]:
    """The commits that earlier invocations set out to measure."""
    position = {commit_hash: index for index, commit_hash in enumerate(line)}
    spans = {tuple(span) for run in runs for span in run.details.get("new", ())}
    ranges = (line[position[first] : position[last] + 1] for first, last in spans if {first, last} <= position.keys())
    return {run.commit.hash for run in runs}.union(*ranges)


def _base(older: Sequence[str], known: Container[str], done_here: Container[str]) -> list[str]:
    """The previous night's commit, unless this hardware has it. Points of different hardware are never compared."""
    base = next((one for one in older if one in known), None)
    return [] if base is None or base in done_here else [base]
