"""From tokens to rows and back: sorting the (token, expert) pairs, and summing each token's rows."""

from collections.abc import Sequence
from typing import NamedTuple

from sparsegate.kernels.cpu import workspace
from sparsegate.kernels.cpu.emit import Code, Variable
from sparsegate.kernels.cpu.lanes import Int
from sparsegate.kernels.cpu.matrix import Matrix, clear, convert, plain, skip
from sparsegate.kernels.cpu.runtime import Kernel, Variant, claim, emitted, read, write
from sparsegate.kernels.cpu.workspace import RUN, SUMS


class Sort(NamedTuple):
    cpu: Variant
    tokens: int
    choices: int
    experts: int
    rows: int
    # The addresses of int64 tables:
    expert_ids: int  # [T, K]
    offsets: int  # [E + 2]
    row_of_pair: int  # [T, K]
    pair_of_row: int  # [R]
    token_of_row: int  # [R]
    fault: int  # [1], set if an id is bad or the rows are too few


@Kernel
def sort(pointer: Sequence[Sort]) -> None:
    """A stable counting sort, on one thread. Each id is read once, so no other thread can change one once checked."""
    job = pointer[0]
    cpu, cursors = job.cpu, job.offsets + 8
    clear(cpu, job.offsets, 0, 1, 8 * (job.experts + 2))
    for pair in range(job.tokens * job.choices):
        expert = read(cpu, job.expert_ids, pair)
        if not 0 <= expert <= job.experts:
            write(cpu, job.fault, 0, 1)
            return
        write(cpu, job.row_of_pair, pair, expert)
        write(cpu, cursors, expert, read(cpu, cursors, expert) + 1)
    live = 0
    for expert in range(job.experts):
        count = read(cpu, cursors, expert)
        write(cpu, cursors, expert, live)  # it ends at the next expert's first row
        live += count
    if live > job.rows:
        write(cpu, job.fault, 0, 1)
        return
    for token in range(job.tokens):
        for pair in range(token * job.choices, (token + 1) * job.choices):
            expert, row = read(cpu, job.row_of_pair, pair), job.rows
            if expert < job.experts:
                row = read(cpu, cursors, expert)
                write(cpu, cursors, expert, row + 1)
                write(cpu, job.pair_of_row, row, pair)
                write(cpu, job.token_of_row, row, token)
            write(cpu, job.row_of_pair, pair, row)
    clear(cpu, job.pair_of_row + 8 * live, 0, 1, 8 * (job.rows - live))


class Combine(NamedTuple):
    next_task: int
    next_thread: int
    cpu: Variant
    workspaces: int
    tokens: int
    choices: int
    rows: int
    columns: int
    row_of_pair: int
    weights: int  # the address of fp32 [T, K], or 0
    source: Matrix
    out: Matrix


_TASK_TOKENS = 16


@emitted
def _add_row(code: Code, sums: Int, source: Matrix, length: Int, weights: Int, pair: Int, ahead: Int) -> None:
    scale = Variable(code.zeros.splat(1))
    with code.when(weights):
        scale.value = code.broadcast(weights + pair * 4)
    for column, count in code.vectors(length):
        offset, target = column * code.size(source.format), sums + column * 4
        code.prefetch(ahead + offset)
        code.store(target, code.load(target) + scale.value * code.load(offset + source.address, source.format, count))


@Kernel
def combine(pointer: Sequence[Combine]) -> None:
    job = pointer[0]
    cpu, pairs = job.cpu, job.tokens * job.choices
    sums = plain(job.workspaces + claim(pointer, 1) * workspace.SIZE + SUMS, 0)
    while True:
        first = claim(pointer, 0) * _TASK_TOKENS
        if first >= job.tokens:
            return
        for column in range(0, job.columns, RUN):
            length = min(RUN, job.columns - column)
            for token in range(first, min(first + _TASK_TOKENS, job.tokens)):
                clear(cpu, sums.address, 0, 1, 4 * length)
                for pair in range(token * job.choices, (token + 1) * job.choices):
                    row = read(cpu, job.row_of_pair, pair)
                    if row < job.rows:
                        ahead = skip(job.source, read(cpu, job.row_of_pair, min(pair + 2, pairs - 1)), column).address
                        _add_row(cpu, sums.address, skip(job.source, row, column), length, job.weights, pair, ahead)
                convert(cpu, skip(job.out, token, column), sums, 1, length)
