"""A fault costs the requests in its step, and nothing else."""

import errno
import math
import os

import pytest
from engine_cases import alone, answer, answers, drain, engine, greedy, prompt

from longwatch.engine.errors import EngineDeadError
from longwatch.kernels import cpu


def fail_once(monkeypatch, name, error):
    def broken(*arguments):
        monkeypatch.undo()
        raise error

    monkeypatch.setattr(cpu, name, broken)


@pytest.mark.parametrize("kernel", ["embed", "write_kv", "attention", "gated_silu"])
def test_a_failed_step_ends_its_requests_and_leaves_no_prefix_behind(small, monkeypatch, kernel):
    llm = engine(small, max_num_seqs=2)
    for number in range(3):
        llm.add_request(str(number), prompt(20), greedy())
    fail_once(monkeypatch, kernel, RuntimeError("out of workspace"))
    outputs = drain(llm)
    for failed in (outputs["0"], outputs["1"]):
        assert failed.finished and failed.outputs[0].finish_reason == "error"
        assert failed.outputs[0].error == "RuntimeError: out of workspace"
    assert outputs["2"].num_cached_tokens == 0
    assert [answer(outputs["2"])] == alone(small, prompt(20))
    assert llm.stats().num_free_blocks == llm.stats().num_blocks


def test_ctrl_c_passes_through_and_leaves_the_engine_usable(small, monkeypatch):
    llm = engine(small)
    fail_once(monkeypatch, "attention", KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        llm.generate(prompt(20), greedy())
    assert not llm.has_unfinished_requests()
    assert answers(llm, prompt(20)) == alone(small, prompt(20))


def test_a_lost_device_fails_every_request_and_the_engine_says_it_is_dead(small, monkeypatch):
    llm = engine(small, max_num_seqs=1)
    fail_once(monkeypatch, "attention", RuntimeError("an illegal memory access"))
    llm._runner.device_is_alive = lambda: False
    assert [output.outputs[0].finish_reason for output in llm.generate([prompt(5), prompt(6)])] == ["error"] * 2
    for call in (lambda: llm.generate(prompt(5)), llm.step):
        with pytest.raises(EngineDeadError, match=r"dead.*illegal memory access"):
            call()


@pytest.mark.parametrize("kv", ["auto", "fp8"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_ends_only_its_own_request(small, kv, temperature):
    llm, params = engine(small, kv_cache_dtype=kv), greedy()
    params.temperature, params.seed = temperature, 1
    llm.add_request("spoilt", prompt(9), params)
    llm.add_request("sound", prompt(9, 1), params)
    llm.step()
    layer = llm._runner.cache.layers[0]
    (layer.key_scales if layer.fp8 else layer.keys)[llm._scheduler.running[0].block_tables[-1][0]] = math.nan
    outputs = drain(llm)
    assert "not finite" in outputs["spoilt"].outputs[0].error and len(outputs["spoilt"].outputs[0].token_ids) == 1
    expected = alone(small, [prompt(9, 1), prompt(9)], params, kv_cache_dtype=kv)
    assert [answer(outputs["sound"]), *answers(llm, prompt(9), params)] == expected


@pytest.mark.skipif(not hasattr(os, "posix_fallocate"), reason="this system cannot reserve disk space")
def test_a_full_disk_fails_the_request_that_spills_and_not_the_process(small, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    llm = engine(small, num_kv_blocks=4, kv_cache_cpu=True)
    monkeypatch.setattr(os, "posix_fallocate", full)
    assert "No space left" in llm.generate(prompt(40))[0].outputs[0].error
    assert answers(llm, prompt(5)) == alone(small, prompt(5))


def test_generate_keeps_the_outputs_of_requests_that_were_added_by_hand(small):
    llm = engine(small)
    llm.add_request("0", prompt(5), greedy(2))
    assert answers(llm, prompt(7)) == alone(small, prompt(7))
    assert [answer(drain(llm)["0"])] == alone(small, prompt(5), greedy(2))


def test_ctrl_c_in_generate_still_reports_the_end_of_a_request_added_by_hand(small, monkeypatch):
    llm, steps = engine(small), iter(range(9))
    llm.add_request("mine", prompt(5), greedy(50))
    embed = cpu.embed

    def interrupt_third_step(*arguments):
        if next(steps) == 2:
            raise KeyboardInterrupt
        return embed(*arguments)

    monkeypatch.setattr(cpu, "embed", interrupt_third_step)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(prompt(7), greedy())
    assert drain(llm)["mine"].outputs[0].finish_reason == "error"
