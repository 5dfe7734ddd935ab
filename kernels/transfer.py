"""Copies between the host and a device, as few and as small as they can be, and without waiting for the device."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

Index = tuple[np.ndarray | slice, ...]
_ALIGNMENT_BYTES = 16


def upload(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """Copy arrays to the device, all in one transfer."""
    return [torch.from_numpy(array) for array in arrays] if device.type == "cpu" else upload_packed(arrays, device)


def upload_packed(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    starts = [0, *accumulate(array.nbytes + -array.nbytes % _ALIGNMENT_BYTES for array in arrays)]
    staged = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
    places = [slice(start, start + array.nbytes) for start, array in zip(starts, arrays, strict=False)]
    memory, sent = staged.numpy(), []
    for place, array in zip(places, arrays, strict=True):
        memory[place].view(array.dtype)[:] = array.ravel()
    whole = staged.to(device, non_blocking=True)
    for place, array in zip(places, arrays, strict=True):
        sent.append(whole[place].view(getattr(torch, array.dtype.name)).view(array.shape))
    return sent


def copy_rows(target: Tensor, rows: Tensor, source: Tensor) -> None:
    """`target[rows] = source`, in the widest words that fit, since torch copies element by element."""
    word = next(t for t in (torch.int64, torch.uint8) if target[0].nbytes % t.itemsize == 0)
    target.flatten(1).view(word).index_copy_(0, rows, source.flatten(1).view(word))


class Mirror:
    """Integers that stay on a device from step to step, at one address unless they outgrow it."""

    def __init__(self, device: torch.device) -> None:
        self._host = np.zeros(0, np.int64)
        self._tensor = torch.zeros(0, dtype=torch.int64, device=device)

    def update(self, values: np.ndarray) -> Tensor:
        """A tensor that begins with these values. Only those that differ from the last ones are sent."""
        if len(values) > len(self._host):
            size = 4 * len(values) if self._tensor.is_cpu else max(4 * len(values), 2**18)  # moving it voids graphs
            self._host, self._tensor = np.zeros(size, np.int64), self._tensor.new_zeros(size)
        (changed,) = (values != self._host[: len(values)]).nonzero()
        if len(changed):
            self._tensor.index_copy_(0, *upload([changed, values[changed]], self._tensor.device))
            self._host[changed] = values[changed]
        return self._tensor


class HostLink:
    """Moves scattered rows of large host tensors, through pinned buffers and on a stream beside the computing one."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"
        self._streams: Any = torch.cuda if self._on_gpu else torch.cpu
        self._stream = torch.cuda.Stream(device) if self._on_gpu else self._streams.Stream()
        self._arriving: list[tuple[Tensor, Index, Tensor]] = []

    def fetch(self, tensors: Sequence[Tensor], rows: np.ndarray) -> list[Tensor]:
        """Those rows of each, on the device. The host gathers them while the device still works on the last ones."""
        self._settle()
        computing, queued, fetched = self._streams.current_stream(self._device), self._streams.Event(), []
        queued.record(computing)
        for tensor in tensors:
            staged = torch.empty((len(rows), *tensor.shape[1:]), dtype=tensor.dtype, pin_memory=self._on_gpu)
            torch.index_select(tensor, 0, torch.from_numpy(rows), out=staged)
            with self._streams.stream(self._stream):
                fetched.append(staged.to(self._device, non_blocking=True))
            if self._on_gpu:
                fetched[-1].record_stream(computing)
        computing.wait_stream(self._stream)
        queued.synchronize()  # keeps the host from running more than one fetch ahead
        return fetched

    def store(self, tensors: Sequence[Tensor], index: Index, values: Sequence[Tensor]) -> None:
        """`tensor[index] = value` for each pair. The next call finishes it, so this one need not wait."""
        self._settle()
        self._stream.wait_stream(self._streams.current_stream(self._device))
        with self._streams.stream(self._stream):
            for tensor, value in zip(tensors, values, strict=True):
                self._arriving.append((tensor, index, value.to("cpu", non_blocking=True)))
                if self._on_gpu:
                    value.record_stream(self._stream)

    def _settle(self) -> None:
        arriving, self._arriving = self._arriving, []
        if arriving and self._on_gpu:
            self._stream.synchronize()
        for tensor, index, value in arriving:
            tensor[index] = value
