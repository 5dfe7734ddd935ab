"""Whether needles are found, and at what cost, by length and depth."""

from collections.abc import Mapping
from dataclasses import dataclass

from longwatch.dashboard.figures.needle import depth_label, format_square, needle_figure
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import Column, Entry, Table
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node, blocks, controls, tables
from longwatch.dashboard.wording import describe, joined, size
from longwatch.results.records import Commit, Series
from longwatch.results.reports.text import counted
from longwatch.results.sweeps.needle import (
    Grid,
    NeedleTest,
    Position,
    depths_of,
    find_tests,
    lengths_of,
    overall_accuracy,
    read_grids,
)

_TITLES = {"accuracy": "Accuracy", "latency": "Time to first token", "memory": "Peak memory"}
_UNITS = {"accuracy": "fraction", "latency": "seconds", "memory": "bytes"}
_NOTES = {
    "accuracy": "The share of questions answered with the hidden number.",
    "latency": "Depths of one length may share a cached prefix. The first one asked pays for the whole prefill.",
    "memory": "The most that the job had held by then.",
}
_MAX_COLUMNS_SIDE_BY_SIDE = 6
_FIRST_COMMAND = ("needle", "--model_name", "builtin:lookup", "--max_length", "8000", "--lengths", "4", "--depths", "3")


@dataclass(frozen=True)
class Selection:
    tests: Mapping[str, NeedleTest]
    test: NeedleTest
    commit: Commit
    base: Commit | None
    grids: Mapping[str, Grid]


def choose(snapshot: Snapshot, view: View) -> Selection | None:
    if not (tests := snapshot.remember("needle tests", lambda: find_tests(snapshot.store))):
        return None
    test = tests[view.choice("test", tests)]
    commit, base = snapshot.commit(view.get("commit")) or test.commits[-1], snapshot.commit(view.get("versus"))
    grids = read_grids(test, snapshot.points_at(commit.hash), snapshot.points_at(base.hash) if base else {})
    return Selection(tests, test, commit, base, grids)


def draw(snapshot: Snapshot, view: View) -> Node:
    top = blocks.heading("Needle", "A number is hidden in a long prompt, and the model is asked for it.")
    if (chosen := choose(snapshot, view)) is None:
        advice = "This one needs no download. The `nightly` and `million` profiles fill the page too."
        command = controls.command(*_FIRST_COMMAND)
        return [top, blocks.empty_state("No needle test yet", blocks.with_code(advice), command)]
    page = [top, _toolbar(chosen)]
    if not chosen.grids:
        newest = blocks.link_button("Show the newest results", view.changed(commit=None))
        advice = f"This test was not run at {chosen.commit.short}."
        return [*page, blocks.empty_state("No needles at this commit", advice, newest)]
    if chosen.test.settings.get("model") == "builtin:lookup":
        page.append(blocks.notice("builtin:lookup checks the engine. It tells nothing about a language model."))
    if chosen.base and chosen.base not in chosen.test.commits:
        page.append(blocks.notice(f"This test was not run at {chosen.base.short}; choose another commit.", "warning"))
    page.append(_tiles(chosen))
    if chosen.base:
        verdicts = blocks.link_button(
            "Verdicts", view.link("compare", base=chosen.base.short, head=chosen.commit.short)
        )
        note = "Orange is worse and blue is better. These are plain differences, with no allowance for noise."
        page.append(blocks.section(f"{chosen.commit.short} against {chosen.base.short}", note, verdicts))
    return [
        *page,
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
        figure = needle_figure(squares, chosen.base is not None, link)
        height = 56 + max(34 * len(depths_of(squares)), 48)
        chart = blocks.chart(f"needle {measure}", figure, f"{_TITLES[measure]} by context length and depth", height)
        is_by_job = measure == "latency" and depths_of(squares) == [None]
        note = "With nothing cached." if is_by_job else _NOTES[measure]
        cards.append(blocks.card(chart, title=_TITLES[measure], note=note))
    num_lengths = len(lengths_of(position for squares in chosen.grids.values() for position in squares))
    is_narrow = num_lengths <= _MAX_COLUMNS_SIDE_BY_SIDE and len(cards) == len(_TITLES)
    return [cards[0], blocks.columns(cards[1:])] if is_narrow else cards


def _tiles(chosen: Selection) -> Node:
    mean, num_squares, num_failed, length = overall_accuracy(chosen.grids.get("accuracy", {}))
    failures = f", and {counted(num_failed, 'failed job')}" if num_failed else ""
    found = "–" if mean is None else f"{mean:.1%}"
    tiles = [
        blocks.tile("Found", found, f"over {counted(num_squares, 'square')}{failures}"),
        blocks.tile("Every needle found up to", *(("–",) if length is None else (size(length), "tokens"))),
    ]
    for measure, label in (("latency", "Slowest first token"), ("memory", "Peak memory")):
        if measured := [one for one in chosen.grids.get(measure, {}).items() if one[1].value is not None]:
            position, square = max(measured, key=lambda one: one[1].value or 0)
            tiles.append(blocks.tile(label, format_square(square), f"at {size(position.context_length)} tokens"))
    return blocks.tiles(*tiles)


def _table(chosen: Selection, view: View) -> Table:
    rows: dict[Position, dict[str, Entry]] = {}
    columns = [Column("context_length", "Context length", 140, numeric=True), Column("depth_percent", "Depth", 90)]
    for measure, squares in chosen.grids.items():
        name, base_name = f"{measure} ({_UNITS[measure]})", f"base {measure} ({_UNITS[measure]})"
        columns.append(Column(name, _TITLES[measure], 150, 1, numeric=True))
        columns += [Column(base_name, "Before", 110, 1, numeric=True)] if chosen.base else []
        for position, square in squares.items():
            length = position.context_length
            row = rows.setdefault(position, {"context_length": Entry(length, size(length))})
            row["depth_percent"] = Entry(position.depth_percent, depth_label(position.depth_percent))
            href = view.link("history", series=square.series.id, point=chosen.commit.short)
            row[name] = Entry(square.value, format_square(square), href, "broken" if square.value is None else None)
            if square.base is not None:
                row[base_name] = Entry(square.base, format_square(square._replace(value=square.base)))
    return Table(columns, list(rows.values())).sorted("depth_percent").sorted("context_length")


def _toolbar(chosen: Selection) -> Node:
    names_machine = len({test.series[0].machine.fingerprint for test in chosen.tests.values()}) > 1
    options = {key: _test_label(test, names_machine=names_machine) for key, test in chosen.tests.items()}
    return controls.toolbar(
        controls.select("test", "Test", options, chosen.test.key, resets="commit versus sort q rows", grow=2),
        *controls.commit_selects(chosen.test.commits, chosen.commit, chosen.base, "Difference from"),
    )


def _test_label(test: NeedleTest, *, names_machine: bool) -> str:
    series, settings = test.series[0], dict(test.settings)
    rounds = settings.pop("rounds", None)
    offload = "offload" if settings.pop("offload", None) == "on" else ""
    source = counted(rounds, "round") if isinstance(rounds, int) else "asv"
    return joined(describe(settings), offload, source, series.machine.name if names_machine else "")
