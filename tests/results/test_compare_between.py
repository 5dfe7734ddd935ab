import json

import pytest
from stored_results import MACHINE, PROBE, metric, noisy, sha

from longwatch.cli import main
from longwatch.results.records import Kind, Machine

OTHER = Machine.from_hardware("other", {"cpu": "Zen 2"})


@pytest.fixture
def compare(stored, capsys):
    def run(*between, flags=("--format", "json")):
        code = main(["compare", sha(0), *(word for one in between for word in ("--between", one)), *flags])
        out, err = capsys.readouterr()
        return code, json.loads(out) if out.startswith("{") else out or err

    return run


def verdicts(report):
    return [(row["benchmark"], row["params"], row["verdict"], row["ratio"]) for row in report["rows"]]


def test_each_series_is_held_against_the_one_that_differs_only_in_the_parameter(stored, compare):
    times = {(1024, "auto"): 1.0, (1024, "fp8"): 2.0, (8192, "auto"): 8.0, (8192, "fp8"): 4.0, (512, "auto"): 1.0}
    stored.run(0, {metric("ttft", length=length, kv=kv): time for (length, kv), time in times.items()})
    stored.run(1, {metric("ttft", length=1024, kv="fp8"): 1.0})
    code, report = compare("kv=auto,fp8")
    assert (code, report["between"]) == (1, {"kv": ["auto", "fp8"]})
    assert verdicts(report) == [
        ("suite.ttft", {"length": 1024}, "regressed", 2),
        ("suite.ttft", {"length": 8192}, "improved", 0.5),
    ]
    assert report["notes"] == ["Left out: 1 series with no counterpart on the other side."]
    assert compare("kv=auto,fp8", flags=["--bench", "8192"])[0] == 0
    assert compare("kv=fp8,auto", flags=[])[1].splitlines()[-1].startswith(f"kv=fp8 → kv=auto at {sha(0)[:8]}")
    assert [row["ratio"] for row in compare("length=1,024,8192")[1]["rows"]] == [8, 2]


def test_repeated_runs_give_error_bars_and_phases_explain(stored, compare):
    for dense, sparse in zip(noisy([1.0] * 5), noisy([1.3] * 5, seed=1), strict=True):
        for kind, time in (("dense", dense), ("sparse", sparse)):
            stored.run(
                0, {metric("ttft", attn=kind): time, metric("ttft.attention", Kind.PHASE, attn=kind): time - 0.5}
            )
    (row,) = compare("attn=dense,sparse")[1]["rows"]
    assert (row["verdict"], row["basis"], row["explanation"]["phase"]) == ("regressed", "runs", "attention")
    assert 1.2 < row["interval"][0] < 1.3 < row["interval"][1] < 1.4


def test_a_slower_machine_is_not_excused_by_its_probe_or_its_environment(stored, compare):
    stored.run(0, {metric("ttft"): 1.0, PROBE: 1.0}, machine=MACHINE, environment="CUDA")
    stored.run(0, {metric("ttft"): 2.0, PROBE: 2.0}, machine=OTHER, environment="Metal")
    code, report = compare("machine=box,other")
    assert (code, verdicts(report)) == (1, [("suite.ttft", {}, "regressed", 2)])
    assert report["notes"] == ["Environments differ: CUDA → Metal."]


def test_two_machines_of_one_name_are_told_apart_by_their_fingerprints(stored, compare):
    twin = Machine.from_hardware("box", {"cpu": "Zen 3"})
    stored.run(0, {metric("ttft"): 1.0})
    stored.run(0, {metric("ttft"): 0.5}, machine=twin)
    assert f"box ({twin.fingerprint[:8]})" in compare("machine=box,box")[1]
    assert compare(f"machine={MACHINE.fingerprint[:8]},{twin.fingerprint[:8]}")[1]["rows"][0]["ratio"] == 0.5


def test_a_parameter_is_not_compared_across_machines_or_workloads(stored, compare):
    stored.run(0, {metric("ttft", kv="auto"): 1.0, metric("decode", version="1", kv="auto"): 1.0})
    stored.run(0, {metric("ttft", kv="fp8"): 2.0}, machine=OTHER)
    code, message = compare("kv=auto,fp8")
    assert code == 2 and "add --between machine=box,other" in message
    assert compare("kv=auto,fp8", "machine=box,other")[0] == 1
    stored.run(0, {metric("decode", version="2", kv="fp8"): 2.0})
    code, report = compare("kv=auto,fp8")
    assert (code, verdicts(report)) == (2, [("suite.decode", {}, "incomparable", None)])


def test_an_empty_value_stands_for_no_such_parameter_and_a_failure_counts(stored, compare):
    stored.run(0, {metric("ttft"): 1.0, metric("ttft", quantization="int4"): "out of memory"})
    code, report = compare("quantization=,int4")
    assert (code, report["rows"][0]["verdict"], report["rows"][0]["note"]) == (1, "failed", "out of memory")
    assert "an empty value stands for" in compare("quantization=none,int4")[1]


@pytest.mark.parametrize(
    ("between", "flags", "words"),
    [
        ("kv", [], "needs NAME=A,B, and not 'kv'; try kv=auto,fp8"),
        ("kvv=auto,fp8", [], "has the parameter 'kvv'; try kv=auto,fp8"),
        ("kv=auto,int8", [], "where it is auto, fp8"),
        ("kv=fp8,fp8", [], "choose two different values"),
        ("kv=auto,fp8", ["HEAD"], "one commit"),
        ("kv=auto,fp8", ["--run"], "without --run"),
    ],
)
def test_a_mistake_is_named_with_what_can_be_compared(stored, compare, between, flags, words):
    stored.run(0, {metric("ttft", kv="auto"): 1.0, metric("ttft", kv="fp8"): 2.0})
    code, message = compare(between, flags=flags)
    assert code == 2 and words in message
