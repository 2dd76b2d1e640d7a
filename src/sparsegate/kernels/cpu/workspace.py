"""The sizes of the blocks that work is cut into, and the scratch space in which each thread holds them."""

import threading

import numpy as np
import torch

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


def reserve(threads: int) -> torch.Tensor:
    """At least `threads` workspaces in a row, which belong to the calling Python thread."""
    if getattr(_local, "threads", 0) < threads:
        memory = np.zeros(threads * SIZE + 64, np.uint8)
        _local.spaces = torch.frombuffer(memory, dtype=torch.uint8, offset=-memory.ctypes.data % 64)
        _local.threads = threads
    return _local.spaces
