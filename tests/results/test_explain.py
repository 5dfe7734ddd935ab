import re

import pytest
from stored_results import LATENCY, STEPS, metric, noisy

from longwatch.results.alerts import explain_alert
from longwatch.results.alerts.phases import first_explanation
from longwatch.results.records import Kind


@pytest.fixture(params=["comparison", "alert"])
def explanations(request, stored):
    """Stores a step from each metric's first value to its second, and explains it in both ways."""

    def explain(steps):
        stored.history(
            {
                one: noisy([old] * 8 + [new] * 4, 0 if one.kind is Kind.COUNTER else 0.002)
                for one, (old, new) in steps.items()
            }
        )
        if request.param == "alert":
            return explain_alert(stored.store, stored.regressions().alerts[0])
        return {row.series.id: row.explanation for row in stored.compare(7, 8).rows if row.explanation}

    return explain


def test_a_regression_names_the_phase_that_grew_most_and_the_changed_counter(explanations):
    found = explanations(
        {
            LATENCY: (1.0, 1.5),
            metric("ttft.index", Kind.PHASE): (0.01, 0.1),
            metric("ttft.attention", Kind.PHASE): (0.49, 0.9),
            metric("ttft.linear", Kind.PHASE): (0.5, 0.5),
            metric("tpot.sampling", Kind.PHASE): (1.0, 9.0),
            metric("ttft.other", Kind.PHASE, context_length=9): (1.0, 9.0),
            STEPS: (16, 32),
            metric("tokens", Kind.COUNTER, "count"): (512, 512),
        }
    )
    assert found[1].phase == "attention"
    assert str(found[1]).startswith("attention grew by 4")
    assert str(found[1]).endswith("(82% of the growth); steps 16 → 32")


@pytest.mark.parametrize(
    ("extra_s", "scaling"),
    [
        (lambda length, batch: 5, {"context length": "constant", "batch size": "constant"}),
        (lambda length, batch: length / 200, {"context length": "grows", "batch size": "constant"}),
        (lambda length, batch: batch, {"context length": "constant", "batch size": "grows"}),
        (lambda length, batch: batch * length**2 / 1e6, {"context length": "grows", "batch size": "grows"}),
    ],
)
def test_the_cost_is_told_to_be_constant_or_to_grow(explanations, extra_s, scaling):
    cells = [(1000, 1), (4000, 1), (1000, 4)]
    found = explanations(
        {
            metric("ttft", context_length=length, batch_size=batch): (
                length * batch / 1000,
                length * batch / 1000 + extra_s(length, batch),
            )
            for length, batch in cells
        }
    )
    assert found[1].scaling == scaling


def test_counters_explain_a_row_even_when_bench_leaves_them_out(stored):
    stored.history({LATENCY: [1.0, 2.0], STEPS: [16, 32]})
    assert [str(row.explanation) for row in stored.compare(bench="ttft").rows] == ["steps 16 → 32"]


def test_a_single_length_says_nothing_about_scaling(explanations):
    assert explanations({metric("ttft", context_length=1000): (1.0, 2.0)}) == {}


@pytest.mark.parametrize(
    "later_s",
    [
        pytest.param([14, 13.5, 14.5, 19, 20, 19, 21, 18, 19, 20, 19], id="the first nights are quicker"),
        pytest.param([40] * 6 + [19] * 6, id="it is partly repaired"),
    ],
)
def test_an_alerts_phase_agrees_with_the_values_that_it_shows(stored, later_s):
    totals = noisy([5] * 12 + later_s, 0.002)
    stored.history(
        {
            LATENCY: totals,
            metric("ttft.scheduling", Kind.PHASE): [1 + 0.8 * (total - 5) for total in totals],
            metric("ttft.other", Kind.PHASE): [4 + 0.2 * (total - 5) for total in totals],
        }
    )
    (alert,) = (one for one in stored.regressions().alerts if one.commit.subject == "Change 12")
    (shift,) = alert.shifts

    amount, percent = re.findall(r"[\d.]+", str(explain_alert(stored.store, alert)[shift.series.id]))

    assert float(amount) == pytest.approx(0.8 * (shift.after - shift.before), rel=0.02)
    assert int(percent) == pytest.approx(80, abs=1)


@pytest.mark.parametrize(
    ("linear_s", "share"), [((0.5, 0.2), "more than the whole growth of 50"), ((0.3, 0.3), "60% of the growth")]
)
def test_a_phases_share_is_of_the_latencys_growth_and_not_of_the_phases(explanations, linear_s, share):
    attention_s = (0.5, 1.3 if linear_s[1] < linear_s[0] else 0.8)
    phases = {metric("ttft.attention", Kind.PHASE): attention_s, metric("ttft.linear", Kind.PHASE): linear_s}

    assert f"({share}" in str(explanations({LATENCY: (1.0, 1.503), **phases})[1])


def test_an_explanation_of_another_series_than_the_first_names_it(stored):
    steps = {LATENCY: (1, 9), metric("tpot"): (1, 2), metric("tpot.linear", Kind.PHASE): (0.5, 1.5)}
    stored.history({one: [old] * 8 + [new] * 4 for one, (old, new) in steps.items()})
    (alert,) = stored.regressions().alerts

    text = first_explanation(alert.shifts, explain_alert(stored.store, alert))

    assert text == "in suite.tpot (1 s → 2 s), linear layers grew by 1 s (100% of the growth)"
