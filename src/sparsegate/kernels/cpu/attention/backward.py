"""The gradient of attention over whole sequences. A task is one key-value head, so no two tasks share a sum.

For each span of keys and each block of rows that see it, with P the attention weights and dO the output's gradient:

    dS = P * (dO V' - sum(dO * O))        dQ += dS K        dK += dS' Q        dV += P' dO
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsegate.kernels.cpu import isa, memory, workspace
from sparsegate.kernels.cpu.attention.tile import BLOCK, TILE_ROWS, Blocks, Lines, multiply
from sparsegate.kernels.cpu.emit import Code, Variable
from sparsegate.kernels.cpu.lanes import Int, transpose
from sparsegate.kernels.cpu.runtime import Float, Kernel, Pointer, Variant, claim, emitted
from sparsegate.kernels.cpu.tensors import contiguous, threads_for

_SPAN, _ROWS = 128, 96
_PADDING = 48  # numbers after each line: room for ragged vectors, and no stride is then a power of two


class Differentiate(NamedTuple):
    next_task: int
    next_thread: int
    cpu: Variant
    workspaces: Pointer
    sequences: int
    length: int
    kv_heads: int
    group: int
    width: int  # D
    scale: Float
    # Contiguous fp32 tensors:
    heads: Pointer  # [B, L, H + 2 * kv_heads, D]
    d_heads: Pointer
    out: Pointer  # [B, L, H, D]
    d_out: Pointer
    softmaxes: Pointer  # [B, L, H, 2], as the forward pass left them


class _Task:
    """One span of one head's keys: where its numbers lie in the tensors, and its matrices in the workspace."""

    def __init__(self, code: Code, args: Differentiate, space: Int, number: Int, key: Int) -> None:
        self.code, self.args, self.key, self.count = code, args, key, (code.integer(args.length) - key).at_most(_SPAN)
        self.first_token, self.head = number // args.kv_heads * args.length, number % args.kv_heads
        self.query_heads, self._end = code.integer(args.kv_heads) * args.group, space + workspace.LEFT
        width = (code.integer(args.width) + (BLOCK - 1)) // BLOCK * BLOCK
        self.keys, self.values, self.d_keys, self.d_values = (self._matrix(_SPAN, width) for _ in range(4))
        self.keys_across, self.values_across = (self._matrix(width, _SPAN) for _ in range(2))
        self.queries, self.d_out, self.d_queries = (self._matrix(_ROWS, width) for _ in range(3))
        self.weights, self.d_scores = (self._matrix(_ROWS, _SPAN) for _ in range(2))

    def _matrix(self, rows: Int | int, columns: Int | int) -> Lines:
        lines = Lines(self._end, (self.code.integer(columns) + _PADDING) * 4)
        self._end += self.code.integer(rows) * lines.stride
        return lines

    def offset(self, token: Int, head: Int) -> Int:
        """In `heads` and `d_heads`."""
        return ((self.first_token + token) * (self.query_heads + 2 * self.args.kv_heads) + head) * self.args.width * 4

    def spanned(self, *matrices: Lines) -> Iterator[tuple[Int, Int, Int | None]]:
        """Each vector of the keys and the values: its offset in `heads`, its place in those matrices, and its count."""
        for part, matrix in enumerate(matrices):
            for key in self.code.range(self.count):
                offset = self.offset(self.key + key, self.query_heads + self.head + part * self.args.kv_heads)
                for i, rest in self.code.vectors(self.args.width):
                    yield offset + i * 4, _from(matrix, key).address + i * 4, rest

    def row(self, pair: Int) -> tuple[Int, Int]:
        """A (token, query head) pair's offset in `heads`, and its number among the rows of `out`."""
        token, head = pair // self.args.group, self.head * self.args.group + pair % self.args.group
        return self.offset(token, head), (self.first_token + token) * self.query_heads + head

    def visible(self, pair: Int) -> Int:
        return (pair // self.args.group + 1 - self.key).at_most(self.count)


def _from(matrix: Lines, row: Int) -> Lines:
    return matrix._replace(address=matrix.address + row * matrix.stride)


def _right(matrix: Lines, depth: Int | int, columns: Int | int) -> Blocks:
    return Blocks(lambda row, column: _from(matrix, row).address + column * 4, matrix.stride, depth, columns)


@emitted
def _load_span(code: Code, args: Differentiate, space: Int, number: Int, key: Int) -> None:
    task = _Task(code, args, space, number, key)
    for offset, place, rest in task.spanned(task.keys, task.values):
        code.store(place, code.load(offset + args.heads, count=rest))
    for offset in code.range(task.keys_across.address - task.d_keys.address, code.vector_bytes):
        code.store(task.d_keys.address + offset, code.zeros)  # and `d_values`, which follows
    for source, target in (task.keys, task.keys_across), (task.values, task.values_across):
        for row in code.range(task.count, code.lanes):
            for column in code.range(args.width, code.lanes):
                square = [code.load(_from(source, row + i).address + column * 4) for i in range(code.lanes)]
                for i, vector in enumerate(transpose(square)):
                    code.store(_from(target, column + i).address + row * 4, vector)


def _weigh(code: Code, args: Differentiate, task: _Task, row: Int, pair: Int) -> None:
    """Turn a row's scores into P, and its dO V' into dS. Both are zero for the next tile's worth of unseen keys."""
    number, mean = task.row(pair)[1], Variable(code.zeros)
    for i, rest in code.vectors(args.width):
        out = code.load((number * args.width + i) * 4 + args.out, count=rest)
        mean.value += out * code.load(_from(task.d_out, row).address + i * 4)
    top, total = (code.broadcast(number * 8 + args.softmaxes + offset) for offset in (0, 4))
    share, expected, visible = total.splat(1) / total, mean.value.sum(), task.visible(pair)
    weights, slopes = _from(task.weights, row).address, _from(task.d_scores, row).address
    for i, rest in code.vectors(visible):
        weight = (code.load(weights + i * 4) - top).exp() * share
        code.store(slopes + i * 4, code.first(rest, weight * (code.load(slopes + i * 4) - expected), 0))
        code.store(weights + i * 4, code.first(rest, weight, 0))
    for past in range(0, TILE_ROWS, code.lanes):
        for line in weights, slopes:
            code.store(line + (visible + past) * 4, code.zeros)


@emitted
def _add_queries(code: Code, args: Differentiate, space: Int, number: Int, key: Int, first: Int, rows: Int) -> None:
    """P, dS and dQ of the pairs from `first` on."""
    task, scale = _Task(code, args, space, number, key), code.from_bits(args.scale)
    for row in code.range(rows):
        offset, out_row = task.row(first + row)
        for i, rest in code.vectors(args.width):
            query = code.load(offset + i * 4 + args.heads, count=rest)
            d_out = code.load((out_row * args.width + i) * 4 + args.d_out, count=rest)
            code.store(_from(task.queries, row).address + i * 4, query * scale)
            code.store(_from(task.d_out, row).address + i * 4, d_out)
    for tile in code.range(rows, TILE_ROWS):
        height = (rows - tile).at_most(TILE_ROWS)
        count = task.visible(first + tile + height - 1)
        for left, right, out in (
            (task.queries, task.keys_across, task.weights),
            (task.d_out, task.values_across, task.d_scores),
        ):
            multiply(code, height, _from(left, tile), _right(right, args.width, count), _from(out, tile), False)
        for row in code.range(height):
            _weigh(code, args, task, tile + row, first + tile + row)
        keys = _right(task.keys, count, args.width)
        multiply(code, height, _from(task.d_scores, tile), keys, _from(task.d_queries, tile), False)
    for row in code.range(rows):
        target = task.row(first + row)[0] + args.d_heads
        for i, rest in code.vectors(args.width):
            total = Variable(code.load(_from(task.d_queries, row).address + i * 4) * scale)
            with code.when(key):
                total.value += code.load(target + i * 4, count=rest)
            code.store(target + i * 4, total.value, count=rest)


@emitted
def _add_keys(code: Code, args: Differentiate, space: Int, number: Int, key: Int, first: Int, rows: Int) -> None:
    """What those pairs add to dK and dV."""
    task = _Task(code, args, space, number, key)
    count = task.visible(first + rows - 1)
    for left, right, out in (task.d_scores, task.queries, task.d_keys), (task.weights, task.d_out, task.d_values):
        for tile in code.range(count, TILE_ROWS):
            blind = ((key + tile) * args.group - first).at_least(0)  # the rows that see none of the tile's keys
            across = Lines(_from(left, blind).address + tile * 4, 4, left.stride)
            seeing = _right(_from(right, blind), rows - blind, args.width)
            multiply(code, (count - tile).at_most(TILE_ROWS), across, seeing, _from(out, tile), True)


@emitted
def _store_span(code: Code, args: Differentiate, space: Int, number: Int, key: Int) -> None:
    task = _Task(code, args, space, number, key)
    for offset, place, rest in task.spanned(task.d_keys, task.d_values):
        code.store(offset + args.d_heads, code.load(place), count=rest)


@Kernel
def _differentiate(pointer: Sequence[Differentiate]) -> None:
    args = pointer[0]
    cpu, space, pairs = args.cpu, args.workspaces + claim(pointer, 1) * workspace.SIZE, args.length * args.group
    while True:
        number = claim(pointer, 0)
        if number >= args.sequences * args.kv_heads:
            return
        for key in range(0, args.length, _SPAN):
            _load_span(cpu, args, space, number, key)
            for first in range(key * args.group, pairs, _ROWS):
                _add_queries(cpu, args, space, number, key, first, min(_ROWS, pairs - first))
                _add_keys(cpu, args, space, number, key, first, min(_ROWS, pairs - first))
            _store_span(cpu, args, space, number, key)


def differentiate(d_out: Tensor, heads: Tensor, out: Tensor, softmaxes: Tensor, scale: float) -> Tensor:
    """The fp32 gradient of `heads` [B, L, H + 2 * kv_heads, D]: the queries, the keys and the values. D <= 256."""
    (sequences, length, query_heads, width), d_heads = out.shape, memory.empty(heads.shape, torch.float32)
    kv_heads, threads = (heads.shape[2] - query_heads) // 2, threads_for(out.numel() * length)
    tensors = {"heads": heads, "d_heads": d_heads, "out": out, "d_out": d_out, "softmaxes": softmaxes}
    _differentiate.launch(
        isa.widest(),
        threads,
        sequences=sequences,
        length=length,
        kv_heads=kv_heads,
        group=query_heads // kv_heads,
        width=width,
        scale=scale,
        **{name: contiguous(each, torch.float32) for name, each in tensors.items()},
    )
    return d_heads
