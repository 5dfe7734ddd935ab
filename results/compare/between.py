"""Compares two configurations at one commit: two values of a parameter, or two machines."""

import math
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from longwatch.results.compare.comparison import Comparison, compare, with_budgets, with_notes
from longwatch.results.compare.explain import Move
from longwatch.results.compare.sides import Between, side_labels
from longwatch.results.compare.stored import recent_values, run_notes, runs_of, select_series
from longwatch.results.errors import ResultsError
from longwatch.results.records import Commit, Kind, Series, by_series
from longwatch.results.settings import EXACT_KINDS, UNJUDGED_KINDS, Settings
from longwatch.results.spelling import param_meaning, param_value
from longwatch.results.store import Store

MACHINE, ENVIRONMENT = "machine", "environment"
_MAX_NAMED = 8


class Configurations:
    """What was measured at one commit. A series' traits are its parameters, machine and environment, as text."""

    def __init__(self, store: Store, commit: Commit) -> None:
        self._store, self._commit, self._runs = store, commit, runs_of(store, commit)
        self._observations = by_series(store.observations(run_ids=[run.id for run in self._runs]))
        # Two machines' probes differ as the machines do, and that must not excuse the other series.
        self._series = [store.series[one] for one in self._observations if store.series[one].kind is not Kind.PROBE]
        names = Counter(machine.name for machine in {one.machine for one in self._series})
        self._traits = {one.id: _traits(one, names[one.machine.name] > 1) for one in self._series}

    def choices(self) -> dict[str, list[str]]:
        """The traits in which two series differ and in nothing else, with their values. The first two make a pair."""
        by_benchmark = defaultdict(list)
        varied: dict[str, list[set[str]]] = defaultdict(list)
        for one in self._series:
            by_benchmark[one.benchmark].append(one)
        for series in by_benchmark.values():
            for name in self._names(series):
                groups = self._groups(series, [name]).values() if len(self._values(series, name)) > 1 else ()
                varied[name] += [values for group in groups if len(values := self._values(group, name)) > 1]
        found = {}
        for name in filter(varied.get, varied):
            order, most = self._order(name), max(varied[name], key=len)
            found[name] = sorted(most, key=order) + sorted(set().union(*varied[name]) - most, key=order)
        return found

    def parse(self, text: str) -> Between:
        """`NAME=A,B`, where a value may hold commas itself. An empty one stands for the series that lack the name."""
        name, _, both = (part.strip() for part in text.partition("="))
        if "," not in both:
            raise ResultsError(f"--between needs NAME=A,B, and not {text!r}; {self._advice()}")
        if name not in self._names(self._series):
            raise ResultsError(f"nothing at {self._commit.short} has the parameter {name!r}; {self._advice()}")
        values = sorted(self._values(self._series, name), key=self._order(name))
        spellings = {_meaning(value): value for value in values}
        if name == MACHINE:
            spellings |= {_meaning(one.machine.fingerprint[:8]): self._value(one, name) for one in self._series}
        for cut in (index for index, character in enumerate(both) if character == ","):
            base, head = (spellings.get(_meaning(side.strip())) for side in (both[:cut], both[cut + 1 :]))
            if base is not None and head is not None:
                return Between(name, base, head)
        unset = "; an empty value stands for the series without it" if "" in values else ""
        raise ResultsError(
            f"{both!r} is not two values of {name} at {self._commit.short}, where it is "
            f"{_listed(filter(None, values), ', ')}{unset}"
        )

    def compare(
        self, between: Sequence[Between], settings: Settings | None = None, bench: str | None = None
    ) -> Comparison:
        """A series with the second values is a head. Its base has the first values, and is otherwise the same."""
        store, commit, names = self._store, self._commit, [one.name for one in between]
        if all(one.base == one.head for one in between):
            raise ResultsError(f"both sides are {side_labels(between)[0]}; choose two different values")
        chosen = select_series({one.id: one for one in self._series}, bench)
        # Counters that --bench leaves out get no row, but still explain the rows that it keeps.
        wanted = [one for one in self._series if one.id in chosen or one.kind in EXACT_KINDS]
        bases = [one for one in wanted if all(self._value(one, side.name) == side.base for side in between)]
        heads = [one for one in wanted if all(self._value(one, side.name) == side.head for side in between)]
        pairs = self._pairs(bases, heads, names)
        if not any(head.id in chosen and head.kind not in UNJUDGED_KINDS for _, head in pairs):
            raise ResultsError(self._why_no_pair(bases, heads, between))

        series = {one.id: one for one in store.series.values() if one.kind is Kind.PROBE}
        known, history, before, after = recent_values(store, commit, commit), {}, [], []
        for base, head in pairs:
            # The base passes for the head's series. With another workload it stays apart, and so is incomparable.
            stand_in = head if base.version == head.version else replace(head, id=base.id, version=base.version)
            series |= {head.id: head, stand_in.id: stand_in}
            before += [one._replace(series_id=stand_in.id) for one in self._observations[base.id]]
            after += self._observations[head.id]
            history[head.id] = max(known.get(base.id, []), known.get(head.id, []), key=len)
        comparison = compare(
            commit, commit, series, before, after, settings=settings, history=history, has_hindsight=True
        )
        comparison = with_budgets(comparison, settings or Settings())
        rows = [row._replace(series=_without(row.series, names)) for row in comparison.rows if row.series.id in chosen]
        phases = [Move(_without(move.series, names), *move[1:]) for move in comparison.phases]
        comparison = replace(comparison, rows=tuple(rows), phases=tuple(phases), between=tuple(between))
        return with_notes(comparison, *self._notes([one for one in (*bases, *heads) if one.id in chosen], pairs))

    def _pairs(self, bases: list[Series], heads: list[Series], names: Collection[str]) -> list[tuple[Series, Series]]:
        def closest(group: list[Series], head: Series) -> Series:
            return max(
                group, key=lambda one: (one.version == head.version, one.environment == head.environment, one.id)
            )

        groups = self._groups(bases, names)
        return [(closest(group, head), head) for head in heads if (group := groups.get(self._key(head, names)))]

    def _notes(self, series: list[Series], pairs: list[tuple[Series, Series]]) -> list[str]:
        notes, paired = [], {one.id for pair in pairs for one in pair}
        if count := sum(one.id not in paired and one.kind not in UNJUDGED_KINDS for one in series):
            notes.append(f"Left out: {count:,} series with no counterpart on the other side.")
        environments = {(base.environment or "none", head.environment or "none") for base, head in pairs}
        if changes := [f"{base} → {head}" for base, head in environments if base != head]:
            notes.append(f"Environments differ: {_listed(sorted(changes), '; ')}.")
        run_ids = [
            {each.run_id for one in side for each in self._observations[one.id]} for side in zip(*pairs, strict=True)
        ]
        return notes + run_notes(*([run for run in self._runs if run.id in ids] for ids in run_ids))

    def _why_no_pair(self, bases: list[Series], heads: list[Series], between: Sequence[Between]) -> str:
        sides = " and ".join(side_labels(between))
        start = f"no benchmark at {self._commit.short} was measured with both {sides} and all else equal"
        head = next((one for one in heads if any(one.benchmark == other.benchmark for other in bases)), None)
        if head is None:
            return f"{start}; {self._advice()}"
        others = [name for name in self._names(self._series) if name not in (one.name for one in between)]
        differences = (
            [Between(name, self._value(base, name), self._value(head, name)) for name in others]
            for base in bases
            if base.benchmark == head.benchmark
        )
        fewest = min(([one for one in found if one.base != one.head] for found in differences), key=len)
        flags = shlex.join(word for one in fewest for word in ("--between", str(one)))
        return f"{start}; to compare the nearest two all the same, add {flags}" if flags else f"{start}, units included"

    def _advice(self) -> str:
        examples = [str(Between(name, *values[:2])) for name, values in self.choices().items()]
        if not examples:
            return "no two series there differ in just one parameter, or just in their machine"
        return f"try {_listed(examples, ' or ')}"

    def _names(self, series: Iterable[Series]) -> list[str]:
        return list(dict.fromkeys(name for one in series for name in self._traits[one.id]))

    def _values(self, series: Iterable[Series], name: str) -> set[str]:
        return {self._value(one, name) for one in series}

    def _value(self, series: Series, name: str) -> str:
        return self._traits[series.id].get(name, "")

    def _key(self, series: Series, names: Collection[str]) -> Hashable:
        """What two series must share. Another machine often has another environment too."""
        ignored = (*names, ENVIRONMENT) if MACHINE in names else names
        traits = frozenset(pair for pair in self._traits[series.id].items() if pair[0] not in ignored)
        return series.benchmark, series.unit, traits

    def _groups(self, series: Iterable[Series], names: Collection[str]) -> Mapping[Hashable, list[Series]]:
        groups = defaultdict(list)
        for one in series:
            groups[self._key(one, names)].append(one)
        return groups

    def _order(self, name: str) -> Callable[[str], tuple[bool, float, int, str]]:
        """Numbers rise, and of words the commonest is the usual one."""
        counts = Counter(self._value(one, name) for one in self._series)
        numbers = {value: float(value) for value in counts if re.fullmatch(r"\d+(\.\d+)?", value)}
        return lambda value: (bool(value), numbers.get(value, math.inf), -counts[value], value)


def _traits(series: Series, is_name_shared: bool) -> dict[str, str]:
    machine = series.machine
    label = f"{machine.name} ({machine.fingerprint[:8]})" if is_name_shared else machine.name
    params = {name: str(param_meaning(value)) for name, value in series.params.items() if value is not None}
    return {MACHINE: label, ENVIRONMENT: series.environment} | params


def _meaning(text: str) -> str:
    return str(param_meaning(param_value(text)))


def _without(series: Series, names: Collection[str]) -> Series:
    """A row speaks of both sides, so it has only the parameters that they share."""
    return replace(series, params={name: value for name, value in series.params.items() if name not in names})


def _listed(words: Iterable[str], separator: str) -> str:
    words = list(words)
    return separator.join(words[:_MAX_NAMED]) + ", …" * (len(words) > _MAX_NAMED)
