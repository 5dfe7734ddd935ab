"""Copies to a device, and their counting."""

import numpy as np
import torch

from longwatch.kernels.counting import Counter
from longwatch.kernels.layout import Chunk, build_layout
from longwatch.kernels.transfer import Mirror, upload_packed

CPU, META = torch.device("cpu"), torch.device("meta")


def test_arrays_of_any_type_and_shape_arrive_whole_and_aligned_in_one_copy():
    arrays = [np.array([True, False, True]), np.zeros((0, 4), np.int64), np.arange(6).reshape(2, 3).T, np.ones(5, "f4")]
    for array, tensor in zip(arrays, upload_packed(arrays, CPU), strict=True):
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
        assert tensor.data_ptr() % 16 == 0
    with Counter() as counter:
        upload_packed(arrays, META)
    assert (counter.launches, counter.syncs, counter.uploaded_bytes) == (1, 0, 16 + 48 + 32)


def test_a_mirror_follows_any_change_and_moves_only_to_grow():
    mirror, random = Mirror(CPU), np.random.default_rng(0)
    tensors = []
    for size in (10, 3, 40, 12, 41, 5):
        values = random.integers(0, 3, size)
        tensors.append(mirror.update(values))
        assert tensors[-1][:size].tolist() == values.tolist()
    assert [tensor is tensors[0] for tensor in tensors] == [True] * 4 + [False] * 2


def test_a_table_that_gains_a_block_uploads_that_entry_alone():
    mirror = Mirror(META)

    def uploaded_bytes(first_length):
        tables = [range(1, 1 + first_length), range(2000, 3000)]
        with Counter() as counter:
            build_layout([Chunk(range(7, 8), table, 1) for table in tables], 16, META, mirror=mirror)
        return counter.uploaded_bytes

    whole, same, grown = map(uploaded_bytes, (1000, 1000, 1001))
    assert whole > 2000 * 8 > 100 > same == grown - 32  # its place and its value, each padded to 16 bytes


def test_the_counter_sees_copies_and_waits_behind_any_name_and_no_views():
    with torch.inference_mode():
        x = torch.empty(4, 6, device=META)
        with Counter() as counter:
            x.T[1:].reshape(5, 2, 2).contiguous().flatten().to(torch.float32)  # only `contiguous` copies
            torch.ones(3).sum().item()  # on the host
            assert (counter.launches, counter.syncs) == (1, 0)
            assert x.tolist() == [[0] * 6] * 4 and not x[0, 0] and counter.syncs == 2
            x.to("cpu", non_blocking=True), x.copy_(torch.ones(4, 6), non_blocking=True), torch.ones(2).to(META)
    assert (counter.launches, counter.syncs, counter.uploaded_bytes) == (6, 3, 96 + 8)
