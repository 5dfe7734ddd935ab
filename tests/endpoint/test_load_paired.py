"""Two servers against each other."""

import asyncio
import json
import random

import pytest
from load_commands import SMALL, load
from mock_endpoint import Mock, on_virtual_clock, prompt_tokens
from virtual_load import ALONE

from longwatch.cli import main
from longwatch.measure.load.address import Endpoint
from longwatch.measure.load.client import Client
from longwatch.measure.load.generator import LoadGenerator
from longwatch.measure.load.paired import judge, measure_pair
from longwatch.measure.load.plan import LoadCell, Plan
from longwatch.results.goals import Goals
from longwatch.results.settings import Settings
from longwatch.results.store import Store


def verdicts(first, second, cell=ALONE, **settings):
    plan = Plan((cell,), **{"output_tokens": 3, "num_requests": 1} | settings)

    async def run():
        async with (
            first.serving() as a,
            second.serving() as b,
            Client(Endpoint.parse(a, {})) as to_a,
            Client(Endpoint.parse(b, {})) as to_b,
        ):
            generators = [await LoadGenerator.prepare(client, plan) for client in (to_a, to_b)]
            return await measure_pair(generators, plan.cells[0], Settings())

    comparison = judge([on_virtual_clock(run())], plan, Settings())
    return comparison.exit_code, {row.series.name: row for row in comparison.rows}


def delayed(delay_s):
    async def override(request):
        await asyncio.sleep(delay_s(asyncio.get_running_loop().time()))

    return Mock(first_token_s=0, override=override)


def test_the_servers_take_turns_on_the_same_traffic_and_only_what_differs_is_blamed():
    first, second = Mock(first_token_s=0.1), Mock(first_token_s=0.15)
    code, rows = verdicts(first, second)
    order = [side for _, side in sorted([(at, "A") for at in first.arrivals] + [(at, "B") for at in second.arrivals])]
    assert "".join(order) == "ABBAABBAAB"
    assert list(map(prompt_tokens, first.measured)) == list(map(prompt_tokens, second.measured))
    row = rows["time_to_first_token_p50"]
    assert (code, row.verdict, row.basis, row.ratio) == (1, "regressed", "pairs", pytest.approx(1.5))
    assert rows["time_per_output_token_p50"].verdict == "unchanged"


def test_a_drift_that_both_servers_feel_is_no_difference():
    code, rows = verdicts(*(delayed(lambda now: 1 + 0.03 * now) for _ in range(2)))
    assert (code, rows["time_to_first_token_p50"].verdict) == (0, "unchanged")


@pytest.mark.parametrize(("repeats", "verdict"), [(None, "improved"), (5, "inconclusive")])
def test_noise_brings_more_pairs_unless_their_number_is_given(repeats, verdict):
    noise = random.Random(0)
    first, second = delayed(lambda _: noise.uniform(1.2, 1.6)), delayed(lambda _: noise.uniform(0.85, 1.15))
    assert verdicts(first, second, num_repeats=repeats)[1]["time_to_first_token_p50"].verdict == verdict
    assert len(first.measured) == len(second.measured) and (len(first.measured) > 5) == (repeats is None)


def test_two_noisy_pairs_show_a_large_difference():
    noise = random.Random(0)
    first, second = delayed(lambda _: noise.uniform(0.09, 0.11)), delayed(lambda _: noise.uniform(0.27, 0.33))
    assert verdicts(first, second, num_repeats=2)[1]["time_to_first_token_p50"].verdict == "regressed"


def test_a_server_that_truncates_fails_and_never_wins():
    code, rows = verdicts(Mock(first_token_s=0.1), Mock(fault="short"))
    assert (code, rows["end_to_end_time_p50"].verdict) == (1, "failed")


@pytest.mark.parametrize(
    ("flags", "name", "labels"),
    [
        ("--commit 1 --param kv=bf16,fp8 --param ranks=2", "kv", {"bf16", "fp8"}),
        ("--commit 1 --param kv=bf16 --param kv=fp8", "kv", {"bf16", "fp8"}),
        ("--commit 1", "server", {"A", "B"}),
        ("--commit 1,2", "server", {None}),
    ],
)
def test_the_two_servers_are_stored_apart(capsys, flags, name, labels):
    with Mock(fault="500").in_thread() as url_b:
        assert load(Mock(), f"{url_b} {SMALL} --project p {flags} --format json") == 1
    report, store = json.loads(capsys.readouterr().out), Store.open()
    assert [side["cells"][0]["status"] for side in report["servers"].values()] == ["ok", "failed"]
    assert report["rows"][0]["verdict"] == "failed" and name not in report["rows"][0]["params"]
    assert {one.params.get(name) for one in store.series.values()} == labels
    assert len(store.commits) == 3 - len(labels)
    other = "2" if None in labels else f"--between={name}={','.join(sorted(labels))}"
    assert main(["compare", "1", other]) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--pid 1", "give --pid twice"), ("--param a=1,2,3", "two as in A,B"), ("", "only one server counts tokens")],
)
def test_what_does_not_fit_two_servers_is_refused(capsys, flags, message):
    with Mock(has_usage=False).in_thread() as url_b:
        assert load(Mock(), f"{url_b} {flags}") == 2
    assert message in capsys.readouterr().err


def test_the_highest_rates_of_two_servers_are_compared():
    mocks = [Mock(first_token_s=seconds, token_gap_s=0, slots=2) for seconds in (0.1, 0.2)]
    _, rows = verdicts(*mocks, cell=LoadCell(40), num_requests=8, goals=Goals.parse("ttft:250"))
    assert (rows["max_request_rate"].verdict, rows["max_request_rate"].basis) == ("regressed", "pairs")
