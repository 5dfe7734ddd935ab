"""Whether needles are found, and at what cost, by length and depth."""

from collections.abc import Mapping
from dataclasses import dataclass

from longwatch.dashboard.figures.needle import depth_label, format_square, needle_figure
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import Column, Entry, Table
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node, blocks, controls, tables
from longwatch.results.records import Commit, Series
from longwatch.results.scores import format_score, interval, num_questions
from longwatch.results.sweeps.needle import (
    Grid,
    NeedleTest,
    Position,
    depths_of,
    find_tests,
    lengths_of,
    overall_accuracy,
    read_grids,
    with_bases,
)
from longwatch.results.text import counted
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


@dataclass(frozen=True)
class Selection:
    tests: Mapping[str, NeedleTest]
    test: NeedleTest
    commit: Commit
    versus: Commit | None
    base_test: NeedleTest | None
    grids: Mapping[str, Grid]

    @property
    def has_base(self) -> bool:
        return bool(self.versus or self.base_test)


def choose(snapshot: Snapshot, view: View) -> Selection | None:
    if not (tests := snapshot.remember("needle tests", lambda: find_tests(snapshot.store))):
        return None
    test = tests[view.choice("test", tests)]
    commit, versus = snapshot.commit(view.get("commit")) or test.commits[-1], snapshot.commit(view.get("versus"))
    base_test, grids = tests.get(view.get("base")), read_grids(test, snapshot.points_at(commit.hash))
    if base_test and not versus and commit not in base_test.commits:
        versus = base_test.commits[-1]
    if versus or base_test:
        grids = with_bases(grids, base_test or test, snapshot.points_at((versus or commit).hash))
    return Selection(tests, test, commit, versus, base_test, grids)


def draw(snapshot: Snapshot, view: View) -> Node:
    top = blocks.heading("Needle", "Facts are hidden in a long prompt, and the model is asked for them.")
    if (chosen := choose(snapshot, view)) is None:
        advice = "This one needs no download. The `nightly` and `million` profiles fill the page too."
        command = controls.command(snapshot.commands.step("To try one", "needle", **_FIRST_TEST))
        return [top, blocks.empty_state("No needle test yet", blocks.with_code(advice), command)]
    page = [top, _toolbar(chosen)]
    if not chosen.grids:
        newest = blocks.link_button("Show the newest results", view.changed(commit=None))
        advice = f"This test was not run at {chosen.commit.short}."
        return [*page, blocks.empty_state("No needles at this commit", advice, newest)]
    if chosen.test.settings.get("model") == "builtin:lookup":
        page.append(blocks.notice("builtin:lookup checks the engine. It tells nothing about a language model."))
    if view.get("base") and not chosen.base_test:
        page.append(blocks.notice("The base test that this link names is not here; choose another.", "warning"))
    return [
        *page,
        _tiles(chosen),
        *(_base_heading(chosen, view) if chosen.has_base else ()),
        *charts(chosen, view),
        blocks.section("All squares", None, controls.table_tools(view, "Search squares")),
        tables.grid(view, _table(chosen, view)),
    ]


def table(snapshot: Snapshot, view: View) -> Table:
    chosen = choose(snapshot, view)
    return _table(chosen, view) if chosen else Table((), ())


def report_section(snapshot: Snapshot) -> list[Node]:
    """The test that was run last."""
    chosen = choose(snapshot, View())
    if chosen is None or not chosen.grids:
        return []
    note = f"{_test_label(chosen.test, names_machine=False)} · commit {chosen.commit.short}"
    return [blocks.section("Needle test", note), *charts(chosen, None)]


def charts(chosen: Selection, view: View | None) -> list[Node]:
    def link(series: Series) -> str | None:
        return view.link("history", series=series.id, point=chosen.commit.short) if view else None

    cards = []
    for measure, squares in chosen.grids.items():
        figure = needle_figure(squares, chosen.has_base, link)
        height = 56 + max(34 * len(depths_of(squares)), 48)
        chart = blocks.chart(f"needle {measure}", figure, f"{_TITLES[measure]} by context length and depth", height)
        is_by_job = measure == "latency" and depths_of(squares) == [None]
        note = "With nothing cached." if is_by_job else _NOTES[measure]
        cards.append(blocks.card(chart, title=_TITLES[measure], note=note))
    num_lengths = len(lengths_of(position for squares in chosen.grids.values() for position in squares))
    is_narrow = num_lengths <= _MAX_COLUMNS_SIDE_BY_SIDE and len(cards) == len(_TITLES)
    return [cards[0], blocks.columns(cards[1:])] if is_narrow else cards


