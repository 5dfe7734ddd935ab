"""Says in a few plain sentences what a run found. It claims no difference in time that its samples leave open."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean

from longwatch.results.params import baseline, differences
from longwatch.results.records import Cell, Kind, Params, Run, Status, by_series, least_disturbed
from longwatch.results.reports.runs import cell_names, configurations, read_points
from longwatch.results.scores import JOB_DEPTHS
from longwatch.results.store import Store
from longwatch.results.sweeps.curves import FEATURES, CurvePoint, Effect, find_axes, find_curves, find_effects
from longwatch.results.text import counted, one_line, reason_summary
from longwatch.results.units import format_value
from longwatch.results.wording import describe, in_sentence, joined, metric_title, shorten, size

_ENOUGH_SENTENCES, _MAX_SENTENCES = 3, 4
# One process can differ from the next by this factor, however well its own samples agree.
_CLEAR_FACTOR = 1.15
_MIN_SAMPLES = 3
_LENGTH, _BATCH = "context_length", "batch_size"
_FIRST_TOKEN, _DECODE = "inference.time_to_first_token", "inference.time_per_output_token"


def render_highlights(store: Store, runs: Sequence[Run], *, with_earlier_runs: bool = False) -> str:
    """`runs` are one invocation's, oldest commit first. A resumed one is told together with the runs before it."""
    newest, num_commits = runs[-1], len({run.commit.hash for run in runs})
    earlier = store.runs(store.run_ids.get(newest.commit.hash, ())) if with_earlier_runs else []
    alike = {run.id: run for run in (*earlier, *runs) if _place(run) == _place(newest)}
    figures = _Figures(store, list(alike.values()))
    troubles = [*_troubles(store, {run.id: run for run in runs} | alike), figures.disturbance()]
    story = [figures.sparsity(), figures.fp8(), figures.batching(), figures.needles(), figures.growth()]
    sentences = [one for one in (*troubles, *story) if one][:_MAX_SENTENCES]
    fillers = [figures.largest(Kind.LATENCY, "seconds"), figures.largest(Kind.MEMORY, "bytes")]
    fillers += [f"{counted(len(figures.names), 'cell')} ran, and none failed."] * (not any(troubles))
    sentences += [one for one in fillers if one][: max(_ENOUGH_SENTENCES - len(sentences), 0)]
    notes = [f"{newest.commit.short}, the newest of {num_commits} commits"] * (num_commits > 1)
    notes += [f"{newest.machine.name}, {newest.environment}"] * (len({_place(run)[1:] for run in runs}) > 1)
    heading = "What this run found" + f" (figures of {', on '.join(notes)})" * bool(notes)
    return "\n".join(map(one_line, [f"{heading}:", *(f"- {one}" for one in sentences)]))


def _place(run: Run) -> tuple[object, ...]:
    return run.commit.hash, run.machine.fingerprint, run.environment, run.profile, run.source, run.working_tree


def _troubles(store: Store, runs: dict[int, Run]) -> Iterator[str]:
    """Of all the commits."""
    outcomes = {}
    for _, run in sorted(runs.items()):
        for one in store.cell_outcomes(run):
            if (place := (run.commit.short, run.environment, one.cell)) not in outcomes or one.status:
                outcomes[place] = one
    counts, total = Counter(one.status for one in outcomes.values()), counted(len(outcomes), "cell")
    for status, verb in ((Status.FAILED, "failed"), (Status.SKIPPED, "could not run")):
        if counts[status]:
            (commit, _, cell), first = next(pair for pair in outcomes.items() if pair[1].status is status)
            name = cell_names([store.series[one] for one in by_series(store.observations(run_ids=runs))])[cell]
            example = "such as " * (counts[status] > 1) + name + f" at {commit}" * any(commit != o[0] for o in outcomes)
            reason = shorten(reason_summary(first.reason), 140).rstrip(".")
            yield f"{counts[status]:,} of {total} {verb} ({example}): {reason}."
    if counts[None]:
        yield f"The run ended with {counts[None]:,} of {total} unmeasured; --resume measures the rest."


