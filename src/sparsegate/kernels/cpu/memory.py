"""Large results, in recycled memory.

The system hands out fresh memory a zeroed page at a time, which can cost as much as the matmul that fills it, and
malloc gives large blocks back at once. So blocks whose tensors have died wait here for the next call.
"""

import math
import mmap
import sys
import weakref

import numpy as np
import torch
from torch import Tensor

from sparsegate.kernels.cpu.runtime import capturing

_CPU = torch.device("cpu")  # quicker than its name
_SMALLEST, _LARGE = 1 << 20, 1 << 26
_MOST_IDLE = {False: 512 << 20, True: 4 << 30}
"""For small blocks and for large ones. The system may take back the pages of a large one whenever it runs short."""

_MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", None)
# A Python that was built against old headers lacks this name, though Linux has had it since 4.5.
_MADV_FREE = getattr(mmap, "MADV_FREE", 8 if sys.platform == "linux" else None)

# Oldest first. Tensors die on any thread, at any moment, so every step on this is one atomic call.
_idle: dict[int, mmap.mmap] = {}

# glibc keeps free memory in proportion to the largest block of up to 32 MiB that it has seen freed (mallopt(3)). It
# never sees ours, so without this it would return torch's temporaries to the system after every operation.
np.empty(31 << 20, np.uint8)


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """As `torch.empty` on the CPU, except that a large tensor's storage cannot be resized."""
    return capturing.graph.empty(shape, dtype) if capturing.graph else recycled(shape, dtype)


def recycled(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`empty`, whether or not a graph is being captured."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST:
        return torch.empty(shape, dtype=dtype, device=_CPU)
    step = 1 << size.bit_length() - 4  # sizes are rounded up by at most an eighth, so that near ones match
    block = _take(-(-size // step) * step)
    lease = np.frombuffer(block, np.uint8, size)
    weakref.finalize(lease, _give_back, block).atexit = False
    storage = torch.from_numpy(lease).untyped_storage()
    # Autograd would not let its user change a view in place.
    return torch.empty(0, dtype=dtype, device=_CPU).set_(storage, 0, shape, ())


def _take(size: int) -> mmap.mmap:
    for key, block in reversed(_idle.copy().items()):
        if len(block) == size and _idle.pop(key, None) is not None:
            return block
    try:
        block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError:
        raise MemoryError(
            f"the system refused {size:,} bytes; use fewer tokens at a time, or a smaller model."
        ) from None
    _advise(block, _MADV_HUGEPAGE)
    return block


def _give_back(block: mmap.mmap) -> None:
    large = len(block) >= _LARGE
    if len(block) > _MOST_IDLE[large] or (large and not _advise(block, _MADV_FREE)):
        return
    _idle[id(block)] = block
    total = 0
    for key, other in reversed(_idle.copy().items()):
        if (len(other) >= _LARGE) == large and (total := total + len(other)) > _MOST_IDLE[large]:
            _idle.pop(key, None)


def _advise(block: mmap.mmap, advice: int | None) -> bool:
    """Not every system knows every advice."""
    if advice is None:
        return False
    try:
        block.madvise(advice)
    except OSError:
        return False
    return True
