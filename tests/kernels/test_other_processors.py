"""The hand-written loops compile to vector code for processors that are not here. Nothing is run."""

import re

import pytest
from llvmlite import binding, ir

from longwatch.kernels.cpu import product, scan
from longwatch.kernels.cpu.storage import BF16, E4M3, F16, STORED_AS

WORD, FLOATS = ir.IntType(64), ir.FloatType().as_pointer()


def define_product(module, kind, group):
    arguments = [FLOATS, WORD, FLOATS, *[WORD] * 6, ir.IntType(1)]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), arguments), f"product_{kind}")
    builder = ir.IRBuilder(function.append_basic_block())
    product._emit_row_groups(builder, kind, group, WORD(0), *function.args)
    builder.ret_void()


@pytest.mark.parametrize(
    ("triple", "cpu", "group", "multiply_add"),
    [
        ("x86_64-unknown-linux-gnu", "haswell", 6, r"vfmadd\w+ps\s.*%ymm"),
        ("x86_64-unknown-linux-gnu", "sapphirerapids", 12, r"vfmadd\w+ps\s.*%zmm"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", 6, r"fmla\s+v\d+\.4s"),
    ],
    ids=["AVX2", "AVX-512", "Neon"],
)
def test_the_loops_use_vector_multiply_adds_and_call_no_library(triple, cpu, group, multiply_add):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu)
    module = ir.Module()
    module.triple = triple
    for kind in STORED_AS:
        scan.define_loop(module, f"widen_{kind}", scan.widen_run, scan.Shape(kind, 24))
    for loop in (scan.score_runs, scan.weigh_runs):
        scan.define_loop(module, loop.__name__, loop, scan.Shape(E4M3, 24, 3))
    for kind in (BF16, F16):
        define_product(module, kind, group)
    assembly = machine.emit_assembly(binding.parse_assembly(str(module)))
    assert len(re.findall(multiply_add, assembly)) >= 2 * group + 12
    assert not re.search(r"(?m)^\s+(callq?|bl)\s", assembly)
