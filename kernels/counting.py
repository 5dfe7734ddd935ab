"""Counts what a step asks of a device: launches, waits, and bytes from the host.

None of them depends on a tensor's values. So they are the same on torch's `meta` device, which computes nothing.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

WATCH: ContextVar["Watch | None"] = ContextVar("watch", default=None)
_COPIES = ("_to_copy", "copy_")
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
READS = ("_local_scalar_dense", "equal", "masked_select", "nonzero", "_unique2")  # the host needs their results


class Watch(TorchDispatchMode):
    """Sees this thread's torch operations, and the launches that go through `launch`. Views are not operations."""

    def __enter__(self) -> Self:
        self._token = WATCH.set(self)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        WATCH.reset(self._token)
        super().__exit__(*exception)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode, `reshape` and `to` arrive whole, and only their parts tell whether they copy.
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            super().__enter__()
            try:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            finally:
                super().__exit__(None, None, None)
        name = func.overloadpacket.__name__
        if func.is_view or name in ("_unsafe_view", *_ALLOCATIONS):
            return func(*args, **kwargs)
        return self.on_operation(name, func, args, kwargs)

    def on_operation(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def on_launch(self, func: Callable[..., object], args: tuple[Any, ...]) -> None:
        raise NotImplementedError


def launch(func: Callable[..., object], *args: Any) -> None:
    """Call what starts work on a device behind torch's back: a Triton kernel, or a graph."""
    if watch := WATCH.get():
        watch.on_launch(func, args)
    else:
        func(*args)


class Counter(Watch):
    """A torch operation counts as one launch, though a few make several. Values on `meta` read as 0."""

    def __init__(self) -> None:
        super().__init__()
        self.launches = self.syncs = self.uploaded_bytes = 0

    def on_launch(self, func: Callable[..., object], args: tuple[Any, ...]) -> None:
        self.launches += 1
        func(*args)

    def on_operation(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        source = args[name == "copy_"] if name in (*_COPIES, *READS) else None
        leaves_device = name in READS or (name == "_to_copy" and kwargs.get("device") == torch.device("cpu"))
        if source is not None and source.is_meta and leaves_device:
            result = func(*tree_map_only(Tensor, lambda t: torch.zeros_like(t, device="cpu"), args), **kwargs)
        else:
            result = func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)]
        if not any(tensor.numel() and not tensor.is_cpu for tensor in tensors):
            return result
        self.launches += 1
        if name in READS:
            self.syncs += 1
        elif source is not None and source.is_cpu != result.is_cpu:
            self.syncs += not (kwargs.get("non_blocking") or any(args[2:]))
            self.uploaded_bytes += source.nbytes * source.is_cpu
        return result
