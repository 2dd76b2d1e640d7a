"""The sizes of the blocks that work is cut into, and the scratch space in which each thread holds them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

TASK_ROWS = 396  # a multiple of the height of every tile
TASK_COLUMNS = 1024
"""The most that one task computes. Packing an operand is paid once per task, so larger tasks waste less."""

BLOCK_WORDS = 32768
"""The packed block of the right operand, which stays in the second-level cache beside the next one's source.

It must hold one tile's columns at the full depth: 32 by 1024 on AVX-512.
"""

DEEP_BLOCK, SHALLOW_BLOCK = 1024, 256
"""Its depth in words, where the operand's lines run along the sum and across it: either way, reads are long runs."""

RUN = 4096
"""The most numbers of one line that any innermost loop walks."""

QUEUE_LENGTH = 4096
"""How many pieces of memory one block can ask for ahead of time. More would not stay in the second-level cache."""

SUMS_STRIDE = 4 * (TASK_COLUMNS + 48)  # room for a whole tile past any column, and no power of two: sets would collide

# Byte offsets of the parts.
ZEROS = 0  # never written: stands in for lines past an operand's end
EDGE = ZEROS + 4 * RUN  # a zero-padded copy of the ragged end of up to 32 lines
QUEUE = EDGE + 32 * 128
RIGHT = QUEUE + 8 * QUEUE_LENGTH
LEFT = RIGHT + 4 * BLOCK_WORDS
SUMS = LEFT + 4 * (TASK_ROWS + 24) * DEEP_BLOCK
SIZE = SUMS + TASK_ROWS * SUMS_STRIDE

_local = threading.local()


def reserve(threads: int) -> int:
    """The address of `threads` workspaces in a row, which belong to the calling Python thread."""
    if getattr(_local, "threads", 0) < threads:
        _local.memory = np.zeros(threads * SIZE + 64, np.uint8)
        _local.threads, _local.address = threads, -(-_local.memory.ctypes.data // 64) * 64
    return _local.address


def owner(threads: int) -> object:
    """What keeps those workspaces alive, for recorded jobs to hold."""
    reserve(threads)
    return _local.memory


@contextmanager
def private() -> Iterator[None]:
    """Use fresh workspaces meanwhile, so that recorded jobs can run on any thread."""
    usual = dict(vars(_local))
    vars(_local).clear()
    try:
        yield
    finally:
        vars(_local).clear()
        vars(_local).update(usual)
