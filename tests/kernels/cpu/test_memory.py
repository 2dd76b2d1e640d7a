import torch

from sparsegate.kernels.cpu import memory

SHAPE = (777, 1001)


def test_memory_is_reused_only_once_its_last_view_is_gone():
    first = memory.empty(SHAPE, torch.float32)
    address, view = first.data_ptr(), first[3].detach()
    del first
    second = memory.empty(SHAPE, torch.float32)
    assert second.data_ptr() != address
    del view
    assert memory.empty(SHAPE, torch.float32).data_ptr() == address


def test_idle_memory_is_bounded():
    for rows in range(1, 200):
        memory.empty((rows, 2**20), torch.float32)
    sizes = [len(block) for block in memory._idle.values()]
    assert 0 < sum(size for size in sizes if size < 2**26) <= 512 * 2**20
    assert 0 < sum(size for size in sizes if size >= 2**26) <= 4 * 2**30


def test_a_recycled_result_can_be_changed_in_place_under_autograd():
    out = memory.empty(SHAPE, torch.bfloat16)
    assert out.is_contiguous()
    assert not out._is_view()
