"""A product for each expert, cut into tasks that any thread may take.

A task is a block of one expert's result, so a hot expert still uses every core and no two tasks share a sum.
"""

from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from sparsegate.kernels.cpu import workspace
from sparsegate.kernels.cpu.emit import Code, emitted
from sparsegate.kernels.cpu.lanes import I64, Int
from sparsegate.kernels.cpu.matrix import BY_ROW, Matrix, clear, convert, corner, plain, skip
from sparsegate.kernels.cpu.product import are_few, multiply_few, multiply_many
from sparsegate.kernels.cpu.runtime import Kernel, Variant, ceil_div, claim, jit, read
from sparsegate.kernels.cpu.workspace import SUMS, SUMS_STRIDE, TASK_COLUMNS, TASK_ROWS

STRIP = 64
"""Tasks begin at multiples of this many columns."""


class Term(NamedTuple):
    left: Matrix
    right: Matrix
    depth: int


class Products(NamedTuple):
    """For each expert, `out [rows, parts * columns] = bias + the sum of left right'` over one or two terms."""

    next_task: int
    next_thread: int
    cpu: Variant
    threads: int
    workspaces: int
    experts: int
    offsets: int  # the address of each expert's first row, and of the count of live rows
    rows: int
    columns: int
    parts: int  # 2 keeps column c and column `columns + c`, a gate and its up, in one task
    terms: int
    first: Term
    second: Term
    bias: Matrix
    out: Matrix  # may be absent if there is an epilogue
    epilogue: int  # a kernel of (its job, sums, first row, rows, first column, columns), or 0
    epilogue_job: int


@emitted
def _call_epilogue(code: Code, job: Int, kernel: Int, sums: Int, row: Int, rows: Int, column: Int, width: Int) -> None:
    values = [each.ir for each in (job, sums, row, rows, column, width)]
    code.builder.call(kernel.pointer(ir.FunctionType(ir.VoidType(), [I64] * len(values))), values)


@jit
def _size(job: Products, size: int, expert: int) -> int:
    return read(job.cpu, job.offsets, expert + 1) - read(job.cpu, job.offsets, expert) if size == BY_ROW else size


@jit
def _of_expert(matrix: Matrix, expert: int, first_row: int) -> Matrix:
    if matrix.expert_stride == BY_ROW:
        return skip(matrix, first_row, 0)
    return Matrix(matrix.address + expert * matrix.expert_stride, matrix.format, matrix.stride, 0, matrix.transposed, 0)


@jit
def _task_shape(job: Products) -> tuple[int, int]:
    """The largest tasks of which there are enough to keep every thread busy to the end."""
    height, width = TASK_ROWS, min(TASK_COLUMNS // job.parts, job.columns)
    while True:
        slices = ceil_div(job.columns, width)
        width = ceil_div(job.columns, slices * STRIP) * STRIP
        blocks = tallest = 0
        for expert in range(job.experts):
            rows = _size(job, job.rows, expert)
            blocks, tallest = blocks + ceil_div(rows, height), max(tallest, min(rows, height))
        tasks = blocks * slices
        least = 128 if tasks >= 2 * job.threads else STRIP  # below 128, packing costs more than a ragged end
        if job.threads == 1 or tasks >= 12 * job.threads or max(tallest, width) < 1.5 * least:
            return height, width
        if tallest > width:
            height //= 2
        else:
            width = ceil_div(width, 2 * STRIP) * STRIP


@jit
def _run_task(job: Products, space: int, expert: int, row: int, rows: int, column: int, columns: int) -> None:
    cpu, first_row = job.cpu, read(job.cpu, job.offsets, expert)
    parts, width = (1, job.parts * columns) if columns == job.columns else (job.parts, columns)
    few = are_few(_size(job, job.rows, expert), job.first.left, job.first.right)
    for part in range(parts):
        start, sums = column + part * job.columns, plain(space + SUMS + part * width * 4, SUMS_STRIDE)
        out = skip(_of_expert(job.out, expert, first_row), row, start)
        if job.bias.address:
            convert(cpu, sums, skip(_of_expert(job.bias, expert, 0), 0, start), rows, width)
        elif few:
            clear(cpu, sums.address, SUMS_STRIDE, rows, width * 4)
        direct = 0
        for number in range(job.terms):
            term = job.second if number else job.first
            left = corner(_of_expert(term.left, expert, first_row), row, 0)
            right = corner(_of_expert(term.right, expert, first_row), start, 0)
            depth = _size(job, term.depth, expert)
            if few:
                multiply_few(cpu, space, left, right, rows, width, depth, sums.address)
                continue
            if number == job.terms - 1 and not job.epilogue:
                direct = width - width % cpu.shape[2]
            resume = number > 0 or job.bias.address != 0
            multiply_many(cpu, space, left, right, rows, width, depth, sums.address, resume, out, direct)
        if job.out.address and direct < width:
            convert(cpu, skip(out, 0, direct), skip(sums, 0, direct), rows, width - direct)
    if job.epilogue:
        _call_epilogue(cpu, job.epilogue_job, job.epilogue, space + SUMS, first_row + row, rows, column, columns)


@Kernel
def products(pointer: Sequence[Products]) -> None:
    job = pointer[0]
    space = job.workspaces + claim(pointer, 1) * workspace.SIZE
    height, width = _task_shape(job)
    slices, tile_rows = ceil_div(job.columns, width), job.cpu.shape[1]
    task = claim(pointer, 0)
    first_task = 0
    for expert in range(job.experts):
        rows = _size(job, job.rows, expert)
        blocks = ceil_div(rows, height)
        while task < first_task + blocks * slices:
            block, part = divmod(task - first_task, slices)
            even = ceil_div(rows, blocks * tile_rows) * tile_rows
            row, column = block * even, part * width
            if row < rows:
                _run_task(job, space, expert, row, min(even, rows - row), column, min(width, job.columns - column))
            task = claim(pointer, 0)
        first_task += blocks * slices
