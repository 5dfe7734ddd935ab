"""The device that a kernel is launched for."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton

from longwatch.kernels import counting

# Shared memory that one program may use, in KiB. Cards that are not listed get the least of their generation.
_SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}
MAX_PROGRAMS = 2**31 - 1  # on a grid's first axis; the other two end at 65,535, so no kernel uses them


@dataclass(frozen=True)
class Target:
    arch: int  # compute capability: 90 is sm_90
    interpreted: bool = False  # Triton's interpreter stands in for the card

    @property
    def shared_bytes(self) -> int:
        return 1024 * _SHARED_KIB.get(self.arch, 99 if self.arch > 80 else 64)

    @property
    def native_fp8(self) -> bool:
        """The e4m3 type compiles from sm_89 on. The interpreter has it, but rounds wrongly."""
        return self.arch >= 89 and not self.interpreted

    @property
    def bf16_products(self) -> bool:
        """The interpreter's bf16 products are wrong, and a T4 has none."""
        return self.arch >= 80 and not self.interpreted

    def launch(self, kernel: Any, num_programs: int, *args: Any, **options: int) -> None:
        """Run a kernel whose first argument is a tensor, on that tensor's device."""
        assert num_programs <= MAX_PROGRAMS
        if num_programs:
            counting.launch(self.dispatch, kernel, (num_programs,), args, options | {"enable_fp_fusion": True})

    def dispatch(self, kernel: Any, grid: tuple[int], args: tuple[Any, ...], options: dict[str, int]) -> None:
        if not args[0].is_meta:  # there a launch is only counted
            with torch.cuda.device_of(args[0]):
                kernel[grid](*args, **options)


@cache
def target_of(device: torch.device) -> Target:
    if device.type == "meta":
        return Target(90)
    if triton.knobs.runtime.interpret:
        return Target(90, interpreted=True)
    if device.type != "cuda":
        raise ValueError(
            f"The triton back end needs a CUDA device, not {device}: "
            "choose the cpu back end, or set TRITON_INTERPRET=1 to run it in Triton's slow interpreter."
        )
    major, minor = torch.cuda.get_device_capability(device)
    return Target(10 * major + minor)


def _mend_old_interpreter() -> None:
    """Triton 3.6 makes a loop's bound with int() of an array, which NumPy refuses from 2.4 on. GPU hosts have both."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


if triton.knobs.runtime.interpret and triton.__version__.startswith("3.6."):
    _mend_old_interpreter()
