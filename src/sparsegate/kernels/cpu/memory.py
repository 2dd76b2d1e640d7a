"""Large results, in recycled memory.

The system hands out fresh memory a zeroed page at a time, which can cost as much as the product that fills it, and
malloc gives large blocks back at once. So blocks whose tensors have died wait here for the next call.
"""

import math
import weakref

import numpy as np
import torch
from torch import Tensor

from sparsegate.kernels.cpu.runtime import tap

_SMALLEST = 1 << 20
_MOST_IDLE = 512 << 20

# Oldest first. Tensors die on any thread, at any moment, so every step on this is one atomic call.
_idle: dict[int, np.ndarray] = {}


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """As `torch.empty` on the CPU, except that a large tensor's storage cannot be resized."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST or tap.held is not None:  # a recording recycles its own
        return torch.empty(shape, dtype=dtype, device="cpu")
    step = 1 << size.bit_length() - 4  # sizes are rounded up by at most an eighth, so that near ones match
    block = _take(-(-size // step) * step + 64)
    lease = block[-block.ctypes.data % 64 :][:size]
    weakref.finalize(lease, _give_back, block).atexit = False
    return torch.empty(0, dtype=dtype, device="cpu").set_(torch.from_numpy(lease).untyped_storage(), 0, shape)


def _take(size: int) -> np.ndarray:
    for key, block in reversed(_idle.copy().items()):
        if len(block) == size and _idle.pop(key, None) is not None:
            return block
    return np.empty(size, np.uint8)  # NumPy asks for huge pages


def _give_back(block: np.ndarray) -> None:
    if len(block) > _MOST_IDLE:
        return
    _idle[id(block)] = block
    total = 0
    for key, other in reversed(_idle.copy().items()):
        total += len(other)
        if total > _MOST_IDLE:
            _idle.pop(key, None)
