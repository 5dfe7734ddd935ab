"""What the compiler says of each kernel on each card, with the settings of a real launch. conftest.py runs it."""

import re
from pathlib import Path

import pytest
import torch
import triton

from longwatch.kernels.triton.target import target_of

# What CUDA lets one thread block opt in to: the T4, A100, L4, H100 and B200.
SHARED_BYTES = {75: 65_536, 80: 166_912, 89: 101_376, 90: 232_448, 100: 232_448}
MAIN = "bfloat16/fp8_e4m3/128"
PREFILL = ("dense_prefill", "sparse_prefill", "score_blocks")
SOURCES = Path(__file__).parents[2] / "kernels" / "triton"


# The oldest card and the H100 are always compiled for. Everything for all five takes several minutes.
TARGETS = [("main", 75), ("main", 90), *(pytest.param(("ci", arch), marks=pytest.mark.slow) for arch in SHARED_BYTES)]


@pytest.fixture(params=TARGETS, ids="{0[0]}-sm_{0[1]}".format)
def builds(compiled, request):
    own = compiled(*request.param)
    assert own and {build["arch"] for build in own} == {request.param[1]}
    return own


@pytest.fixture
def arch(builds):
    return builds[0]["arch"]


def main_case(builds):
    return {build["kernel"]: build for build in builds if build["setup"] == MAIN}


def test_every_kernel_in_the_source_compiles(builds):
    source = "".join(path.read_text() for path in SOURCES.glob("*.py"))
    launched = set(re.findall(r"\.launch\(\s*(\w+),", source))
    assert {name.partition("+")[0] for name in main_case(builds)} == launched


def test_shared_memory_fits_the_card(builds, arch):
    assert [build for build in builds if build["shared_bytes"] > SHARED_BYTES[arch]] == []
    assert [build for build in builds if build["tensor_memory_columns"] > 512] == []


def test_no_change_of_length_or_batch_recompiles(builds):
    assert [build for build in builds if build["variants"] != 1] == []


def test_prefill_uses_tensor_cores_and_prefetches_from_sm_80_on(builds, arch):
    if arch < 80:
        pytest.skip("Triton multiplies without tensor cores on this card")
    family = {80: "mma.sync", 89: "mma.sync", 90: "wgmma", 100: "tcgen05.mma"}[arch]
    assert all(build["tensor_cores"] for build in builds if build["kernel"] in PREFILL)
    main = main_case(builds)
    assert {main[kernel]["tensor_cores"] for kernel in PREFILL} == {family}
    assert all(main[kernel]["prefetches"] for kernel in (*PREFILL, "decode_split"))


def test_fp8_converts_natively_from_sm_89_on_and_rounds_once(builds, arch):
    main, native = main_case(builds), arch >= 89
    assert main["write_vectors"]["fp8_conversions"] == ["cvt.rn.satfinite.e4m3x2.f32"] * native
    for kernel in (*PREFILL, "decode_split"):
        assert main[kernel]["fp8_conversions"] == ["cvt.rn.f16x2.e4m3x2"] * native


def test_no_product_takes_fp8_operands_whose_sums_hopper_would_truncate(builds):
    assert [build for build in builds if build["multiplies_fp8"]] == []


def test_the_main_case_hardly_spills(builds):
    assert [build for build in main_case(builds).values() if build["spill_bytes"] > 160] == []


def test_cpu_tensors_without_the_interpreter_get_a_clear_error():
    with triton.knobs.runtime.scope(), pytest.raises(ValueError, match=r"needs a CUDA device.*TRITON_INTERPRET=1"):
        triton.knobs.runtime.interpret = False
        target_of.__wrapped__(torch.device("cpu"))
