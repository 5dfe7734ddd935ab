"""The needle test and the quality suites on the built-in models."""

import json
import logging
import math
import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

import psutil
import pytest
import torch

from longwatch import LLM, SamplingParams
from longwatch.benchmarks import suites
from longwatch.benchmarks.execution import execute
from longwatch.benchmarks.profile import ProfileCell
from longwatch.benchmarks.suite import Bench, SettingsError, Unsupported
from longwatch.benchmarks.workloads import needle_job, quality
from longwatch.benchmarks.workloads.needle.plan import Reply
from longwatch.benchmarks.workloads.rig import Rig
from longwatch.cli import main
from longwatch.engine import llm as llm_module
from longwatch.engine.core import memory
from longwatch.measure.needle import local
from longwatch.measure.needle.options import Options, plan_jobs
from longwatch.measure.needle.trial import run_trial
from longwatch.results.records import Kind, Metric


def job_of(length, model="builtin:tiny", **options):
    (job,) = plan_jobs(Options(model=model, context_lengths=str(length), **{"rounds": 1, "num_depths": 3} | options))
    return job


def records_of(job):
    records = []
    local.measure(job, records.append)
    return records


def values_of(suite, num_samples=3, **params):
    readings = execute(ProfileCell(suite, {one.name: one.default for one in suite.params} | params), Bench(num_samples))
    return {name: reading.samples for name, reading in readings.items()}


def test_the_command_finds_every_needle_with_a_pattern_fp8_and_offload(location):
    flags = "--model_name builtin:lookup --min_length 1000 --max_length 3000 --lengths 3 --depths 3 --rounds 1"
    flags += " --attn_type minference --kv_cache_dtype fp8 --kv_cache_cpu --jobs 2-3"

    assert main(["needle", *flags.split()]) == 0

    (path,) = Path("needle").glob("*.json")
    records = json.loads(path.read_text())
    assert [(one["context_length"], one["depth_percent"]) for one in records] == [(3000, 0), (3000, 50), (3000, 100)]
    assert all(one["answer"] in one["response"] and one["correct"] and one["prefill_density"] < 0.9 for one in records)
    assert location.exists() and path.with_suffix(".svg").exists()


def test_each_round_is_cold_once_and_then_finds_all_before_the_needle_cached():
    records = records_of(job_of(1200, rounds=2))

    assert [one["depth_percent"] for one in records] == [100, 50, 0] * 2
    assert [one["cached_tokens"] for one in records] == pytest.approx([0, 500, 64] * 2, abs=64)
    assert records[0]["cached_tokens"] == records[3]["cached_tokens"] == 0
    assert [one["prefill_s"] for one in records] == [records[0]["first_token_s"]] * 3 + [
        records[3]["first_token_s"]
    ] * 3


def test_together_the_haystack_is_computed_once():
    records = records_of(job_of(2000, together=True, attn_type="sparse", sparse_config='{"window": 128}'))

    assert [one["cached_tokens"] for one in records] == pytest.approx([0, 1800, 1800], abs=130)
    assert {one["prefill_density"] for one in records} == {records[0]["attention_density"]} != {1.0}


def test_a_job_that_cannot_fit_is_refused_by_the_trial(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**30)

    with pytest.raises(SettingsError, match=r"1,000,000 tokens does not fit.*--kv_cache_cpu"):
        run_trial(job_of(1_000_000), 1000)


class Crash:
    """Whoever unpickles it is killed."""

    def __reduce__(self):
        return signal.raise_signal, (signal.SIGKILL,)


def test_a_job_whose_process_is_killed_says_so():
    with pytest.raises(local.JobFailed, match="killed by SIGKILL, perhaps for lack of memory"):
        local.measure_in_child(replace(job_of(1000), haystack_text=Crash()), print)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_job_does_not_outlive_the_command(tmp_path, number):
    # The job's `import torch` finds this, which tells its process's number and never returns.
    os.mkfifo(tmp_path / "started")
    hang = "import os, time\nwith open('started', 'w') as file: file.write(str(os.getpid()))\ntime.sleep(600)"
    (tmp_path / "torch.py").write_text(hang)
    program = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from longwatch.benchmarks.workloads.needle import plan\n"
        "from longwatch.measure.needle import local\n"
        "local.measure_in_child(plan.Job(plan.Settings('builtin:tiny'), [plan.Question(1000, 0, 0)]), print)"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}) as run:
        job = psutil.Process(int((tmp_path / "started").read_text()))
        run.send_signal(number)

    for _ in range(600):
        if not psutil.wait_procs([job], 0.1)[1] or job.status() == psutil.STATUS_ZOMBIE:
            return
    job.kill()
    pytest.fail("the job's process was left running")


