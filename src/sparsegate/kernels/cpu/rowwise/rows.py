"""What the row-wise kernels share: threads take runs of rows, and walk each row a vector at a time."""

from collections.abc import Iterator
from typing import Any

from sparsegate.kernels.cpu import isa
from sparsegate.kernels.cpu.emit import Code
from sparsegate.kernels.cpu.lanes import Int, Lanes
from sparsegate.kernels.cpu.matrix import Matrix
from sparsegate.kernels.cpu.runtime import Kernel
from sparsegate.kernels.cpu.tensors import threads_for

RUN_OF_ROWS = 32


def launch(kernel: Kernel, rows: int, width: int, *fields: int) -> None:
    """Run a job that begins with `next_task`, `cpu`, `rows` and `width`."""
    threads = threads_for(8 * rows * width) if rows > RUN_OF_ROWS else 1
    kernel.run(isa.widest(), (0, 0, rows, width, *fields), threads)


def claimed_rows(code: Code, job: Any) -> Iterator[Int]:
    for first in code.claims(job.rows, RUN_OF_ROWS):
        for row in code.range((job.rows - first).at_most(RUN_OF_ROWS)):
            yield first + row


def get(code: Code, matrix: Matrix, row: Int | int, column: Int, count: Int | None) -> Lanes:
    return code.load(column * code.size(matrix.format) + row * matrix.stride + matrix.address, matrix.format, count)


def put(code: Code, matrix: Matrix, row: Int, column: Int, count: Int | None, value: Lanes) -> None:
    code.store(column * code.size(matrix.format) + row * matrix.stride + matrix.address, value, matrix.format, count)
