"""From tokens to rows and back: sorting the (token, expert) pairs, and summing each token's rows."""

from collections.abc import Sequence
from typing import NamedTuple

from sparsegate.kernels.cpu import workspace
from sparsegate.kernels.cpu.emit import Code, Variable
from sparsegate.kernels.cpu.lanes import Int
from sparsegate.kernels.cpu.matrix import Matrix, clear, convert, plain, skip
from sparsegate.kernels.cpu.runtime import Kernel, Pointer, Variant, claim, emitted, read, write
from sparsegate.kernels.cpu.workspace import RUN, SUMS


class Sort(NamedTuple):
    cpu: Variant
    tokens: int
    choices: int
    experts: int
    rows: int
    # Tables of int64:
    expert_ids: Pointer  # [T, K]
    offsets: Pointer  # [E + 2]
    row_of_pair: Pointer  # [T, K]
    pair_of_row: Pointer  # [R]
    token_of_row: Pointer  # [R]
    fault: Pointer  # [1], set if an id is bad or the rows are too few


@Kernel
def sort(pointer: Sequence[Sort]) -> None:
    """A stable counting sort, on one thread. Each id is read once, so no other thread can change one once checked."""
    args = pointer[0]
    cpu, cursors = args.cpu, args.offsets + 8
    clear(cpu, args.offsets, 0, 1, 8 * (args.experts + 2))
    for pair in range(args.tokens * args.choices):
        expert = read(cpu, args.expert_ids, pair)
        if not 0 <= expert <= args.experts:
            write(cpu, args.fault, 0, 1)
            return
        write(cpu, args.row_of_pair, pair, expert)
        write(cpu, cursors, expert, read(cpu, cursors, expert) + 1)
    live = 0
    for expert in range(args.experts):
        count = read(cpu, cursors, expert)
        write(cpu, cursors, expert, live)  # it ends at the next expert's first row
        live += count
    if live > args.rows:
        write(cpu, args.fault, 0, 1)
        return
    for token in range(args.tokens):
        for pair in range(token * args.choices, (token + 1) * args.choices):
            expert, row = read(cpu, args.row_of_pair, pair), args.rows
            if expert < args.experts:
                row = read(cpu, cursors, expert)
                write(cpu, cursors, expert, row + 1)
                write(cpu, args.pair_of_row, row, pair)
                write(cpu, args.token_of_row, row, token)
            write(cpu, args.row_of_pair, pair, row)
    clear(cpu, args.pair_of_row + 8 * live, 0, 1, 8 * (args.rows - live))


class Combine(NamedTuple):
    next_task: int
    next_thread: int
    cpu: Variant
    workspaces: Pointer
    tokens: int
    choices: int
    rows: int
    columns: int
    row_of_pair: Pointer
    weights: Matrix  # [T, K], or absent
    source: Matrix
    out: Matrix


_TASK_TOKENS = 16


@emitted
def _add_row(code: Code, sums: Int, source: Matrix, length: Int, weight: Matrix, ahead: Int) -> None:
    scale = Variable(code.zeros.splat(1))
    with code.when(weight.address):
        scale.value = code.load_number(weight.address, weight.format)
    for column, count in code.vectors(length):
        offset, target = column * code.size(source.format), sums + column * 4
        code.prefetch(ahead + offset)
        code.store(target, code.load(target) + scale.value * code.load(offset + source.address, source.format, count))


@Kernel
def combine(pointer: Sequence[Combine]) -> None:
    args = pointer[0]
    cpu, pairs = args.cpu, args.tokens * args.choices
    sums = plain(args.workspaces + claim(pointer, 1) * workspace.SIZE + SUMS, 0)
    while True:
        first = claim(pointer, 0) * _TASK_TOKENS
        if first >= args.tokens:
            return
        for column in range(0, args.columns, RUN):
            length = min(RUN, args.columns - column)
            for token in range(first, min(first + _TASK_TOKENS, args.tokens)):
                clear(cpu, sums.address, 0, 1, 4 * length)
                for pair in range(token * args.choices, (token + 1) * args.choices):
                    row = read(cpu, args.row_of_pair, pair)
                    if row < args.rows:
                        ahead = skip(args.source, read(cpu, args.row_of_pair, min(pair + 2, pairs - 1)), column).address
                        weight = (
                            skip(args.weights, token, pair % args.choices) if args.weights.address else args.weights
                        )
                        _add_row(cpu, sums.address, skip(args.source, row, column), length, weight, ahead)
                convert(cpu, skip(args.out, token, column), sums, 1, length)
