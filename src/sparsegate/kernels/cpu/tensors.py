"""Tensors as the operands that a launch carries."""

import torch
from torch import Tensor

from sparsegate import torch_internals
from sparsegate.kernels.cpu.emit import BFLOAT16, FLOAT16, FLOAT32
from sparsegate.kernels.cpu.matrix import BY_ROW, Matrix
from sparsegate.kernels.storage import address

FORMAT_OF = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
_WORTH_THREADS = 1 << 16


def threads_for(work: int) -> int:
    """For so many multiply-adds, all or one: OpenMP ends and restarts threads when the size of a team changes."""
    return torch.get_num_threads() if work > _WORTH_THREADS else 1


def packed(tensor: Tensor, expert_stride: int = BY_ROW) -> Matrix:
    """The rows of a contiguous tensor whose storage is known to be whole."""
    return Matrix(tensor, FORMAT_OF[tensor.dtype], tensor.shape[-1] * tensor.itemsize, None, 0, expert_stride)


def strided(matrix: Tensor, order: Tensor | None = None, transposed: bool = False) -> Matrix:
    """A caller's [R, N], in place if its rows are contiguous."""
    if matrix.stride(1) != 1 or torch_internals.is_lazy(matrix):
        matrix = contiguous(matrix)
    address(matrix)
    format = 0 if matrix.dtype == torch.uint8 else FORMAT_OF[matrix.dtype]  # a kernel for blocks knows their format
    return Matrix(matrix, format, matrix.stride(0) * matrix.itemsize, order, transposed, BY_ROW)


def by_row(tensor: Tensor, width: int) -> Matrix:
    """A caller's numbers in rows of `width`, in place if they are some of the columns of a wider tensor."""
    if tensor.is_contiguous():  # a view would cost a graph's capture as much as the launch
        return Matrix(contiguous(tensor), FORMAT_OF[tensor.dtype], width * tensor.itemsize, None, 0, BY_ROW)
    return strided(tensor.reshape(-1, width))


def contiguous(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A caller's tensor, checked, or a copy of it."""
    if torch_internals.is_lazy(tensor):
        tensor = tensor.clone()
    address(tensor)
    tensor = tensor if dtype is None or dtype == tensor.dtype else tensor.to(dtype)
    return tensor if tensor.is_contiguous() else tensor.contiguous()
