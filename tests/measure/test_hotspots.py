"""From profiles to a ranking, and the profilers on the real kernels."""

import sys

import pytest

from longwatch.dashboard.figures.flame import flame_figure
from longwatch.measure.explain.memory import device_allocations, memory_costs
from longwatch.measure.explain.ranking import rank
from longwatch.measure.explain.sources import Function, Line, Site, Sources
from longwatch.measure.explain.timing import is_overhead, time_costs
from longwatch.results.hotspots import MAX_FLAME_NODES, MAX_HOTSPOTS, FlameNode, Hotspots
from longwatch.results.records import Metric
from longwatch.results.reports.hotspots import render_hotspots

COSTS = {"large": 100, "a": 10, "b": 8, "c": 6, "guilty": 2}
MAIN = Function("main.py", "main", 1)


def sample(costs, factor=1, file="code.py"):
    functions = {name: Function(file, name, 1, name.lower()) for name in costs}
    return [(Site((MAIN,), Line(functions[name], "", 2), None), cost * factor) for name, cost in costs.items()]


def ranked(base, head):
    return rank(Metric("suite.time"), ["base", "head"], "seconds", base, head)


@pytest.mark.parametrize("drift", [0.7, 1, 1.4])
@pytest.mark.parametrize(("name", "cost"), [("guilty", 12), ("large", 150)])
def test_a_host_that_drifts_does_not_change_the_ranking(drift, name, cost):
    found = ranked([sample(COSTS)] * 5, [sample(COSTS | {name: cost}, drift)] * 5)

    assert found.functions[0].name == name
    if name == "guilty":
        assert (found.culprit.growth, bool(found.notes)) == (pytest.approx(10), drift != 1)


def test_many_small_functions_that_grew_are_not_taken_for_a_drift():
    head = {name: cost * (1 if name == "large" else 2) for name, cost in COSTS.items()}

    found = ranked([sample(COSTS)], [sample(head)])

    assert (found.culprit.name, found.culprit.growth, found.notes) == ("a", 10, ())


def test_stalled_samples_blame_no_function():
    stalled = sample(COSTS | {"large": 900})

    found = ranked([sample(COSTS)] * 5, [stalled] * 3 + [sample(COSTS)] * 2)

    assert found.culprit is None and "no single function" in render_hotspots(found)


@pytest.mark.parametrize(("name", "file"), [("LARGE", "code.py"), ("large", "other.py")])
def test_a_function_that_was_renamed_or_moved_has_not_grown(name, file):
    head = sample({name: 100}, file=file) + sample({"guilty": 12})

    found = ranked([sample({"large": 100, "guilty": 2})], [head])

    assert [(one.name, one.growth) for one in found.functions] == [("guilty", 10), (name, 0)]


def test_the_record_is_bounded_and_its_flame_graph_nests_and_escapes():
    costs = {f"<a href=x>{number}": number for number in range(1000)}

    found = ranked([sample(costs)], [sample(costs | {"<a href=x>0": 90_000})])

    assert (len(found.functions), len(found.flame)) == (MAX_HOTSPOTS, MAX_FLAME_NODES)
    (bars,) = flame_figure(found)["data"]
    assert (bars["y"][:3], bars["base"][:3]) == ([0, 1, 1], [0, 0, 90_000])
    assert bars["marker"]["color"][:2] == [0, 90_000]
    assert "<a" not in str(bars)


def test_frames_are_named_after_the_definitions_around_them(tmp_path):
    (tmp_path / "project/src/pkg").mkdir(parents=True)
    code = "class A:\n    @cached\n    def f(self):\n        def g():\n            return [x for x in y]\n"
    (tmp_path / "project/src/pkg/a.py").write_text(code)
    installed = str(tmp_path / "lib/site-packages/pkg/a.py")
    library = [(str(tmp_path / "lib/site-packages/numpy/core.py"), 1, name) for name in ("outer", "inner")]
    stack = (("<string>", 1, "main"), (installed, 2, "f"), (installed, 5, "g"), (installed, 5, "<listcomp>"), *library)

    site = Sources(tmp_path, tmp_path / "project", "", {}).site(stack)

    assert [(one.name, one.place) for one in site.callers] == [("A.f", "src/pkg/a.py:3")]
    assert (site.line.function.name, site.line.number, site.library) == ("A.f.g", 5, Function("numpy/core.py", "outer"))


def test_a_loop_without_calls_is_charged_to_its_own_line():
    with time_costs() as costs:
        line = sys._getframe().f_lineno + 1
        for _ in range(2_000_000): pass  # fmt: skip  # noqa: E701
        len("the next call")

    own = {stack: cost for stack, cost in costs.items() if not is_overhead(stack)}
    assert max(own, key=own.get)[-1][1] == line


def test_each_kernel_of_a_replayed_step_is_charged_to_its_own_source():
    import torch

    from longwatch.kernels import cpu

    x, weight = torch.ones(4, 64), torch.ones(64)
    _, graph = cpu.capture(lambda: cpu.gated_silu(cpu.rms_norm(x, weight, 1e-6)), check=False)

    with time_costs() as costs:
        phases = graph.replay()

    kernels = {stack[-1]: cost for stack, cost in costs.items() if stack[-1][0].endswith("pointwise.py")}
    assert [name for _, _, name in kernels] == ["_norm", "_silu"]
    assert 0 < sum(kernels.values()) <= sum(phases.values())


def test_a_kernels_time_is_counted_once():
    import torch

    from longwatch.kernels import cpu

    x = torch.ones(2048, 4096)
    cpu.gated_silu(x)

    with time_costs() as costs:
        cpu.gated_silu(x)

    assert all("test_a_kernels_time_is_counted_once" in [name for _, _, name in stack] for stack in costs)
    assert not any(stack[-1][2] == "_run" for stack in costs)


@pytest.mark.parametrize(("at_peak", "mebibytes"), [(True, 12), (False, 4)])
def test_tensors_count_at_the_peak_or_while_they_are_held(at_peak, mebibytes):
    import torch

    with memory_costs(at_peak=at_peak) as costs:
        kept = torch.empty(1 << 20)
        torch.empty(2 << 20)

    assert sum(costs.values()) == pytest.approx(mebibytes << 20, rel=0.02) and kept.nbytes == 4 << 20


def test_a_gpus_allocations_are_read_from_torchs_events():
    steps = [("alloc", 1, 10), ("alloc", 2, 50), ("free_completed", 2, 50), ("alloc", 2, 20)]
    events = [
        {"action": action, "addr": address, "size": size, "frames": [{"filename": "a.py", "line": size, "name": "f"}]}
        for action, address, size in steps
    ]

    assert [size for _, size in device_allocations(events, at_peak=True)] == [10, 50]
    assert [size for _, size in device_allocations(events, at_peak=False)] == [10, 20]


def test_the_flame_graph_shows_the_rows_around_what_grew():
    chain = [("main", 10, 20), ("run", 10, 20), ("step", 10, 20), ("guilty", 1, 11), ("sliver", 0.1, 0.1)]
    flame = tuple(FlameNode(index - 1, name, "a.py:1", *costs) for index, (name, *costs) in enumerate(chain))
    found = Hotspots("suite.ttft", {}, "a", "b", "seconds", 10, 20, (), (), flame, True)

    assert flame_figure(found)["layout"]["yaxis"]["range"] == [3.5, 1.5]