def test_the_suite_counts_each_depth_once_and_sees_a_pattern_that_drops_the_needle():
    cell = {"model": "builtin:lookup", "context_length": 8000}
    dense = values_of(suites.NEEDLE_JOB, **cell | {"context_length": 1000})
    window = values_of(suites.NEEDLE_JOB, 4, **cell, attn_type="a_shape")

    assert (dense["accuracy"], dense["density"]) == ([1], [1])
    assert [window[f"accuracy_at_depth_{depth}"] for depth in (10, 50, 90)] == [[0], [0], [1]]
    assert window["accuracy"] == [1 / 3] and len(window["cold_time_to_first_token"]) == 4


def test_quality_is_zero_for_dense_and_for_fp8_agrees_with_the_prompts_own_log_probabilities():
    cell = {"model": "builtin:tiny", "context_length": 1024}
    (token_ids,) = Rig(cell, 1025, 1).prompts(1, 1024)

    def predictions(kv_cache_dtype):
        llm, prompt = LLM("builtin:tiny", kv_cache_dtype=kv_cache_dtype), {"prompt_token_ids": token_ids}
        (output,) = llm.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=0))
        # The last tile starts at 896, and the 512 positions before it predict the tokens 385 to 896.
        loss = -fmean(output.prompt_logprobs[place][token_ids[place]].logprob for place in range(385, 897))
        return llm.logits(prompt, range(384, 896)).log_softmax(-1), loss

    (dense, dense_loss), (rounded, rounded_loss) = predictions("auto"), predictions("fp8_e5m2")
    divergence = torch.nn.functional.kl_div(rounded, dense, reduction="batchmean", log_target=True)

    assert values_of(suites.QUALITY, **cell) == {"kl_divergence": [0], "perplexity_ratio": [1], "density": [1]}
    measured = values_of(suites.QUALITY, **cell, kv_cache_dtype="fp8_e5m2")
    assert measured["kl_divergence"] == pytest.approx([float(divergence)], rel=1e-3) and divergence > 1e-4
    assert measured["perplexity_ratio"] == pytest.approx([math.exp(rounded_loss - dense_loss)], rel=1e-5)


def test_the_suite_scores_each_question_of_a_task_once_over_its_rounds(monkeypatch):
    asked = []

    def ask(llm, token_ids, max_tokens):
        asked.append(text := llm.get_tokenizer().decode(token_ids))
        numbers = re.findall(r"is (\d{7})", text)[: 1 if len(asked) <= 3 else 2]
        return Reply(" ".join(numbers), len(token_ids), 1, 1)

    monkeypatch.setattr(needle_job, "ask", ask)
    values = values_of(suites.NEEDLE_JOB, 4, model="builtin:tiny", context_length=800, task="multivalue", rounds=2)

    assert len(set(asked)) == len(asked) == 6 and len(values["cold_time_to_first_token"]) == 4
    assert values["accuracy"] == values["accuracy_at_depth_50"] == [(1 / 4 + 2 / 4) / 2]


def test_a_commit_that_keeps_fewer_keys_is_flagged_for_its_quality(stored, monkeypatch):
    cell, choose = {"model": "builtin:tiny", "context_length": 2048, "attn_type": "sparse"}, llm_module.choose_sparsity
    for commit in (0, 1):
        values = values_of(suites.QUALITY, **cell)
        metrics = [Metric(f"quality.{one.name}", cell, one.unit, Kind(one.kind)) for one in suites.QUALITY.metrics]
        stored.run(commit, {metric: values[metric.benchmark.partition(".")[2]][0] for metric in metrics})
        monkeypatch.setattr(
            llm_module, "choose_sparsity", lambda *given: (one := choose(*given)) and replace(one, mass=0.5)
        )

    verdicts = {row.series.benchmark: row.verdict for row in stored.compare().rows}
    assert (verdicts["quality.density"], verdicts["quality.kl_divergence"]) == ("improved", "regressed")


def test_a_commit_from_before_a_feature_is_skipped(monkeypatch):
    monkeypatch.setattr(quality, "LLM", object)
    monkeypatch.setattr(needle_job, "find_spec", lambda name: None)

    for suite in (suites.QUALITY, suites.NEEDLE_JOB):
        with pytest.raises(Unsupported):
            values_of(suite, model="builtin:lookup", context_length=1024)


def test_the_engines_warnings_reach_the_user_from_the_trials_process(monkeypatch, caplog):
    def warning_trial(job, shortest_length):
        logging.getLogger("longwatch.engine").warning("Mind %s.", "this")
        return "the trial"

    monkeypatch.setattr("longwatch.measure.needle.trial.run_trial", warning_trial)
    monkeypatch.setattr(local, "Child", partial(local.Child, fork=True))
    assert local.trial_in_child(job_of(300), 300) == "the trial"
    assert caplog.messages == ["Mind this."]
