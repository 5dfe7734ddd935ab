"""On a made-up clock, each thread beyond the free cores waits for half of the time."""

import pytest

from longwatch.kernels.cpu import throttle


@pytest.fixture
def threads_used(monkeypatch):
    state, own = {"now": 100.0, "queued": 0.0}, throttle.Throttle()
    monkeypatch.delenv("OMP_DYNAMIC", raising=False)
    monkeypatch.setattr(throttle, "monotonic", lambda: state["now"])
    monkeypatch.setattr(throttle, "queued_s", lambda: state["queued"])

    def each_millisecond(seconds, wanted, free_cores):
        counts = []
        for _ in range(round(1000 * seconds)):
            counts.append(own.allowed(wanted))
            state["now"] += 0.001
            state["queued"] += 0.0005 * max(counts[-1] - free_cores, 0)
        return counts

    return each_millisecond


@pytest.mark.parametrize(("wanted", "free_cores"), [(2, 1), (16, 15), (16, 4)])
def test_threads_follow_the_free_cores_down_and_up_again(threads_used, wanted, free_cores):
    assert set(threads_used(1, wanted, wanted)) == {wanted}
    assert threads_used(10, wanted, free_cores).count(free_cores) > 8500
    assert threads_used(1.3, wanted, wanted)[-1] == wanted


@pytest.mark.parametrize(("seconds", "least", "most"), [(0.02, 0, 0), (0.07, 1, 119)])
def test_a_slow_waking_costs_no_thread_and_a_moments_disturbance_costs_one_briefly(threads_used, seconds, least, most):
    counts = threads_used(0.1, 2, 2) + threads_used(seconds, 2, 1) + threads_used(1, 2, 2)
    assert least <= counts.count(1) <= most


def test_one_thread_always_stays_and_omp_dynamic_keeps_all(threads_used, monkeypatch):
    assert min(threads_used(1, 2, 0)) == 1
    monkeypatch.setenv("OMP_DYNAMIC", "FALSE")
    assert set(threads_used(1, 2, 1)[40:]) == {2}
