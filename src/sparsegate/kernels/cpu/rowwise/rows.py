"""What the row-wise kernels share: threads take runs of rows, and walk each row a vector at a time."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from sparsegate.kernels.cpu import isa
from sparsegate.kernels.cpu.emit import Code
from sparsegate.kernels.cpu.lanes import Int, Lanes
from sparsegate.kernels.cpu.matrix import Matrix
from sparsegate.kernels.cpu.runtime import Kernel
from sparsegate.kernels.cpu.tensors import threads_for
from sparsegate.kernels.quantization import Format

RUN_OF_ROWS = 32


def launch(kernel: Kernel, like: Tensor, weights: Format | None = None, /, **arguments: Any) -> None:
    """Launch a kernel whose arguments include `rows` and `width`, which are those of `like` [..., width]."""
    rows, width = like.shape[:-1].numel(), like.shape[-1]
    threads = threads_for(8 * rows * width) if rows > RUN_OF_ROWS else 1
    target = isa.with_weights(isa.widest(), weights) if weights else isa.widest()
    kernel.launch(target, threads, rows=rows, width=width, **arguments)


def claimed_rows(code: Code, args: Any) -> Iterator[Int]:
    for first in code.claims(args.rows, RUN_OF_ROWS):
        for row in code.range((args.rows - first).at_most(RUN_OF_ROWS)):
            yield first + row


def get(code: Code, matrix: Matrix, row: Int | int, column: Int, count: Int | None) -> Lanes:
    return code.load(column * code.size(matrix.format) + row * matrix.stride + matrix.address, matrix.format, count)


def put(code: Code, matrix: Matrix, row: Int, column: Int, count: Int | None, value: Lanes) -> None:
    code.store(column * code.size(matrix.format) + row * matrix.stride + matrix.address, value, matrix.format, count)
