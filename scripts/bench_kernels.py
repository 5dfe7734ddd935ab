"""Run the kernel benchmarks without asv, and print them as Markdown, with the targets on a GPU.

PYTHONPATH=src python scripts/bench_kernels.py
"""

import argparse
import statistics
import sys
from collections.abc import Iterable, Sequence
from importlib import import_module

import torch

from longwatch.benchmarks.profile import ProfileCell, load_profile
from longwatch.benchmarks.suite import Bench, SettingsError, Unsupported, WrongOutput
from longwatch.benchmarks.workloads import kernel_attention
from longwatch.kernels.ops import default_backend

MEASURES = {"kernel_prefill": kernel_attention.measure_prefill, "kernel_decode": kernel_attention.measure_decode}
ONE_SAMPLE_FROM = 2**19  # a prefill this long takes many seconds, and is steady

Row = dict[str, float]  # a cell's numeric parameters and the medians of its metrics


def measure(cell: ProfileCell, num_samples: int) -> Row:
    if cell.suite.name == "kernel_prefill" and cell.params["context_length"] >= ONE_SAMPLE_FROM:
        num_samples = 1
    readings = MEASURES[cell.suite.name](cell.params, Bench(num_samples))
    return {**cell.params, **{name: statistics.median(reading.samples) for name, reading in readings.items()}}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *rows)) + "\n"


def milliseconds(time_s: float) -> str:
    return f"{1e3 * time_s:.3g}" if time_s < 0.1 else f"{1e3 * time_s:,.0f}"


def prefill_table(rows: list[Row]) -> str:
    header = ("Prefill tokens", "torch, ms", "Dense, ms", "TFLOP/s", "Against torch", "Sparse, ms", "Against dense")
    lines = (
        (
            f"{row['context_length']:,}",
            milliseconds(row["torch_time"]),
            milliseconds(row["dense_time"]),
            f"{row['dense_flop_rate'] / 1e12:.3g}",
            f"{row['torch_time'] / row['dense_time']:.2f}×",
            milliseconds(row["sparse_time"]),
            f"{row['dense_time'] / row['sparse_time']:.2f}×",
            f"{row['density']:.2f}",
        )
        for row in rows
    )
    return table((*header, "Density"), lines)


def decode_table(rows: list[Row], memory_bytes_per_s: float) -> str:
    lines = (
        (
            f"{row['context_length']:,} × {row['batch_size']}",
            milliseconds(row["torch_time"]),
            milliseconds(row["time"]),
            f"{row['byte_rate'] / 1e9:,.1f}",
            f"{row['byte_rate'] / memory_bytes_per_s:.0%}",
        )
        for row in rows
    )
    return table(("Decode tokens × batch", "torch, ms", "Ours, ms", "GB/s", "Of memory bandwidth"), lines)


def target_table(prefill: list[Row], decode: list[Row], memory_bytes_per_s: float, lead: float | None = None) -> str:
    """`lead` is the whole engine's over transformers, which `gpu_check.py` measures."""
    over_torch = {
        (kind, row["context_length"]): row["torch_time"] / row[f"{kind}_time"]
        for row in prefill
        for kind in ("dense", "sparse")
    }
    worst = min((row["dense_time"] / row["sparse_time"] for row in prefill), default=None)
    shares = {(row["context_length"], row["batch_size"]): row["byte_rate"] / memory_bytes_per_s for row in decode}
    targets = (
        ("Dense prefill at 32K, against torch", 0.7, over_torch.get(("dense", 2**15))),
        ("Sparse prefill at its worst length, against our dense", 0.9, worst),
        ("Sparse prefill at 32K, against torch", 4.0, over_torch.get(("sparse", 2**15))),
        ("Sparse prefill at 128K, against torch", 12.0, over_torch.get(("sparse", 2**17))),
        ("Decode at 32K × 16, share of memory bandwidth", 0.7, shares.get((2**15, 16))),
        ("One sequence's decode, against transformers", 2.0, lead),
    )
    lines = (
        (case, f"{target}", "not run" if value is None else f"{value:.2f}, {'met' if value >= target else 'missed'}")
        for case, target, value in targets
    )
    return table(("Case", "Target on an H100", "Here"), lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--profile", default="kernels", help="a profile's name or path; only its kernel cells run")
    try:
        profile = load_profile(parser.parse_args().profile)
    except SettingsError as error:
        parser.exit(2, f"{error}\n")
    cells = [cell for cell in profile.cells if cell.suite.name in MEASURES]
    caches = {cell.params["kv_cache_dtype"] for cell in cells}
    if len(caches) != 1:
        parser.exit(2, "The profile needs [[kernel_prefill]] or [[kernel_decode]] tables, all of one kv_cache_dtype.\n")

    rows: dict[str, list[Row]] = {name: [] for name in MEASURES}
    failed = False
    for cell in cells:
        print(f"{cell.suite.name}({cell.label})", file=sys.stderr)
        try:
            rows[cell.suite.name].append(measure(cell, profile.num_samples))
        except (Unsupported, torch.OutOfMemoryError) as error:
            print(f"  skipped: {error}", file=sys.stderr)
        except WrongOutput as error:
            print(f"  FAILED: {error}", file=sys.stderr)
            failed = True

    shapes = kernel_attention.present_shapes(cache := caches.pop())
    on_gpu = shapes.device.type == "cuda"
    bandwidth = kernel_attention.memory_bytes_per_s(shapes.device)
    hardware = f"{torch.get_num_threads()} CPU threads"
    if on_gpu:
        hardware = f"{torch.cuda.get_device_name()}, Triton {import_module('triton').__version__}"
    print(
        f"{hardware}, torch {torch.__version__}, the {default_backend(shapes.device)} back end. Queries: "
        f"{str(shapes.dtype).removeprefix('torch.')}. Cache: {cache}. Memory: {bandwidth / 1e9:,.1f} GB/s, measured.\n"
    )
    print(prefill_table(rows["kernel_prefill"]))
    print(decode_table(rows["kernel_decode"], bandwidth))
    if on_gpu:
        print(target_table(rows["kernel_prefill"], rows["kernel_decode"], bandwidth))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
