"""Any two commits, or two configurations at one: what moved, by how much, and in which phase."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from dash import html

from longwatch.dashboard.pages.causes import counters_card, focus_section
from longwatch.dashboard.snapshot import Snapshot
from longwatch.dashboard.table import ORIGIN_COLUMNS, Column, Entry, LazyRows, Table, series_entries
from longwatch.dashboard.view import View
from longwatch.dashboard.widgets import Node, blocks, controls, tables
from longwatch.results.compare import Comparison, Row
from longwatch.results.compare.estimate import Basis
from longwatch.results.compare.next_step import another_commit, with_next_step
from longwatch.results.compare.sides import Between
from longwatch.results.compare.verdict import Verdict
from longwatch.results.errors import ResultsError
from longwatch.results.params import told_apart
from longwatch.results.records import Commit
from longwatch.results.reports.summaries import summarise_comparison
from longwatch.results.store.revisions import resolve
from longwatch.results.text import reason_summary
from longwatch.results.units import format_ratio, format_value
from longwatch.results.wording import joined, param_value, title

_UNSET = "(not set)"  # A URL drops an empty value.
_SHOWN = ("all", *Verdict)
_COLUMNS = (
    Column("verdict", "Verdict"),
    Column("benchmark", "Benchmark"),
    Column("params", "Configuration"),
    Column("base", "Base", numeric=True),
    Column("head", "Head", numeric=True),
    Column("unit", hidden=True),
    Column("ratio", "Head ÷ base", numeric=True),
    Column("interval", "95% interval", numeric=True, sorts_by="interval_low"),
    Column("why", "Why"),
    *(Column(name, hidden=True) for name in ("interval_low", "interval_high", "base_side", "head_side")),
    *ORIGIN_COLUMNS,
)


def draw(snapshot: Snapshot, view: View) -> Node:
    page = [blocks.heading("Compare", "What changed between two commits or two configurations, and how sure that is.")]
    if view.get("between"):
        return [*page, *_two_configurations(snapshot, view)]
    pair, commit = chosen_pair(snapshot, view), _chosen_commit(snapshot, view)
    subject = _subject_select(_choices(snapshot, commit), "")
    if pair is None:
        advice, line = "Measure or import another one.", controls.command(another_commit(snapshot.commands))
        page += [] if subject is None else [controls.toolbar(subject)]
        return [*page, blocks.empty_state("A comparison needs two measured commits", advice, line)]
    (base, head), commits = pair, snapshot.store.commits
    is_first = base == head and not view.get("base")
    view, pinned = controls.pin(view, project=snapshot.store.project, base=None if is_first else base, head=head)
    toolbar = controls.toolbar(
        subject,
        controls.commit_select("base", "Base", commits, None if is_first else base),
        controls.commit_select("head", "Head", commits, head),
        blocks.link_button("Swap", view.changed(base=head.short, head=base.short)) if base != head else None,
    )
    page += [pinned, toolbar]
    if base == head:
        why = f"No commit before {head.short} was measured" if is_first else f"Both sides are {head.short}"
        return [*page, blocks.empty_state("Nothing to compare", f"{why}. Choose another base or head.")]
    if head in _before(snapshot, base):
        warning = "The head is older than the base, so a regression reads as an improvement. Swap reverses them."
        page.append(blocks.notice(warning, "warning"))
    return [*page, *_results(snapshot, view, snapshot.comparison(base, head))]


def table(snapshot: Snapshot, view: View) -> Table:
    if not view.get("between"):
        if (pair := chosen_pair(snapshot, view)) and pair[0] != pair[1]:
            return _shown_table(snapshot, view, snapshot.comparison(*pair))
    elif (commit := _chosen_commit(snapshot, view)) and (between := _chosen_values(snapshot, view, commit)):
        with suppress(ResultsError):  # The page says why there is nothing.
            return _shown_table(snapshot, view, snapshot.comparison_between(commit, between))
    return Table(_COLUMNS, ())


def _shown_table(snapshot: Snapshot, view: View, comparison: Comparison) -> Table:
    show = view.choice("show", _SHOWN)
    rows = [row for row in comparison.rows if show in ("all", row.verdict)]
    return comparison_table(snapshot, view, comparison, rows)


def _two_configurations(snapshot: Snapshot, view: View) -> list[Node]:
    name, commit = view.get("between"), _chosen_commit(snapshot, view)
    choices, between = _choices(snapshot, commit), commit and _chosen_values(snapshot, view, commit)
    tools = [
        _subject_select(choices, name),
        controls.commit_select("head", "Commit", snapshot.store.commits, commit, resets="series"),
    ]
    if not (commit and between):
        advice = f"No two results at this commit differ only in {name}. Choose another commit, or something else."
        return [controls.toolbar(*tools), blocks.empty_state("Nothing to compare", advice)]
    labels = {value or _UNSET: _value_label(name, value) for value in (*choices[name], *between[1:])}
    labels = told_apart(labels, {value: {name: value} for value in labels})
    base, head = between.base or _UNSET, between.head or _UNSET
    view, pinned = controls.pin(view, project=snapshot.store.project, head=commit, a=base, b=head)
    toolbar = controls.toolbar(
        *tools,
        controls.select("a", "Base", labels, base, resets="series"),
        controls.select("b", "Head", labels, head, resets="series"),
        blocks.link_button("Swap", view.changed(a=head, b=base, series=None)),
    )
    try:
        comparison = snapshot.comparison_between(commit, between)
    except ResultsError:
        advice = "Choose two different values, with which some benchmark was measured while all else was equal."
        return [toolbar, blocks.empty_state("Nothing to compare", advice)]
    return [pinned, toolbar, *_results(snapshot, view, comparison)]


def _chosen_commit(snapshot: Snapshot, view: View) -> Commit | None:
    commits = snapshot.store.measured or snapshot.store.commits
    return snapshot.commit(view.get("head")) or (commits[-1] if commits else None)


def _choices(snapshot: Snapshot, commit: Commit | None) -> Mapping[str, Sequence[str]]:
    return snapshot.choices(commit) if commit and commit.hash in snapshot.store.run_ids else {}


def _chosen_values(snapshot: Snapshot, view: View, commit: Commit) -> Between | None:
    """Those in the URL, or else the first two."""
    name = view.get("between")
    if not (values := [value or _UNSET for value in _choices(snapshot, commit).get(name, ())]):
        return None
    base = view.get("a") or next(value for value in values if value != view.get("b"))
    head = view.get("b") or next(value for value in values if value != base)
    return Between(name, *("" if value == _UNSET else value for value in (base, head)))


def _subject_select(choices: Mapping[str, Sequence[str]], chosen: str) -> Node:
    options = {name: title(name) for name in (*choices, chosen) if name}
    if not options:
        return None
    return controls.select("between", "Between", options, chosen, resets="a b series show", blank="Two commits")


def _value_label(name: str, value: str) -> str:
    return param_value(name, int(value) if value.isdecimal() and len(value) < 19 else value) if value else "Not set"


def _results(snapshot: Snapshot, view: View, comparison: Comparison) -> list[Node]:
    counts = comparison.counts
    offered = [one for one in Verdict if counts[one] or one == view.get("show")]
    verdicts = {one.value: f"{one.words.capitalize()} {counts[one]:,}" for one in offered}
    show = controls.filter_menu(view, "show", "Verdict", {"all": "All verdicts", **verdicts})
    note = "Worst first. The bar is the 95% interval, on a scale from half to double."
    return [
        *summary(snapshot, comparison),
        *focus_section(snapshot, view, comparison),
        counters_card(snapshot, comparison),
        blocks.section("All series", note, controls.table_tools(view, "Search results", show)),
        tables.grid(view, _shown_table(snapshot, view, comparison)),
    ]


def chosen_pair(snapshot: Snapshot, view: View) -> tuple[Commit, Commit] | None:
    """By default, the newest measured commit and the one before it. The very first has only itself."""
    store = snapshot.store
    commits = store.measured if len(store.measured) > 1 else store.commits
    if len(commits) < 2 and not view.get("base"):
        return None
    head = snapshot.commit(view.get("head")) or (commits[-1] if commits else resolve(store, "HEAD"))
    return snapshot.commit(view.get("base")) or [head, *_before(snapshot, head)][-1], head


def _before(snapshot: Snapshot, commit: Commit) -> list[Commit]:
    """The measured commits that lead up to it, on its own branch."""
    store = snapshot.store
    if commit in store.measured:
        return store.measured[: store.measured.index(commit)]
    line = store.graph_of(commit.hash).line if commit.hash in store.ancestry.commits else store.measured
    return [one for one in line if one.hash in store.run_ids and one != commit]


def summary(snapshot: Snapshot, comparison: Comparison, *, is_live: bool = True) -> list[Node]:
    """The verdict, and the notes on it."""
    comparison = with_next_step(comparison, snapshot.store, snapshot.commands)
    found = summarise_comparison(comparison, snapshot.summaries.headlines)
    base, head = comparison.base, comparison.head
    tags = [blocks.tag(one, f"{count:,} {one.words}") for one, count in _verdicts(comparison).items()]
    ends, commits = [blocks.commit_link(base), " → ", blocks.commit_link(head), " ", head.subject], [base, head]
    if comparison.between:
        ends[:2], commits = [" → ".join(comparison.sides), " at "], [head]
    between = ",".join(map(str, comparison.between))  # A page has at most one.
    same = snapshot.commands.step(
        "To see this in a terminal", "compare", *(one.short for one in commits), between=between
    )
    words = [html.H2(found.headline), html.P(ends, className="muted small"), html.Div(tags, className="tags")]
    # The dashboard itself shows what the commands that only read would.
    onward = found.steps if snapshot.commands.can_measure() or not is_live else ()
    steps = [controls.command(step, is_live=is_live) for step in (*onward, *[same] * is_live)]
    card = html.Section(
        [html.Div(words), blocks.facts(found.facts) if found.facts else None, *steps], className="card verdict"
    )
    return [card, *map(blocks.notice, comparison.notes)]


def comparison_table(snapshot: Snapshot, view: View | None, comparison: Comparison, rows: Sequence[Row]) -> Table:
    sides = [joined(side, comparison.head.short if comparison.between else "") for side in comparison.sides]

    def entries(row: Row) -> dict[str, Entry]:
        series, tone = row.series, blocks.tone_of(row.verdict)
        interval = f"{row.interval[0]:.2f} – {row.interval[1]:.2f}" if row.interval else None
        why = reason_summary(row.note) if row.verdict is Verdict.FAILED else row.note
        href = view.link("history", series=series.id, point=view.get("head")) if view else None
        reach = row.interval or (row.ratio, row.ratio) if row.ratio is not None else None
        low, high = reach if reach and (row.interval or row.basis is Basis.EXACT) else (None, None)
        return {
            "verdict": tables.tag_entry(row.verdict)._replace(text=row.verdict.words.capitalize()),
            **series_entries(series, snapshot.captions, href),
            "base": Entry(row.base, format_value(row.base, series.unit)),
            "head": Entry(row.head, format_value(row.head, series.unit)),
            "ratio": Entry(row.ratio, format_ratio(row.ratio), None, tone if reach else None, reach),
            "interval": Entry("exact" if row.basis is Basis.EXACT else interval),
            "interval_low": Entry(low, ""),
            "interval_high": Entry(high, ""),
            "base_side": Entry(sides[0]),
            "head_side": Entry(sides[1]),
            "why": Entry("; ".join(filter(None, [str(row.explanation or ""), why]))),
        }

    return Table(_COLUMNS, LazyRows(rows, entries))


def _verdicts(comparison: Comparison) -> dict[Verdict, int]:
    counts = comparison.counts
    return {verdict: counts[verdict] for verdict in Verdict if counts[verdict]}
