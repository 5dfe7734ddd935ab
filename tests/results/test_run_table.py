from stored_results import metric

from longwatch.results.reports.runs import render_runs


def test_a_parameter_that_only_some_cells_have_gets_a_column_before_the_figures(stored):
    stored.run(0, {metric("ttft", length=1, quantization="int4"): 1.0, metric("ttft", length=2, ranks=2): 2.0})
    store = stored.store

    header, *rows = (line.split() for line in render_runs(store, store.runs()).splitlines()[-3:])

    assert header == ["length", "quantization", "ranks", "ttft"]
    assert rows == [["1", "int4", "1", "s"], ["2", "2", "2", "s"]]
