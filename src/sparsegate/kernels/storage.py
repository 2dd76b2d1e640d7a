"""The last check before a kernel gets a raw pointer."""

from torch import Tensor


def _span(tensor: Tensor) -> int:
    """How many numbers lie from the tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def address(tensor: Tensor) -> int:
    """Where a caller's tensor begins. Offloading and sharding libraries leave tensors whose storage is gone."""
    size = tensor.nbytes if tensor.is_contiguous() else _span(tensor) * tensor.itemsize
    offset, start = tensor.storage_offset() * tensor.itemsize, tensor.data_ptr()
    if size and (start <= offset or offset + size > tensor.untyped_storage().nbytes()):
        raise ValueError(f"a tensor of shape {list(tensor.shape)} has had its storage freed; restore it first.")
    return start