class _Figures:
    """One commit's results on one machine. Each public method gives a sentence, or none if that was not measured."""

    def __init__(self, store: Store, runs: Sequence[Run]) -> None:
        points = read_points(store, runs)
        self.names = cell_names(points)
        self._disturbed = {series.cell for series, point in points.items() if point.is_disturbed}
        self._values = {series: point.quiet_value for series, point in points.items() if point.quiet_value is not None}
        self._samples = {
            series_id: [sample for one in least_disturbed(observations) for sample in one.samples]
            for series_id, observations in by_series(store.observations(run_ids=[run.id for run in runs])).items()
        }
        self._usual = baseline(one.params for one in points if one.benchmark == _FIRST_TOKEN)

    def disturbance(self) -> str:
        cells = f"{len(self._disturbed):,} of {counted(len(self.names), 'cell')}"
        return f"The machine was busy during {cells}, whose times are not compared here." * bool(self._disturbed)

    def sparsity(self) -> str:
        effect = self._effect(_FIRST_TOKEN, ("attn_type",), FEATURES)
        if effect is None or effect.reference.settings["attn_type"] != "dense":
            return ""
        lengths, settings = sorted(effect.ratios), effect.curve.settings
        gains = {length: self._gain(*_pair(effect, length)) for length in lengths}
        subject = f"{settings['attn_type']} attention"
        subject += f" with an {settings['kv_cache_dtype']} KV cache" * (effect.switched == FEATURES)
        gain, times = gains[lengths[-1]], _against(*_pair(effect, lengths[-1]), "seconds")
        start = f"{self._where(lengths[-1], settings, effect.switched)}, {subject}"
        if gain is None:
            return f"{start} reached the first token neither clearly sooner nor later than dense {times}."
        shorter = [length for length in lengths if (gains[length] or 0) < 1] if gain > 1 else []
        end = f"; at {size(shorter[-1])} tokens it was not clearly faster" if shorter else ""
        return f"{start} reached the first token {_speed(gain)} as dense {times}{end}."

    def fp8(self) -> str:
        effect = self._effect("inference.kv_bytes", ("kv_cache_dtype",))
        if effect is None or effect.reference.settings["kv_cache_dtype"] != "auto":
            return ""
        length, settings = max(effect.ratios), effect.curve.settings
        pair = _pair(effect, length)
        text = f"{self._where(length, settings, effect.switched)}, the {settings['kv_cache_dtype']} KV cache took"
        text += f" {effect.ratios[length]:.0%} of the unquantised one's memory {_against(*pair, 'bytes')}"
        steps = [one for side in pair for one in self._points(_DECODE) if one.params == side.params]
        if len(steps) == 2:
            gain = self._gain(steps[0], steps[1])
            text += f", and decoded {_speed(gain)}" if gain else ", with no clear change in decoding speed"
        return f"{text}."

    def batching(self) -> str:
        curves = [one for one in find_curves(self._points(_DECODE), _BATCH) if len(one.points) > 1]
        if not curves:
            return ""
        curve = max(curves, key=lambda one: (_is_real(one.settings), len(one.points)))
        large, small = curve.points[-1], curve.points[0]
        sizes = [one.params[_BATCH] for one in (large, small)]
        gain = self._gain(large, small, sizes[0] / sizes[1])
        rates = " against ".join(format_value(one.params[_BATCH] / (one.value or 1), "") for one in (large, small))
        amount = f"{gain:.1f}× as many tokens a second as" if gain else "not clearly more tokens a second than"
        where = self._where(curve.settings[_LENGTH], curve.settings, ())
        return f"{where}, a batch of {sizes[0]} decoded {amount} a batch of {sizes[1]} ({rates})."

    def needles(self) -> str:
        scores = {one: value for one, value in self._values.items() if one.benchmark == "needle_job.accuracy"}
        if not scores:
            return ""
        asked = {one: JOB_DEPTHS * one.params.get("rounds", 1) for one in scores}
        score, total = fmean(scores.values(), list(asked.values())), sum(asked.values())
        lengths = sorted({one.params[_LENGTH] for one in scores})
        span = " to ".join(map(size, dict.fromkeys((lengths[0], lengths[-1]))))
        # The other tasks give part of a point for part of an answer.
        is_counted = not any("task" in one.params for one in scores)
        result = f"found {round(score * total)} of {total} needles" if is_counted else f"scored {score:.0%}"
        text = f"The needle test {result} in prompts of {span} tokens"
        if scores[worst := min(scores, key=scores.__getitem__)] < max(scores.values()):
            text += f", and did worst at {self.names[worst.cell].removeprefix('needle_job · ')} ({scores[worst]:.0%})"
        is_built_in = not any(_is_real(one.params) for one in scores)
        return text + ", on built-in weights, which check the engine and are no language model" * is_built_in + "."

    def growth(self) -> str:
        """Of the first time that clearly changes along a size."""
        names = configurations(self._values)
        for metric in {one.benchmark: one for one in self._values if one.kind is Kind.LATENCY}.values():
            points = self._points(metric.benchmark)
            curves = [one for axis in find_axes(one.params for one in points) for one in find_curves(points, axis)]
            for curve in sorted(curves, key=lambda one: (not _is_real(one.settings), -len(one.points))):
                first, last = curve.points[0], curve.points[-1]
                if gain := self._gain(last, first):
                    start, end = (
                        f"{format_value(one.value, metric.unit)} ({names[Cell(metric.cell.suite, one.params)]})"
                        for one in (first, last)
                    )
                    return f"{metric_title(metric)} {'fell' if gain > 1 else 'grew'} from {start} to {end}."
        return ""

    def largest(self, kind: Kind, unit: str) -> str:
        values = {one: value for one, value in self._values.items() if (one.kind, one.unit) == (kind, unit)}
        if not values:
            return ""
        one = max(values, key=values.__getitem__)
        words = "most memory" if kind is Kind.MEMORY else f"longest {'undisturbed ' * bool(self._disturbed)}time"
        what = joined(in_sentence(metric_title(one)) if one.name else "", self.names[one.cell])
        return f"The {words} was {format_value(values[one], unit)} ({what})."

    def _points(self, benchmark: str) -> list[CurvePoint]:
        own = (one for one in self._values if one.benchmark == benchmark)
        return [CurvePoint(one.params, self._values[one], one.id) for one in own]

    def _effect(self, benchmark: str, *switches: tuple[str, ...]) -> Effect | None:
        """On a real model if there is one, at the greatest length, and of the fewest settings."""

        def rank(effect: Effect) -> tuple[bool, float, int]:
            return _is_real(effect.curve.settings), max(effect.ratios), -len(effect.switched)

        effects = find_effects(find_curves(self._points(benchmark), _LENGTH), self._usual)
        return max((one for one in effects if one.switched in switches and one.ratios), key=rank, default=None)

    def _gain(self, point: CurvePoint, reference: CurvePoint, work: float = 1) -> float | None:
        """How many times as fast the point is, when it does so many times the work. None unless that is clear."""
        own, other = [one / work for one in self._samples[point.series_id]], self._samples[reference.series_id]
        if min(len(own), len(other)) < _MIN_SAMPLES or not point.value or not reference.value:
            return None
        gain = reference.value * work / point.value
        is_apart = max(own) < min(other) or max(other) < min(own)
        return gain if is_apart and max(gain, 1 / gain) >= _CLEAR_FACTOR else None

    def _where(self, length: float, settings: Params, switched: Sequence[str]) -> str:
        unusual = differences(settings, self._usual)
        others = describe({name: value for name, value in unusual.items() if name not in (*switched, _LENGTH)})
        return f"At {size(length)} tokens" + f" ({others})" * bool(others)


def _pair(effect: Effect, length: float) -> tuple[CurvePoint, CurvePoint]:
    own, other = ({one.params[_LENGTH]: one for one in curve.points} for curve in (effect.curve, effect.reference))
    return own[length], other[length]


def _against(point: CurvePoint, reference: CurvePoint, unit: str) -> str:
    return f"({format_value(point.value, unit)} against {format_value(reference.value, unit)})"


def _speed(gain: float) -> str:
    return f"{gain:.1f}× as fast" if gain > 1 else f"only {gain:.2f}× as fast"


def _is_real(settings: Params) -> bool:
    return not str(settings.get("model")).startswith("builtin:")
