"""Tensors as kernels take them, and the launch. Inside a kernel, a field that holds a tensor is its pointer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from sparsegate.kernels.storage import address


class Matrix(NamedTuple):
    """Rows whose elements are adjacent."""

    start: Tensor
    stride: int
    width: int

    @staticmethod
    def of(tensor: Tensor) -> "Matrix":
        address(tensor)  # a read through a freed tensor would end the process's use of the GPU
        tensor = tensor if tensor.stride(1) == 1 else tensor.contiguous()
        return Matrix(tensor, tensor.stride(0), tensor.shape[1])


class Stack(NamedTuple):
    """A matrix [columns of the result, depth] for each expert, with any strides."""

    start: Tensor
    expert_stride: int
    column_stride: int
    depth_stride: int

    @staticmethod
    def of(tensor: Tensor) -> "Stack":
        address(tensor)
        return Stack(tensor, *tensor.stride())


class Saved(NamedTuple):
    """What going back through an activation reads, and where its tiles leave their shares."""

    gate: Matrix
    up: Matrix
    weights: Tensor
    shares: Matrix


def is_mappable(tensor: Tensor) -> bool:
    """Whether the copy engine can address a tensor."""
    shape, strides = tensor.shape, tensor.stride()
    nested = all(outer >= size * inner for outer, size, inner in zip(strides, shape[1:], strides[1:], strict=False))
    aligned = tensor.data_ptr() % 16 == 0 and all(stride * tensor.itemsize % 16 == 0 for stride in strides[:-1])
    return tensor.numel() > 0 and strides[-1] == 1 and nested and aligned


def tensor_map(tensor: Tensor, block: list[int]) -> TensorDescriptor | None:
    """A descriptor through which the copy engine moves blocks, with zeros past the edges; None if it cannot.

    It is made on the host. One made in the kernel needs Triton's allocator, which autograd's thread does not inherit.
    """
    return TensorDescriptor.from_tensor(tensor, block) if is_mappable(tensor) else None


def ragged_map(matrix: Tensor, block: list[int]) -> TensorDescriptor | None:
    """A `tensor_map` whose last row is given at each use, so that a block ends with its expert's rows.

    The copy engine writes 16 bytes at a time, so it would overrun a row that ends between two such steps.
    """
    is_whole = matrix.shape[1] * matrix.itemsize % 16 == 0
    return create_ragged_descriptor(matrix, block) if is_whole and is_mappable(matrix) else None


def precision(dtype: torch.dtype) -> str:
    """Triton would multiply fp32 in TF32 unasked. This follows torch's setting, whose default is true fp32."""
    return "tf32" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def launch(kernel: Any, programs: int, device: torch.device, *arguments: Any, **options: Any) -> None:
    """Run on the device's current stream. Grids have one axis, since the other two end at 65,535."""
    if programs:
        with torch.cuda.device(device.index if device.type == "cuda" else -1):  # Triton takes the current device
            kernel[(programs,)](*arguments, enable_fp_fusion=True, **options)
