"""The hand-written loops compile to vector code for processors that are not here. Nothing is run."""

import re

import pytest
from llvmlite import binding, ir

from longwatch.kernels.cpu import panels, product, scan, softmax
from longwatch.kernels.cpu.product import Arithmetic, Block
from longwatch.kernels.cpu.storage import BF16, E4M3, F16, F32, STORED_AS

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
PROCESSORS = {
    "AVX2": (X86, "haswell", r"vfmadd\w+ps\s.*%ymm"),
    "AVX-512": (X86, "sapphirerapids", r"vfmadd\w+ps\s.*%zmm"),
    "Neon": (ARM, "neoverse-n1", r"fmla\s+v\d+\.4s"),
}


def assemble(module, triple, cpu):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu)
    module.triple = triple
    code = binding.parse_assembly(str(module))
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(code, passes)
    assembly = machine.emit_assembly(code)
    assert not re.search(r"(?m)^\s+(callq?|bl)\s", assembly)
    return assembly


def product_loop(monkeypatch, form, block, triple, cpu, instruction):
    """The product's innermost loop for a whole block of rows."""
    monkeypatch.setattr(panels, "BLOCK", block)
    monkeypatch.setattr(panels, "STRIP", 16 * block.panels)
    module = ir.Module()
    product.define_function(module, "f", 9, lambda builder, *rest: panels.multiply_strip(builder, form, 0, 3136, *rest))
    loops = re.split(r"(?m)^\.LBB", assemble(module, triple, cpu))
    return max(loops, key=lambda loop: len(re.findall(instruction, loop)))


@pytest.mark.parametrize("processor", PROCESSORS)
def test_the_loops_use_vector_multiply_adds_and_call_no_library(processor):
    triple, cpu, multiply_add = PROCESSORS[processor]
    module = ir.Module()
    for kind in STORED_AS:
        scan.define_loop(module, f"copy_{kind}", scan.copy_run, scan.Shape(kind, 24))
    for loop in (scan.score_runs, scan.weigh_runs):
        scan.define_loop(module, loop.__name__, loop, scan.Shape(E4M3, 24, 3))
    for loop in (softmax.score_band, softmax.mask_band, softmax.weigh_band):
        scan.define_loop(module, loop.__name__, loop, softmax.Band(Arithmetic.BF16_TWIN, 24, 4, 1))
    assert len(re.findall(multiply_add, assemble(module, triple, cpu))) >= 60


@pytest.mark.parametrize(
    ("processor", "block", "count"),
    [("AVX2", Block(6, 1), 24), ("AVX-512", Block(8, 3), 48), ("Neon", Block(6, 1), 48)],
)
def test_the_float32_product_is_vector_code_in_every_format(monkeypatch, processor, block, count):
    triple, cpu, multiply_add = PROCESSORS[processor]
    for stored in [(F32,), (BF16,), (F16,), (panels.INT4, 64, F16), (E4M3, 128)]:
        loop = product_loop(monkeypatch, panels.Format(Arithmetic.FLOAT32, *stored), block, triple, cpu, multiply_add)
        assert len(re.findall(multiply_add, loop)) >= count
        if stored == (F32,) and triple == X86:
            assert not re.search(r"mm\d+, -?\d*\(%rsp\)", loop), "sums are spilled"


@pytest.mark.parametrize("cpu", ["znver4", "sapphirerapids"])
def test_the_bf16_product_uses_the_instruction_at_full_width_and_spills_nothing(monkeypatch, cpu):
    instruction = r"vdpbf16ps\s.*%zmm"
    loop = product_loop(monkeypatch, panels.Format(Arithmetic.BF16, BF16), Block(8, 3), X86, cpu, instruction)
    assert len(re.findall(instruction, loop)) == 24
    assert not re.search(r"%zmm.*%rsp|%rsp.*%zmm|vmovaps\s+%zmm", loop)


@pytest.mark.parametrize("arithmetic", [Arithmetic.FLOAT32, Arithmetic.BF16], ids=["float32", "bf16"])
def test_prefill_attention_is_512_bits_wide_and_spills_nothing(arithmetic):
    module = ir.Module()
    for loop in (softmax.score_band, softmax.weigh_band):
        scan.define_loop(module, loop.__name__, loop, softmax.Band(arithmetic, 64, 6, 4))
    instruction = r"vdpbf16ps\s.*%zmm" if arithmetic == Arithmetic.BF16 else PROCESSORS["AVX-512"][2]
    loops = re.split(r"(?m)^\.LBB", assemble(module, X86, "sapphirerapids"))
    products = [loop for loop in loops if len(re.findall(instruction, loop)) == 24]
    assert len(products) >= 2
    assert not any(re.search(r"%zmm.*%rsp|%rsp.*%zmm", loop) for loop in products)
