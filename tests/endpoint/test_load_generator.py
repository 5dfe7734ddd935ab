"""Load against mocks with known delays. The clock is virtual, so the figures are exact on a machine of any speed."""

import asyncio
import json
from collections import Counter
from itertools import pairwise
from statistics import fmean, stdev

import numpy as np
import pytest
from aiohttp import web
from mock_endpoint import TEMPLATE_TOKENS, Mock, prompt_tokens, tokenize
from virtual_load import measure, values

from longwatch.measure.load.arrivals import poisson_arrivals
from longwatch.measure.load.errors import EndpointError
from longwatch.measure.load.figures import percentile
from longwatch.measure.load.plan import LoadCell


@pytest.mark.parametrize("chat", [False, True])
def test_known_delays_are_reported(chat):
    mock = Mock(first_token_s=0.25, token_gap_s=0.05)
    result = measure(mock, LoadCell(64, concurrency=3), chat=chat)
    known = {"time_to_first_token": 0.25, "inter_token_time": 0.05, "time_per_output_token": 0.05}
    known = {
        f"{name}_{tail}": one for name, one in (known | {"end_to_end_time": 0.5}).items() for tail in ("p50", "p99")
    }
    rates = {"request_throughput": 6, "output_throughput": 36, "total_token_throughput": 6 * 70}
    assert values(result) == pytest.approx(known | rates | {"errors": 0, "truncated": 0, "rejected": 0})
    assert result.measurements[0].samples == pytest.approx((0.25, 0.25))
    assert (mock.most_active, len(mock.measured)) == (3, 24)


def test_tokens_that_come_in_pairs_double_the_gap_but_not_the_time_per_token():
    found = values(measure(Mock(first_token_s=0.1, token_gap_s=0.05, tokens_per_message=2)))
    assert found["inter_token_time_p50"] == pytest.approx(0.1)
    assert found["time_per_output_token_p50"] == pytest.approx(0.2 / 5)


def test_an_answer_of_one_token_has_no_time_between_tokens():
    result = measure(Mock(), output_tokens=1)
    skipped = {figure.metric.name[:-4] for figure in result.measurements if figure.status == "skipped"}
    assert not result.failure and skipped == {"inter_token_time", "time_per_output_token"}


@pytest.mark.parametrize(("slots", "max_concurrency"), [(1, None), (100, 1)], ids=["in the server", "in the client"])
def test_time_in_a_queue_counts_wherever_the_request_waits(slots, max_concurrency):
    mock = Mock(first_token_s=0.1, token_gap_s=0.02, slots=slots)
    found = values(measure(mock, LoadCell(64, request_rate=20), num_requests=12, max_concurrency=max_concurrency))
    free_at, waits = 0, []
    for arrival in poisson_arrivals(12, 20, seed=0):
        start = max(arrival, free_at)
        free_at = start + 0.2
        waits.append(start + 0.1 - arrival)
    assert max(waits) > 1.5
    assert [found[f"time_to_first_token_p{p}"] for p in (50, 99)] == pytest.approx(np.percentile(2 * waits, [50, 99]))
    assert found["request_throughput"] == pytest.approx(12 / free_at)


def test_requests_arrive_on_schedule_however_slow_the_server_and_alike_in_each_repeat():
    mock = Mock(first_token_s=3)
    measure(mock, LoadCell(64, request_rate=4), num_requests=8, seed=7)
    gaps = np.diff(poisson_arrivals(8, 4, seed=7))
    assert np.diff(mock.arrivals[:8]) == pytest.approx(gaps) and np.diff(mock.arrivals[8:]) == pytest.approx(gaps)


def test_arrivals_are_a_poisson_process_at_exactly_the_rate():
    times = poisson_arrivals(5000, 4, seed=0)
    gaps = [after - before for before, after in pairwise([0, *times])]
    assert fmean(gaps) == pytest.approx(0.25) and stdev(gaps) == pytest.approx(0.25, rel=0.06)
    assert times != poisson_arrivals(5000, 4, seed=1)


def test_prompts_differ_from_their_first_word_within_a_run_and_between_runs_but_have_one_size():
    first, second = Mock(), Mock()
    for mock in (first, second):
        measure(mock, LoadCell(300, concurrency=2))
        assert len({body["prompt"].split()[0] for body in mock.measured}) == 16
    bodies = first.measured + second.measured
    assert len({body["prompt"][:24] for body in bodies}) == 32
    assert {prompt_tokens(body) for body in bodies} == {300}
    assert len({len(body["prompt"]) for body in bodies}) == 1


def test_a_prefix_is_shared_within_a_repeat_and_cached_before_it_but_new_in_the_next():
    mock = Mock()
    measure(mock, LoadCell(200, concurrency=1), shared_prefix=120)
    prompts = [tokenize(body["prompt"]) for body in mock.bodies if body["max_tokens"] > 1]
    for some, num_shared in ((prompts[:5], 120), (prompts[5:], 120), (prompts, 0)):
        assert [len(set(tokens)) == 1 for tokens in zip(*some, strict=True)].index(False) == num_shared
    assert {len(prompt) for prompt in prompts} == {200}


