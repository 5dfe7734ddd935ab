"""Compile every kernel that the tests marked `gpu` would launch on a card that is not here. It takes some minutes.

    python scripts/compile_gpu_tests.py 90

The tests run without being judged, and some fail for want of values. Those of the engine run on `meta`, at a GPU's
sizes. In the others, each call of the back end compiles its kernels, and then gets its result from the reference.
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import pytest
import triton
from compile_kernels import OfflineCard
from gpu_rows import TESTS

from longwatch.kernels import ops, reference
from longwatch.kernels import triton as backend
from longwatch.kernels.counting import Counter
from longwatch.kernels.triton.target import Target

ON_META = ("test_triton_engine.py", "test_triton_graphs.py")
LAUNCHERS = ["add_rms_norm", "apply_sinks", "attention", "gated_clamped", "gated_gelu", "gated_silu", "grouped_linear"]
LAUNCHERS += ["linear", "mix_experts", "rms_norm", "rope", "score_key_blocks", "write_kv"]


@dataclass(frozen=True)
class TestedCard(OfflineCard):
    """Also a plugin of pytest's."""

    errors: list[str] = field(default_factory=list, compare=False)

    def dispatch(self, kernel: Any, grid: tuple[int], args: tuple[Any, ...], options: dict[str, int]) -> None:
        try:
            super().dispatch(kernel, grid, args, options)
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__:  # through the functions that the kernel calls
                cause = cause.__cause__
            self.errors.append(f"{kernel.__name__} in {os.environ['PYTEST_CURRENT_TEST']}: {str(cause)[-500:]}")

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        os.environ["TRITON_INTERPRET"] = "1"  # too late for Triton, but the tests then agree to use a CPU
        for item in (item for item in items if item.get_closest_marker("gpu")):
            item.own_markers = [mark for mark in item.own_markers if mark.name != "skipif"]
            stand_ins = {"device": "meta" if item.path.name in ON_META else "cpu", "backend": "triton"}
            item.callspec.params.update({name: stand_ins[name] for name in item.callspec.params.keys() & stand_ins})

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: Any) -> Iterator[None]:
        with Counter() if item.path.name in ON_META else nullcontext():  # which reads values on `meta` as 0
            return (yield)


def answered_by_reference(name: str) -> Callable[..., Any]:
    launcher = getattr(backend, name)

    def call(*arguments: Any, **options: Any) -> Any:
        arguments = tuple(argument for argument in arguments if not isinstance(argument, Target))
        options.pop("target", None)
        result = launcher(*arguments, **options)
        return result if arguments[0].is_meta else getattr(reference, name)(*arguments, **options)

    return call


def choose_keys(indexer: Any, q: Any, read: Any, layout: Any, *rest: Any, fused: Any = backend.choose_keys) -> Any:
    if q.is_meta:
        return fused(indexer, q, read, layout, *rest)
    fused(indexer, q, read, replace(layout, sparse_runs=[(starts, None) for starts, _ in layout.sparse_runs]), *rest)
    return ops.choose_keys(ops.load_backend("reference"), indexer, q, read, layout, *rest)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("arch", type=int, help="a compute capability: 90 is sm_90")
    card = TestedCard(parser.parse_args().arch)
    if triton.knobs.runtime.interpret:
        parser.error("the interpreter compiles nothing: unset TRITON_INTERPRET")
    triton.runtime.driver.set_active(card)
    for name, module in list(sys.modules.items()):
        if name.startswith(backend.__name__):
            vars(module)["target_of"] = lambda device: card
    vars(backend).update({name: answered_by_reference(name) for name in LAUNCHERS}, choose_keys=choose_keys)
    vars(backend).update(MAX_CAPTURED_ROWS=0, gated_linear=lambda x, weight, gate: gate(backend.linear(x, weight)))
    os.environ |= {"TRITON_INTERPRET": "0", "LONGWATCH_TEST_EXAMPLES": "1"}
    pytest.main([*TESTS, "-m", "gpu", "-q", "--tb=no", "-rN"], [card])

    binaries = [(name, binary) for name, variants in card.binaries.items() for binary in variants.values()]
    for name, binary in binaries:
        if binary.metadata.shared > card.shared_bytes or (getattr(binary.metadata, "tmem_size", None) or 0) > 512:
            card.errors.append(f"{name} needs more shared or tensor memory than the card has")
    print(*card.errors, f"sm_{card.arch}: {len(binaries)} binaries, {len(card.errors)} errors", sep="\n")
    return int(bool(card.errors) or not binaries)


if __name__ == "__main__":
    sys.exit(main())
