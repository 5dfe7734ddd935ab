from types import SimpleNamespace

import pytest
import torch

from longwatch.benchmarks.suite import WrongOutput
from longwatch.benchmarks.workloads.output_check import Shapes, output_error
from longwatch.kernels import reference
from longwatch.kernels.fp8 import FORMATS
from longwatch.kernels.sparse import Sparsity

LENGTH = 1500


def check(kv_dtype=torch.float32, dtype=torch.float32, length=LENGTH, threshold=None, **faulty_kernels):
    backend = SimpleNamespace(**vars(reference) | faulty_kernels)
    return output_error(
        Shapes(backend, torch.device("cpu"), dtype, kv_dtype, 4, 2, 24, 16, Sparsity(threshold=threshold)), length
    )


@pytest.mark.parametrize("kv_dtype", [torch.float32, FORMATS["fp8_e4m3"], FORMATS["fp8_e5m2"]])
@pytest.mark.parametrize("length", [1, 128, LENGTH])
def test_right_kernels_pass_with_every_cache_type(kv_dtype, length):
    assert check(kv_dtype, length=length) < 1e-5


def test_right_kernels_pass_in_bfloat16():
    assert 1e-4 < check(torch.bfloat16, torch.bfloat16) < 1e-2


def writes_nothing_for(kind, filling):
    def attention(q, kv, layout, scale, index=None):
        output, log_sum = reference.attention(q, kv, layout, scale, index)
        return (output.fill_(filling) if getattr(layout, kind).count else output), log_sum

    return attention


@pytest.mark.parametrize("filling", [0, torch.nan])
@pytest.mark.parametrize(
    ("kind", "named"), [("dense", "^prefill"), ("sparse", "^sparse prefill"), ("decode", "^decode")]
)
def test_an_attention_kernel_that_writes_nothing_fails(kind, named, filling):
    with pytest.raises(WrongOutput, match=named):
        check(attention=writes_nothing_for(kind, filling))


def test_a_cache_write_that_loses_one_block_fails():
    def write_kv(k, v, kv, slots):
        kept = slots // kv.block_size != 7
        reference.write_kv(k[kept], v[kept], kv, slots[kept])

    with pytest.raises(WrongOutput, match="attention at 1500 tokens is off"):
        check(write_kv=write_kv)


def test_an_index_kernel_that_writes_nothing_fails():
    with pytest.raises(WrongOutput, match="the sparse index at 1500 tokens keeps"):
        check(score_key_blocks=lambda *_, **__: None)


def test_an_index_is_held_to_its_threshold_where_that_chooses():
    assert check(threshold=0.12) < 1e-5
    with pytest.raises(WrongOutput, match=r"drops \d+ blocks above its threshold"):
        check(threshold=0.12, score_key_blocks=lambda *_, **__: None)
