"""A product for each expert, cut into tasks that any thread may take.

A task is a block of one expert's result, so a hot expert still uses every core and no two tasks share a sum.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from sparsegate.kernels.cpu import workspace
from sparsegate.kernels.cpu.emit import Code
from sparsegate.kernels.cpu.lanes import I64, Int
from sparsegate.kernels.cpu.matrix import BY_ROW, Matrix, clear, convert, corner, plain, skip
from sparsegate.kernels.cpu.product import Product, are_few, multiply_few, multiply_many
from sparsegate.kernels.cpu.runtime import Kernel, Variant, ceil_div, claim, emitted, jit, read
from sparsegate.kernels.cpu.tiles import Sums
from sparsegate.kernels.cpu.workspace import SUMS, SUMS_STRIDE, TASK_COLUMNS, TASK_ROWS

STRIP = 64
"""Tasks begin at multiples of this many columns."""

_PACKING, _START = 16, 50_000  # in multiply-adds: moving one number, and starting a task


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
    bias: Matrix  # a line for each expert, with a stride of 0, or one for each row
    out: Matrix  # may be absent if there is an epilogue
    epilogue: int  # a kernel of (its job, sums, first row, rows, first column, columns), or 0
    epilogue_job: int


class Task(NamedTuple):
    expert: int
    experts_first: int  # the number of that expert's first task
    row: int
    rows: int
    column: int
    columns: int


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
def _estimate(job: Products, height: int, width: int) -> float:
    """The time of the job when cut into such tasks, in multiply-adds: their work, and the wait for the last one."""
    slices, tasks, total, longest = ceil_div(job.columns, width), 0, 0, 0
    for expert in range(job.experts):
        rows = _size(job, job.rows, expert)
        if rows:
            blocks = ceil_div(rows, height)
            rows, depth = ceil_div(rows, blocks), _size(job, job.first.depth, expert)
            each = job.parts * (depth + _PACKING) * (rows * width + _PACKING * (rows + width)) + _START
            tasks, total, longest = tasks + blocks * slices, total + blocks * slices * each, max(longest, each)
    if job.experts == 1:  # the tasks are equal, and go in rounds
        return (ceil_div(tasks, job.threads) + 0.1) * longest
    return max(total / job.threads, longest) + longest / 2


@jit
def _task_shape(job: Products) -> tuple[int, int]:
    """Halve the longer side of the tasks while that may pay. Large tasks pack less, and small ones share out better."""
    tallest = 1
    for expert in range(job.experts):
        tallest = max(tallest, _size(job, job.rows, expert))
    blocks, slices = ceil_div(tallest, TASK_ROWS), ceil_div(job.columns * job.parts, TASK_COLUMNS)
    best, least = (0, 0), math.inf
    while True:
        height = ceil_div(tallest, blocks)
        width = min(ceil_div(job.columns, slices * STRIP) * STRIP, job.columns)
        time = _estimate(job, height, width)
        if time < least:
            best, least = (height, width), time
        if job.threads == 1 or time > 1.1 * least or max(height, width) <= STRIP:
            return best
        if height >= width:
            blocks = _more(blocks, job.threads)
        else:
            slices *= 2


@jit
def _more(blocks: int, threads: int) -> int:
    """The next multiple of the threads, if that is near, and otherwise twice as many."""
    return 2 * blocks if blocks % threads == 0 else min(2 * blocks, ceil_div(blocks, threads) * threads)


@jit
def _find(job: Products, shape: tuple[int, int], number: int, earlier: Task) -> Task:
    """The task of that number, searching on from an `earlier` one. Past the last task, the expert is E."""
    height, width = shape
    slices, first = ceil_div(job.columns, width), earlier.experts_first
    for expert in range(earlier.expert, job.experts):
        rows = _size(job, job.rows, expert)
        blocks = ceil_div(rows, height)
        if number < first + blocks * slices:
            block, part = divmod(number - first, slices)
            tiles = ceil_div(rows, job.cpu.shape[1])
            row, stop = block * tiles // blocks * job.cpu.shape[1], (block + 1) * tiles // blocks * job.cpu.shape[1]
            return Task(expert, first, row, min(stop, rows) - row, part * width, min(width, job.columns - part * width))
        first += blocks * slices
    return Task(job.experts, first, 0, 0, 0, 0)


@jit
def _product(job: Products, task: Task, term: Term, part: int) -> Product:
    """One term of one part of a task. Where a task spans all columns, its parts are adjacent and count as one."""
    if task.expert == job.experts:
        return Product(term.left, term.right, 0, 0, 0)
    first_row = read(job.cpu, job.offsets, task.expert)
    return Product(
        corner(_of_expert(term.left, task.expert, first_row), task.row, 0),
        corner(_of_expert(term.right, task.expert, first_row), task.column + part * job.columns, 0),
        task.rows,
        task.columns * job.parts if task.columns == job.columns else task.columns,
        _size(job, term.depth, task.expert),
    )


@jit
def _run(job: Products, space: int, task: Task, upcoming: Task) -> None:
    cpu, first_row = job.cpu, read(job.cpu, job.offsets, task.expert)
    parts, width = (1, job.parts * task.columns) if task.columns == job.columns else (job.parts, task.columns)
    few = are_few(_size(job, job.rows, task.expert), job.first.left, job.first.right)
    direct = 0 if few or not job.out.address else width - width % cpu.shape[2]  # whole tiles store their own results
    for part in range(parts):
        column, sums = task.column + part * job.columns, plain(space + SUMS + part * width * 4, SUMS_STRIDE)
        out = skip(_of_expert(job.out, task.expert, first_row), task.row, column)
        if job.bias.address:
            convert(cpu, sums, skip(_of_expert(job.bias, task.expert, first_row), task.row, column), task.rows, width)
        elif few:
            clear(cpu, sums.address, SUMS_STRIDE, task.rows, width * 4)
        for number in range(job.terms):
            product = _product(job, task, job.second if number else job.first, part)
            if few:
                multiply_few(cpu, space, product, sums.address)
            else:
                after = _product(job, task if part + 1 < parts else upcoming, job.first, (part + 1) % parts)
                target = Sums(sums.address, number > 0 or job.bias.address != 0, job.epilogue != 0)
                multiply_many(cpu, space, product, after, target, out, direct if number + 1 == job.terms else 0)
        if job.out.address and direct < width:
            convert(cpu, skip(out, 0, direct), skip(sums, 0, direct), task.rows, width - direct)
    if job.epilogue:
        row = first_row + task.row
        _call_epilogue(cpu, job.epilogue_job, job.epilogue, space + SUMS, row, task.rows, task.column, task.columns)


@Kernel
def products(pointer: Sequence[Products]) -> None:
    job = pointer[0]
    space, shape = job.workspaces + claim(pointer, 1) * workspace.SIZE, _task_shape(job)
    task = Task(0, 0, 0, 0, 0, 0)
    while True:
        number = claim(pointer, 0)
        task = _find(job, shape, number, task)
        if task.expert == job.experts:
            return
        _run(job, space, task, _find(job, shape, number + job.threads, task))  # a guess, only for fetching ahead
