"""A matmul for each expert, cut into tasks that any thread may take.

A task is a block of one expert's result, so a hot expert still uses every core and no two tasks share a sum.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from sparsegate.kernels.cpu import workspace
from sparsegate.kernels.cpu.emit import Code
from sparsegate.kernels.cpu.lanes import I64, Int
from sparsegate.kernels.cpu.matmul import Matmul, are_few, multiply_few, multiply_many
from sparsegate.kernels.cpu.matrix import BY_ROW, Matrix, clear, convert, corner, plain, skip
from sparsegate.kernels.cpu.runtime import Kernel, Pointer, Variant, ceil_div, claim, emitted, jit, read
from sparsegate.kernels.cpu.tiles import Sums
from sparsegate.kernels.cpu.workspace import SUMS, SUMS_STRIDE, TASK_COLUMNS, TASK_ROWS

STRIP = 64
"""Tasks begin at multiples of this many columns."""

_PACKING, _START = 16, 50_000  # in multiply-adds: moving one number, and starting a task


class Term(NamedTuple):
    left: Matrix
    right: Matrix
    depth: int


class Buffers(NamedTuple):
    """The contiguous rows that an epilogue reads and writes. The forward pass uses `hidden` alone."""

    width: int = 0  # F
    format: int = 0  # of the next three
    hidden: Pointer = None  # [R, F]
    pre: Pointer = None  # [R, 2F or F]
    d_pre: Pointer = None
    weights: Pointer = None  # [R], fp32
    d_weights: Pointer = None  # [R, strips], fp32 zeros: a partial sum per strip, the same however tasks are cut


class GroupedMatmul(NamedTuple):
    """For each expert, `out [rows, parts * columns] = bias + the sum of left right'` over one or two terms."""

    next_task: int
    next_thread: int
    cpu: Variant
    threads: int
    workspaces: Pointer
    experts: int
    offsets: Pointer  # each expert's first row, and the count of live rows
    rows: int
    columns: int
    parts: int  # 2 keeps column c and column `columns + c`, a gate and its up, in one task
    terms: int
    first: Term
    second: Term
    bias: Matrix  # a line for each expert, with a stride of 0, or one for each row
    out: Matrix  # may be absent if there is an epilogue
    epilogue: int  # a kernel of (these arguments, sums, first row, rows, first column, columns), or 0
    buffers: Buffers


class Task(NamedTuple):
    expert: int
    experts_first: int  # the number of that expert's first task
    row: int
    rows: int
    column: int
    columns: int


@emitted
def _call_epilogue(code: Code, args: GroupedMatmul, sums: Int, row: Int, rows: Int, column: Int, width: Int) -> None:
    values = [code.builder.ptrtoint(code.arguments, I64), *(each.ir for each in (sums, row, rows, column, width))]
    code.builder.call(code.integer(args.epilogue).pointer(ir.FunctionType(ir.VoidType(), [I64] * len(values))), values)


@jit
def _size(args: GroupedMatmul, size: int, expert: int) -> int:
    return read(args.cpu, args.offsets, expert + 1) - read(args.cpu, args.offsets, expert) if size == BY_ROW else size


@jit
def _of_expert(matrix: Matrix, expert: int, first_row: int) -> Matrix:
    if matrix.expert_stride == BY_ROW:
        return skip(matrix, first_row, 0)
    return Matrix(matrix.address + expert * matrix.expert_stride, matrix.format, matrix.stride, 0, matrix.transposed, 0)


@jit
def _estimate(args: GroupedMatmul, height: int, width: int) -> float:
    """The time of the launch when cut into such tasks, in multiply-adds: their work, and the wait for the last one."""
    slices, tasks, total, longest = ceil_div(args.columns, width), 0, 0, 0
    for expert in range(args.experts):
        rows = _size(args, args.rows, expert)
        if rows:
            blocks = ceil_div(rows, height)
            rows, depth = ceil_div(rows, blocks), _size(args, args.first.depth, expert)
            each = args.parts * (depth + _PACKING) * (rows * width + _PACKING * (rows + width)) + _START
            tasks, total, longest = tasks + blocks * slices, total + blocks * slices * each, max(longest, each)
    if args.experts == 1:  # the tasks are equal, and go in rounds
        return (ceil_div(tasks, args.threads) + 0.1) * longest
    return max(total / args.threads, longest) + longest / 2


@jit
def _task_shape(args: GroupedMatmul) -> tuple[int, int]:
    """Halve the longer side of the tasks while that may pay. Large tasks pack less, and small ones share out better."""
    tallest = 1
    for expert in range(args.experts):
        tallest = max(tallest, _size(args, args.rows, expert))
    blocks, slices = ceil_div(tallest, TASK_ROWS), ceil_div(args.columns * args.parts, TASK_COLUMNS)
    best, least = (0, 0), math.inf
    while True:
        height = ceil_div(tallest, blocks)
        width = min(ceil_div(args.columns, slices * STRIP) * STRIP, args.columns)
        time = _estimate(args, height, width)
        if time < least:
            best, least = (height, width), time
        if args.threads == 1 or time > 1.1 * least or max(height, width) <= STRIP:
            return best
        if height >= width:
            blocks = _more(blocks, args.threads)
        else:
            slices *= 2


@jit
def _more(blocks: int, threads: int) -> int:
    """The next multiple of the threads, if that is near, and otherwise twice as many."""
    return 2 * blocks if blocks % threads == 0 else min(2 * blocks, ceil_div(blocks, threads) * threads)


@jit
def _find(args: GroupedMatmul, shape: tuple[int, int], number: int, earlier: Task) -> Task:
    """The task of that number, searching on from an `earlier` one. Past the last task, the expert is E."""
    height, width = shape
    slices, first = ceil_div(args.columns, width), earlier.experts_first
    for expert in range(earlier.expert, args.experts):
        rows = _size(args, args.rows, expert)
        blocks = ceil_div(rows, height)
        if number < first + blocks * slices:
            block, part = divmod(number - first, slices)
            tiles = ceil_div(rows, args.cpu.shape[1])
            row, stop = block * tiles // blocks * args.cpu.shape[1], (block + 1) * tiles // blocks * args.cpu.shape[1]
            return Task(
                expert, first, row, min(stop, rows) - row, part * width, min(width, args.columns - part * width)
            )
        first += blocks * slices
    return Task(args.experts, first, 0, 0, 0, 0)


@jit
def _matmul(args: GroupedMatmul, task: Task, term: Term, part: int) -> Matmul:
    """One term of one part of a task. Where a task spans all columns, its parts are adjacent and count as one."""
    if task.expert == args.experts:
        return Matmul(term.left, term.right, 0, 0, 0)
    first_row = read(args.cpu, args.offsets, task.expert)
    return Matmul(
        corner(_of_expert(term.left, task.expert, first_row), task.row, 0),
        corner(_of_expert(term.right, task.expert, first_row), task.column + part * args.columns, 0),
        task.rows,
        task.columns * args.parts if task.columns == args.columns else task.columns,
        _size(args, term.depth, task.expert),
    )


@jit
def _run(pointer: Sequence[GroupedMatmul], space: int, task: Task, upcoming: Task) -> None:
    args = pointer[0]
    cpu, first_row = args.cpu, read(args.cpu, args.offsets, task.expert)
    parts, width = (1, args.parts * task.columns) if task.columns == args.columns else (args.parts, task.columns)
    few = are_few(_size(args, args.rows, task.expert), args.first.left, args.first.right)
    direct = 0 if few or not args.out.address else width - width % cpu.shape[2]  # whole tiles store their own results
    for part in range(parts):
        column, sums = task.column + part * args.columns, plain(space + SUMS + part * width * 4, SUMS_STRIDE)
        out = skip(_of_expert(args.out, task.expert, first_row), task.row, column)
        if args.bias.address:
            convert(cpu, sums, skip(_of_expert(args.bias, task.expert, first_row), task.row, column), task.rows, width)
        elif few:
            clear(cpu, sums.address, SUMS_STRIDE, task.rows, width * 4)
        for number in range(args.terms):
            matmul = _matmul(args, task, args.second if number else args.first, part)
            if few:
                multiply_few(cpu, space, matmul, sums.address)
            else:
                after = _matmul(args, task if part + 1 < parts else upcoming, args.first, (part + 1) % parts)
                target = Sums(sums.address, number > 0 or args.bias.address != 0, args.epilogue != 0)
                multiply_many(cpu, space, matmul, after, target, out, direct if number + 1 == args.terms else 0)
        if args.out.address and direct < width:
            convert(cpu, skip(out, 0, direct), skip(sums, 0, direct), task.rows, width - direct)
    if args.epilogue:
        row = first_row + task.row
        _call_epilogue(cpu, pointer, space + SUMS, row, task.rows, task.column, task.columns)


@Kernel
def grouped_matmul(pointer: Sequence[GroupedMatmul]) -> None:
    args = pointer[0]
    space, shape = args.workspaces + claim(pointer, 1) * workspace.SIZE, _task_shape(args)
    task = Task(0, 0, 0, 0, 0, 0)
    while True:
        number = claim(pointer, 0)
        task = _find(args, shape, number, task)
        if task.expert == args.experts:
            return
        _run(pointer, space, task, _find(args, shape, number + args.threads, task))  # a guess, only for fetching ahead