def _base_heading(chosen: Selection, view: View) -> list[Node]:
    base_test, commit = chosen.base_test or chosen.test, chosen.versus or chosen.commit
    subject = "The base test" if chosen.base_test else "This test"
    if commit not in base_test.commits:
        return [blocks.notice(f"{subject} was not run at {commit.short}; choose another commit.", "warning")]
    if all(square.base is None for grid in chosen.grids.values() for square in grid.values()):
        return [blocks.notice(f"{subject} has none of these lengths and depths at {commit.short}.", "warning")]
    note = "Orange is worse and blue is better. These are plain differences, with no allowance for noise."
    if base_test is chosen.test:
        verdicts = blocks.link_button("Verdicts", view.link("compare", base=commit.short, head=chosen.commit.short))
        return [blocks.section(f"{chosen.commit.short} against {commit.short}", note, verdicts)]
    is_elsewhere = base_test.series[0].machine != chosen.test.series[0].machine
    note += " The base ran on other hardware, so its times and memory differ for that too." * is_elsewhere
    return [blocks.section(f"Against {_test_label(base_test, names_machine=is_elsewhere)}, at {commit.short}", note)]


def _tiles(chosen: Selection) -> Node:
    mean, num_squares, num_failed, length, count = overall_accuracy(chosen.grids.get("accuracy", {}))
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
        if measured := [one for one in chosen.grids.get(measure, {}).items() if one[1].value is not None]:
            position, square = max(measured, key=lambda one: one[1].value or 0)
            tiles.append(blocks.tile(label, format_square(square), f"at {size(position.context_length)} tokens"))
    return blocks.tiles(*tiles)


def _table(chosen: Selection, view: View) -> Table:
    rows: dict[Position, dict[str, Entry]] = {}
    columns = [Column("context_length", "Context length", numeric=True), Column("depth_percent", "Depth")]
    for measure, squares in chosen.grids.items():
        name, base_name = f"{measure} ({_UNITS[measure]})", f"base {measure} ({_UNITS[measure]})"
        columns.append(Column(name, _TITLES[measure], numeric=True))
        columns += [Column(base_name, "Base", numeric=True)] if chosen.has_base else []
        for position, square in squares.items():
            length = position.context_length
            row = rows.setdefault(position, {"context_length": Entry(length, size(length))})
            row["depth_percent"] = Entry(position.depth_percent, depth_label(position.depth_percent))
            href = view.link("history", series=square.series.id, point=chosen.commit.short)
            count = 0 if square.value is None else num_questions(square.series)
            text = format_score(square.value or 0, count) if count else format_square(square)
            row[name] = Entry(square.value, text, href, "broken" if square.value is None else None)
            if square.base is not None:
                row[base_name] = Entry(square.base, format_square(square._replace(value=square.base)))
    return Table(columns, list(rows.values())).sorted("depth_percent").sorted("context_length")


def _toolbar(chosen: Selection) -> Node:
    names_machine = len({test.series[0].machine.fingerprint for test in chosen.tests.values()}) > 1
    options = {key: _test_label(test, names_machine=names_machine) for key, test in chosen.tests.items()}
    others = {key: label for key, label in options.items() if key != chosen.test.key}
    base, base_commits = chosen.base_test.key if chosen.base_test else "", (chosen.base_test or chosen.test).commits
    has_commits = len(base_commits) > 1 or chosen.versus
    return controls.toolbar(
        controls.select("test", "Test", options, chosen.test.key, resets="commit base versus sort q rows", grow=2),
        controls.commit_select("commit", "Commit", chosen.test.commits, chosen.commit),
        controls.select("base", "Base test", others, base, resets="versus", blank="Another test", grow=2)
        if others
        else None,
        controls.commit_select("versus", "Difference from", base_commits, chosen.versus, blank="A second commit")
        if has_commits
        else None,
    )


def _test_label(test: NeedleTest, *, names_machine: bool) -> str:
    series, settings = test.series[0], dict(test.settings)
    rounds = settings.pop("rounds", None)
    offload = "offload" if settings.pop("offload", None) == "on" else ""
    source = counted(rounds, "round") if isinstance(rounds, int) else "asv"
    return joined(describe(settings), offload, source, series.machine.name if names_machine else "")
