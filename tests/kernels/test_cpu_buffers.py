import torch

from longwatch.kernels import cpu
from longwatch.kernels.cpu.buffers import Buffers, empty


def test_memory_is_lent_again_only_once_its_last_view_is_gone():
    with Buffers().active():
        first = empty(8, 32)
        address, view = first.data_ptr(), first[2:, :5]
        del first
        second = empty(8, 32)
        assert second.data_ptr() != address
        del view
        third = empty(7, 2, 16)

    assert (third.data_ptr(), third.shape, third.dtype) == (address, (7, 2, 16), torch.float32)
    assert address % 64 == 0


def test_a_small_result_leaves_a_large_buffer_free_and_a_larger_one_does_not_fit():
    with Buffers().active():
        address = empty(1000).data_ptr()
        others = empty(10), empty(1001)
        assert address not in [other.data_ptr() for other in others]
        assert empty(1000).data_ptr() == address


def test_a_replay_reads_the_inputs_as_they_are_now_and_overwrites_the_result():
    gate_up = torch.ones(1, 2)
    result, graph = cpu.capture(lambda: cpu.gated_silu(gate_up), check=True)
    first = result.item()
    gate_up[0, 1] = 2
    assert graph.replay().keys() == {"other"} and result.item() == 2 * first
    assert cpu.capture(lambda: cpu.gated_silu(gate_up) + 1, check=True)[1] is None
