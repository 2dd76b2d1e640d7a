"""Tensors as the integers that a job carries."""

import torch
from torch import Tensor

from sparsegate.kernels.cpu.emit import BFLOAT16, FLOAT16, FLOAT32
from sparsegate.kernels.cpu.matrix import BY_ROW, CODES4, CODES8
from sparsegate.kernels.storage import address

FORMAT_OF = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
FORMAT_OF |= {torch.int8: CODES8, torch.uint8: CODES4}
_WORTH_THREADS = 1 << 16

Fields = tuple[int, ...]
"""Part of a job, flattened. Building the named tuples themselves would double the cost of a small call."""


def threads_for(work: int) -> int:
    """For so many multiply-adds, all or one: OpenMP ends and restarts threads when the size of a team changes."""
    return torch.get_num_threads() if work > _WORTH_THREADS else 1


def packed(tensor: Tensor, expert_stride: int = BY_ROW) -> Fields:
    """The `Matrix` of a contiguous tensor whose storage is known to be whole."""
    return tensor.data_ptr(), FORMAT_OF[tensor.dtype], tensor.shape[-1] * tensor.itemsize, 0, 0, expert_stride


def strided(matrix: Tensor, index: int = 0) -> Fields:
    """The `Matrix` of a caller's [R, N] whose rows are contiguous."""
    return address(matrix), FORMAT_OF[matrix.dtype], matrix.stride(0) * matrix.itemsize, index, 0, BY_ROW


def contiguous(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A caller's tensor, checked, or a copy of it."""
    if tensor._is_zerotensor() or tensor.is_neg():  # lazy forms, whose memory does not hold their values
        tensor = tensor.clone()
    address(tensor)
    return (tensor if dtype in (None, tensor.dtype) else tensor.to(dtype)).contiguous()
