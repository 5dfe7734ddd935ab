"""Compile the Triton kernels for cards that are not here, and report what each needs.

    python scripts/compile_kernels.py --matrix ci        the table of docs/performance.md
    python scripts/compile_kernels.py --matrix wide      every type and head size; exits 1 if any does not fit

The back end's own launchers run on CPU tensors, through Triton's own dispatch, up to the launch itself. So the
settings and specialisations are those of a real run.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import product
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from longwatch.kernels import triton as backend
from longwatch.kernels.fp8 import FORMATS
from longwatch.kernels.indexer import Indexer
from longwatch.kernels.layout import Chunk, build_layout
from longwatch.kernels.paged import PagedKV
from longwatch.kernels.rounding import round_matrix, round_to_fp8
from longwatch.kernels.sparse import HeadPattern, Sparsity
from longwatch.kernels.triton.plan import MIN_SIDE
from longwatch.kernels.triton.target import Target
from longwatch.kernels.weight import stack

ARCHS = (75, 80, 89, 90, 100)
DTYPES = ("bfloat16", "float16", "float32")
CACHES = ("auto", "fp8_e4m3", "fp8_e5m2")
BLOCK_SIZE = 16
PATTERNS = (Sparsity(), Sparsity(threshold=0.1), Sparsity(heads=((HeadPattern("vertical_and_slash", 500, 700),) * 32,)))
# Steps as (computed, new, prompt) tokens a sequence. Sizes of 1, of multiples of 16 and of neither are what Triton
# tells apart. The last has more decode rows than one launch takes.
STEPS = (
    [(1024, 256, 1280), (0, 5, 5), (700, 1, 9)],
    [(0, 1, 1)],
    [(1, 1, 1)],
    [(0, 16, 16)],
    [(1024, 128, 4000)],
    [(0, 3072, 5000)],
    [(2**15, 128, 2**15 + 385), (2**15, 1, 2**15 + 1)],
    [(8191, 1, 9)] * 16,
    [(40_000, 301, 9)],
)


@dataclass(frozen=True)
class Setup:
    dtype: str
    cache: str
    head_dim: int
    kernels: str = ""  # a regular expression; all of them by default

    def __str__(self) -> str:
        return f"{self.dtype}/{self.cache}/{self.head_dim}"


MAIN = Setup("bfloat16", "fp8_e4m3", 128)
OTHER_FP8 = Setup("float16", "fp8_e5m2", 24, "dense_prefill$|write")
MATRICES = {
    "main": [MAIN, OTHER_FP8],
    # Also each prefill tiling where it needs most shared memory.
    "ci": [
        MAIN,
        OTHER_FP8,
        Setup("bfloat16", "auto", 128, "sparse"),
        Setup("bfloat16", "auto", 256, "sparse"),
        Setup("float32", "auto", 256, "sparse|decode_split|grouped"),
    ],
    "wide": [Setup(*values) for values in product(DTYPES, CACHES, (24, 64, 80, 128, 256))],
}


@dataclass(frozen=True)
class Build:
    kernel: str
    setup: str
    arch: int
    variants: int  # binaries compiled over all the steps
    registers: int
    spill_bytes: int  # each thread's stack
    shared_bytes: int
    shared_limit_bytes: int
    tensor_memory_columns: int  # Blackwell's, of which a program may have 512
    tensor_cores: str  # the family of instructions, or empty
    multiplies_fp8: bool  # Hopper would add such products up in about 14 bits
    prefetches: bool
    fp8_conversions: list[str]


@dataclass(frozen=True)
class OfflineCard(Target):
    """Compiles where a card would launch. It is also the driver that Triton asks which device is present."""

    wanted: str = ""
    binaries: dict[str, dict[str, Any]] = field(default_factory=dict, compare=False)

    def dispatch(self, kernel: Any, grid: tuple[int], args: tuple[Any, ...], options: dict[str, int]) -> None:
        name = kernel.__name__ + ("+add" if kernel.__name__ == "normalise_rows" and args[1] is not None else "")
        given = dict(zip(kernel.arg_names, args, strict=True))
        name += "+lines" if name == "score_blocks" and given["probe_stride"] == 1 else ""
        name += "+budgets" if name == "list_keys" and given["budgets"] is not None else ""
        name += "+threshold" if getattr(given.get("spec"), "by_threshold", False) else ""
        name += "+split" if name.endswith("_prefill") and given["splits"] else ""
        name += "+gelu" if name == "gate_rows" and args[-1] else ""
        name += "+clamped" if name == "gate_rows" and given["limit"] else ""
        name += "+window" if any(getattr(arg, "window", 0) for arg in args) else ""
        if name.endswith("_product"):
            spec, zeros = given["spec"], given["zeros"]
            name += f"+{'fp' if zeros is None else 'int'}{spec.bits}/{spec.group_size}" if spec.bits else ""
            name += "+decode" if spec.rows == MIN_SIDE else "+prefill"
        if re.search(self.wanted, name):
            binary = kernel.run(*args, grid=grid, warmup=True, **options)
            self.binaries.setdefault(name, {})[binary.hash] = binary

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> int:
        return self.arch

    def get_current_stream(self, device: int) -> int:
        return 0


def run_layer(card: Target, setup: Setup, step: list[tuple[int, int, int]]) -> None:
    """Call the back end as a layer of Llama-3-8B's shape does."""
    dtype, dim, sparsity = getattr(torch, setup.dtype), setup.head_dim, Sparsity()
    chunks = [
        Chunk(range(done, done + new), [0] * -(-(done + new) // BLOCK_SIZE), prompt, sparsity.positions(prompt))
        for done, new, prompt in step
    ]
    layout = build_layout(chunks, BLOCK_SIZE)
    tokens = len(layout.positions)
    kv = PagedKV.empty(1, 8, BLOCK_SIZE, dim, FORMATS.get(setup.cache, dtype))
    fused = torch.empty(tokens, 48 * dim, dtype=dtype)
    q, k, v = (part.view(tokens, -1, dim) for part in fused.split([32 * dim, 8 * dim, 8 * dim], 1))
    hidden, angles = torch.empty(tokens, 4096, dtype=dtype), torch.empty(tokens, dim // 2)
    backend.rms_norm(hidden, hidden[0], 1e-5, card)
    backend.add_rms_norm(hidden, hidden, 1, hidden[0], 1e-5, card)
    backend.rope(q, k, angles, angles, card)
    backend.write_kv(k, v, kv, layout.slots, card)
    index, pairs = None, torch.empty(1, dtype=torch.int64)
    for pattern in PATTERNS if layout.sparse.count else ():
        indexer = Indexer(pattern, 0, 32, q.device)
        index = backend.choose_keys(indexer, q, lambda part: [(kv, part)], layout, 0.1, pairs, card)
    backend.apply_sinks(*backend.attention(q, kv, layout, 0.1, index, card), torch.empty(32), card)
    windowed = build_layout([replace(chunk, sparse=range(0)) for chunk in chunks], BLOCK_SIZE)
    backend.attention(q, kv, replace(windowed, window=1024), 0.1, None, card)
    for gate in (backend.gated_silu, backend.gated_gelu):
        gate(torch.empty(tokens, 2 * 14336, dtype=dtype), card)
    rows = torch.ones(16, 4096)
    for matrix in (round_matrix(rows, 4, 128), round_matrix(rows, 8, 48), round_to_fp8(rows, 128)):
        backend.linear(hidden, backend.pack_weight(matrix, None, dtype), card)
    run_experts(card, hidden)


def run_experts(card: Target, hidden: torch.Tensor) -> None:
    """4 of 32, as in gpt-oss-20b: plain, in MXFP4's groups, and in GPTQ's with act-order."""
    routing = backend.route(torch.zeros(len(hidden), 32), 4, True, torch.zeros(2, dtype=torch.int64))
    rows, plain = hidden.new_empty(4 * len(hidden), 4096), torch.ones(16, 4096)
    reordered = replace(round_matrix(plain, 4, 128), order=torch.arange(4096))
    for matrix, x in ((plain, hidden), (round_to_fp8(plain, 32), rows), (reordered, hidden)):
        experts = stack([backend.pack_weight(matrix, plain[:, 0], hidden.dtype)] * 32)
        backend.grouped_linear(x, experts, routing, by_token=x is hidden, target=card)
    backend.gated_clamped(rows, 1.702, 7.0, card)
    backend.mix_experts(rows, routing, hidden, card)


def compile_binaries(arch: int, setup: Setup) -> OfflineCard:
    card = OfflineCard(arch, wanted=setup.kernels)
    triton.runtime.driver.set_active(card)
    for step in STEPS:
        run_layer(card, setup, step)
    return card


def inspect_builds(arch: int, setup: Setup) -> Iterator[Build]:
    card = compile_binaries(arch, setup)
    for name, variants in card.binaries.items():
        binary = next(iter(variants.values()))
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(binary.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        figures = dict(re.findall(r"\b(REG|STACK|SHARED):(\d+)", usage))
        ptx = binary.asm["ptx"]
        yield Build(
            name,
            str(setup),
            arch,
            len(variants),
            int(figures["REG"]),
            int(figures["STACK"]),
            binary.metadata.shared,
            card.shared_bytes,
            getattr(binary.metadata, "tmem_size", None) or 0,
            next((family for family in ("tcgen05.mma", "wgmma", "mma.sync") if family in ptx), ""),
            bool(re.search(r"mma\S*\.(e[45]m[23]|kind::f8)", ptx)),
            "cp.async.cg" in ptx,
            sorted(set(re.findall(r"cvt\.\S*e[45]m[23]x2\S*", ptx))),
        )


def markdown(builds: list[Build]) -> str:
    archs = sorted({build.arch for build in builds})
    rows: dict[tuple[str, str], dict[int, str]] = {}
    for build in builds:
        cell = f"{build.registers} / {build.spill_bytes} / {build.shared_bytes / 1024:.0f}"
        rows.setdefault((build.kernel, build.setup), {})[build.arch] = cell
    lines = [["Kernel", "Queries/cache/head size", *(f"sm_{arch}" for arch in archs)], ["---"] * (len(archs) + 2)]
    lines += [[f"`{kernel}`", setup, *(cells[arch] for arch in archs)] for (kernel, setup), cells in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--matrix", choices=MATRICES, default="main")
    parser.add_argument("--arch", type=int, nargs="+", default=ARCHS, help="compute capabilities, such as 86 120")
    parser.add_argument("--format", choices=("markdown", "json"), default="markdown")
    arguments = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("the interpreter compiles nothing: unset TRITON_INTERPRET")
    builds: list[Build] = []
    for setup, arch in product(MATRICES[arguments.matrix], arguments.arch):
        print(f"Compiling {setup} for sm_{arch}", file=sys.stderr)
        builds += inspect_builds(arch, setup)
    print(json.dumps([asdict(build) for build in builds]) if arguments.format == "json" else markdown(builds))
    too_large = [build for build in builds if build.shared_bytes > build.shared_limit_bytes]
    for build in too_large:
        print(f"{build.kernel} ({build.setup}) needs more shared memory than sm_{build.arch} has", file=sys.stderr)
    return 1 if too_large else 0


if __name__ == "__main__":
    sys.exit(main())
