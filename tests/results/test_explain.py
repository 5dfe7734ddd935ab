import pytest
from stored_results import LATENCY, STEPS, metric, noisy

from longwatch.results.alerts import explain_alert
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