def test_a_chat_grows_by_the_servers_answer_and_the_next_message():
    mock = Mock(first_token_s=0.1)
    result = measure(mock, turns=3, turn_tokens=20, num_requests=1, num_repeats=1)
    growth = 6 + 20 + 2 * TEMPLATE_TOKENS
    assert [prompt_tokens(body) for body in mock.measured] == [64, 64 + growth, 64 + 2 * growth]
    first, second, third = (body["messages"] for body in mock.measured)
    assert third[:3] == second and second[:2] == [*first, {"role": "assistant", "content": " word" * 6}]
    assert values(result)["time_to_first_token_p99"] == pytest.approx(0.1)


def test_a_server_that_cuts_a_growing_history_in_silence_fails_the_cell():
    result = measure(Mock(counts_up_to=80), turns=3, turn_tokens=20, num_requests=1, num_repeats=1)
    assert "cut its history to 80 tokens" in result.failure
    assert values(result)["truncated"] == 1 and values(result)["time_to_first_token_p50"] is None


@pytest.mark.parametrize(
    ("fault", "counted"), [("short", "truncated"), ("cut", "truncated"), ("garbage", "errors"), ("500", "errors")]
)
def test_one_bad_answer_in_four_fails_every_figure_of_the_cell(fault, counted):
    result = measure(Mock(fault=fault, fault_every=4))
    assert result.failure.startswith("1 of 4 requests failed")
    kept = {name: value for name, value in values(result).items() if value is not None}
    assert kept == {"errors": 0, "truncated": 0, "rejected": 0, counted: 1}


def test_a_stalled_server_costs_one_timeout():
    mock = Mock(fault="stall", fault_after=1)
    result = measure(mock, num_requests=10)
    assert "1 timed out" in result.failure and values(result)["errors"] == 1
    assert len(mock.measured) == 2


def test_a_server_that_sheds_load_fails_the_cell_although_its_answers_are_quick():
    result = measure(Mock(first_token_s=1, capacity=1), LoadCell(64, concurrency=4), num_requests=4)
    assert "6 of 8 requests failed (6 rejected)" in result.failure
    first_token = result.measurements[0]
    assert (first_token.status, first_token.value) == ("failed", None)
    assert first_token.details == {"of_completed": pytest.approx(1)}
    assert (values(result)["rejected"], values(result)["errors"]) == (75, 0)


@pytest.mark.parametrize("lists_its_model", [False, True])
def test_waiting_outlasts_a_server_that_is_still_loading(lists_its_model):
    async def loading(request):
        is_ready = asyncio.get_running_loop().time() > 5 or (lists_its_model and request.method == "GET")
        return None if is_ready else web.json_response({"error": "Loading model"}, status=503)

    with pytest.raises(EndpointError, match=r"503 \(Loading model\); if it is still starting, pass --wait"):
        measure(Mock(override=loading), wait_s=2)
    assert not measure(Mock(override=loading), wait_s=6).failure


def test_one_stall_in_one_repeat_shows_in_the_p99():
    async def stall_once(request):
        if len(mock.measured) == 5:
            await asyncio.sleep(4)

    mock = Mock(first_token_s=0.1, override=stall_once)
    p50, p99 = measure(mock, num_repeats=3).measurements[:2]
    assert (p50.value, p99.value) == pytest.approx(np.percentile([0.1] * 11 + [4.1], [50, 99]))
    assert p99.samples == pytest.approx((0.1, np.percentile([0.1] * 3 + [4.1], 99), 0.1))


@pytest.mark.parametrize("has_usage", [True, False])
@pytest.mark.parametrize("chat", [True, False])
def test_first_tokens_without_text_count(chat, has_usage):
    mock = Mock(first_token_s=0.026, token_gap_s=0.02, silent_tokens=16, has_usage=has_usage)
    found = values(measure(mock, output_tokens=32, num_requests=1, chat=chat))
    assert (found["time_to_first_token_p50"], found["time_per_output_token_p50"]) == pytest.approx((0.026, 0.02))


@pytest.mark.parametrize("refuses", [True, False], ids=["refused", "passed over"])
def test_a_server_that_wants_max_completion_tokens_gets_it(refuses):
    async def newer(request):
        if request.path != "/v1/chat/completions" or "max_tokens" not in await request.json():
            return None
        if refuses:
            return web.json_response({"error": {"message": "Unsupported parameter: 'max_tokens'"}}, status=400)
        event = {
            "choices": [{"delta": {"content": "A lot"}, "finish_reason": "stop"}],
            "usage": {"prompt_tokens": 9, "completion_tokens": 99},
        }
        return web.Response(text=f"data: {json.dumps(event)}\n\n", content_type="text/event-stream")

    mock = Mock(override=newer)
    result = measure(mock, chat=True)
    assert not result.failure and {one.output_tokens for one in result.exchanges} == {6}
    assert {body["max_completion_tokens"] for body in mock.measured} == {6}


def test_a_server_that_ignores_ignore_eos_is_told_of_the_flag():
    assert "pass --no-ignore-eos" in measure(Mock(fault="short")).failure
    assert not measure(Mock(fault="short"), ignore_eos=False).failure


def test_percentiles_of_counted_values_are_numpys():
    draws = np.random.default_rng(0).integers(0, 40, 301) / 8
    for some in (draws[:1], draws[:2], draws[:101], draws):
        assert [percentile(Counter(some), p) for p in (50, 99)] == pytest.approx(np.percentile(some, [50, 99]))
