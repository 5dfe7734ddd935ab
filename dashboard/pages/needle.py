"""Whether needles are found, and at what cost, by length and depth."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from longwatch.dashboard.figures.needle import depth_label, format_square, needle_figure
from longwatch.dashboard.pages.selection import Grouping, Selection, newest_of
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import Column, Entry, Table
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node, blocks, cells, controls, tables
from longwatch.results.params import told_apart
from longwatch.results.records import Commit, Series
from longwatch.results.scores import format_score, interval, num_questions
from longwatch.results.sweeps.groups import machine_labels
from longwatch.results.sweeps.needle import (
    Grid,
    NeedleTest,
    Position,
    Square,
    depths_of,
    find_tests,
    lengths_of,
    overall_accuracy,
    read_grids,
    with_bases,
)
from longwatch.results.text import counted, reason_summary
from longwatch.results.units import format_params
from longwatch.results.wording import describe, joined, size

_TITLES = {"accuracy": "Accuracy", "latency": "Time to first token", "memory": "Peak memory"}
_UNITS = {"accuracy": "fraction", "latency": "seconds", "memory": "bytes"}
_NOTES = {
    "accuracy": "The share of what was asked for that the answers held.",
    "latency": "Depths of one length may share a cached prefix. The first one asked pays for the whole prefill.",
    "memory": "The most that the job had held by then.",
}
_MAX_COLUMNS_SIDE_BY_SIDE = 6
_FIRST_TEST = {"model_name": "builtin:lookup", "max_length": 8000, "lengths": 4, "depths": 3}
_TESTS = Grouping(
    "needle test",
    {"test": "Test"},
    lambda store, _: {key: one.series for key, one in find_tests(store).items()},
    "base",
)


@dataclass(frozen=True)
class Needles:
    """What the page shows. With a base, each square also has its value at `base_commit`, in `base_test` or this."""

    chosen: Selection[str]
    tests: Mapping[str, NeedleTest]
    base_test: NeedleTest | None
    grids: Mapping[str, Grid]

    @property
    def test(self) -> NeedleTest:
        return self.tests[self.chosen.key]

    @property
    def base_commit(self) -> Commit | None:
        return self.chosen.versus or (self.chosen.commit if self.base_test else None)


def draw(snapshot: Snapshot, view: View) -> Node:
    top = blocks.heading("Needle", "Facts are hidden in a long prompt, and the model is asked for them.")
    if (shown := _choose(snapshot, view)) is None:
        advice = "The `default` and `nightly` profiles fill this page. The test below needs no download."
        command = controls.command(snapshot.commands.step("To try one", "needle", **_FIRST_TEST))
        empty = blocks.empty_state("No needle results in this project", blocks.with_code(advice), command)
        return [top, *_TESTS.elsewhere(snapshot, view), empty]
    view, pinned = shown.chosen.pin(view)
    page = [top, _toolbar(shown), pinned]
    if view.get("base") and not shown.base_test:
        page.append(blocks.notice("The base test that this link names is not here; choose another.", "warning"))
    if not shown.grids:
        return [*page, shown.chosen.unmeasured(view, "No needles at this commit")]
    return [
        *page,
        *_caveats(shown),
        *shown.chosen.notices(view),
        _tiles(shown),
        *_base_heading(shown, view),
        *_charts(shown, view),
        blocks.section("All squares", None, controls.table_tools(view, "Search squares")),
        tables.grid(view, _table(shown, view)),
    ]


def table(snapshot: Snapshot, view: View) -> Table:
    shown = _choose(snapshot, view)
    return _table(shown, view) if shown else Table((), ())


def report_section(snapshot: Snapshot) -> list[Node]:
    """The test that was run last."""
    shown = _choose(snapshot, View())
    if shown is None or not shown.grids:
        return []
    note = joined(_test_labels(shown)[shown.test.key], f"commit {shown.chosen.commit.short}")
    return [blocks.section("Needle test", note), *_caveats(shown), *_charts(shown, None)]


def _choose(snapshot: Snapshot, view: View) -> Needles | None:
    if (chosen := _TESTS.choose(snapshot, view)) is None:
        return None
    every = snapshot.remember("needle tests", lambda: find_tests(snapshot.store))
    tests = {key: every[key] for key in chosen.groups}
    test, base_test = tests[chosen.key], tests.get(view.get("base"))
    if base_test and not chosen.versus and chosen.commit not in (commits := chosen.commits_of(base_test.key)):
        chosen = replace(chosen, versus=newest_of(snapshot.store, commits))
    grids = read_grids(test, chosen.points)
    if chosen.versus or base_test:
        grids = with_bases(grids, base_test or test, snapshot.points_at((chosen.versus or chosen.commit).hash))
    return Needles(chosen, tests, base_test, grids)


def _caveats(shown: Needles) -> list[Node]:
    failed = sorted(
        (position.context_length, reason_summary(square.reason))
        for grid in shown.grids.values()
        for position, square in grid.items()
        if square.value is None
    )
    notices = cells.failure_notices((f"{size(length)} tokens", reason) for length, reason in failed)
    if shown.test.settings.get("model") == "builtin:lookup":
        notices.insert(0, blocks.notice("builtin:lookup checks the engine. It tells nothing about a language model."))
    return notices


def _charts(shown: Needles, view: View | None) -> list[Node]:
    def link(series: Series) -> str | None:
        return view.link("history", series=series.id, point=shown.chosen.commit.short) if view else None

    cards = []
    for measure, squares in shown.grids.items():
        figure = needle_figure(squares, shown.base_commit is not None, link)
        height = 56 + max(34 * len(depths_of(squares)), 48)
        chart = blocks.chart(f"needle {measure}", figure, f"{_TITLES[measure]} by context length and depth", height)
        is_by_job = measure == "latency" and depths_of(squares) == [None]
        note = "With nothing cached." if is_by_job else _NOTES[measure]
        cards.append(blocks.card(chart, title=_TITLES[measure], note=note))
    num_lengths = len(lengths_of(position for squares in shown.grids.values() for position in squares))
    is_narrow = num_lengths <= _MAX_COLUMNS_SIDE_BY_SIDE and len(cards) == len(_TITLES)
    return [cards[0], blocks.columns(cards[1:])] if is_narrow else cards


def _base_heading(shown: Needles, view: View) -> list[Node]:
    if (commit := shown.base_commit) is None:
        return []
    base_test, head = shown.base_test or shown.test, shown.chosen.commit
    subject = "The base test" if shown.base_test else "This test"
    if commit not in shown.chosen.commits_of(base_test.key):
        return [blocks.notice(f"{subject} was not run at {commit.short}; choose another commit.", "warning")]
    if not any(one.base is not None or one.has_base_failed for grid in shown.grids.values() for one in grid.values()):
        text = f"{subject} has none of these lengths and depths at {commit.short}, or only with another workload."
        return [blocks.notice(text, "warning")]
    note = "Orange is worse, blue is better, and a dash marks what the base lacks."
    note += " These are plain differences, with no allowance for noise."
    if base_test is shown.test:
        verdicts = blocks.link_button("Verdicts", view.link("compare", base=commit.short, head=head.short))
        return [blocks.section(f"{head.short} against {commit.short}", note, verdicts)]
    is_elsewhere = base_test.series[0].machine != shown.test.series[0].machine
    note += " The base ran on other hardware, so its times and memory differ for that too." * is_elsewhere
    return [blocks.section(f"Against {_test_labels(shown)[base_test.key]}, at {commit.short}", note)]


def _tiles(shown: Needles) -> Node:
    mean, num_squares, num_failed, length, count = overall_accuracy(shown.grids.get("accuracy", {}))
    failures = f", and {counted(num_failed, 'failed job')}" if num_failed else ""
    found = "–" if mean is None else f"{mean:.1%}"
    extent = f"over {counted(num_squares, 'square')}"
    if mean is not None and count:
        low, high = interval(mean, count)
        extent = f"{low:.0%} to {high:.0%} (95% interval), over {counted(count, 'question')}"
    tiles = [
        blocks.tile("Found", found, extent + failures),
        blocks.tile("Every needle found up to", *(("–",) if length is None else (size(length), "tokens"))),
    ]
    for measure, label in (("latency", "Slowest first token"), ("memory", "Peak memory")):
        if measured := [one for one in shown.grids.get(measure, {}).items() if one[1].value is not None]:
            position, square = max(measured, key=lambda one: one[1].value or 0)
            tiles.append(blocks.tile(label, format_square(square), f"at {size(position.context_length)} tokens"))
    return blocks.tiles(*tiles)


def _table(shown: Needles, view: View) -> Table:
    rows: dict[Position, dict[str, Entry]] = {}
    commit, base = shown.chosen.commit, shown.base_commit
    base_test = [Column("base params", hidden=True)] if shown.base_test else []
    columns = [Column("context_length", "Context length", numeric=True), Column("depth_percent", "Depth", numeric=True)]
    for measure, squares in shown.grids.items():
        name = f"{measure} ({_UNITS[measure]})"
        columns.append(Column(name, _TITLES[measure], numeric=True))
        columns += cells.base_columns(name, f"{_TITLES[measure]} of the base") if base else []
        for position, square in squares.items():
            length = position.context_length
            params = {**shown.test.settings, **{key: at for key, at in position._asdict().items() if at is not None}}
            row = rows.setdefault(position, cells.origin_entries(square.series, params, commit, base))
            row |= {"base params": Entry(format_params(shown.base_test.settings))} if shown.base_test else {}
            row["context_length"] = Entry(length, size(length))
            row["depth_percent"] = Entry(position.depth_percent, depth_label(position.depth_percent))
            href = view.link("history", series=square.series.id, point=commit.short)
            count = 0 if square.value is None else num_questions(square.series)
            text = format_score(square.value or 0, count) if count else format_square(square)
            row[name] = Entry(square.value, text, href, "broken" if square.value is None else None)
            row |= {"failure": Entry(reason_summary(square.reason))} if square.value is None else {}
            row |= cells.base_entries(name, _base_entry(square), square.value, _UNITS[measure])
    table = Table([*columns, cells.FAILURE, *cells.origin_columns(base), *base_test], list(rows.values()))
    return table.sorted("depth_percent").sorted("context_length")


def _base_entry(square: Square) -> Entry:
    if square.base is not None:
        return Entry(square.base, format_square(square._replace(value=square.base)))
    return tables.value_entry(None, square.series.unit) if square.has_base_failed else Entry(None)


def _toolbar(shown: Needles) -> Node:
    chosen, labels = shown.chosen, _test_labels(shown)
    others = {key: label for key, label in labels.items() if key != chosen.key}
    base = shown.base_test.key if shown.base_test else ""
    commits = chosen.commits_of(base or chosen.key)
    return controls.toolbar(
        *chosen.group_selects(labels),
        controls.commit_select("commit", "Commit", chosen.commits, chosen.commit),
        controls.select("base", "Base test", others, base, resets="versus sort", blank="Another test", grow=2)
        if others
        else None,
        controls.commit_select("versus", "Difference from", commits, chosen.versus, blank="A second commit")
        if len(commits) > 1 or chosen.versus
        else None,
    )


def _test_labels(shown: Needles) -> dict[str, str]:
    machines = machine_labels(shown.chosen.snapshot.store)
    names_machine = len({test.series[0].machine for test in shown.tests.values()}) > 1

    def label(test: NeedleTest) -> str:
        settings = dict(test.settings)
        rounds = settings.pop("rounds", None)
        offload = "offload" if settings.pop("offload", None) == "on" else ""
        source = counted(rounds, "round") if isinstance(rounds, int) else "from a profile"
        return joined(describe(settings), offload, source, test.series[0].machine.name if names_machine else "")

    traits = {
        key: {**test.settings, "suite": test.series[0].suite, "machine": machines[test.series[0].id]}
        for key, test in shown.tests.items()
    }
    return told_apart({key: label(test) for key, test in shown.tests.items()}, traits)
