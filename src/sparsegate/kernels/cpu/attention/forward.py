"""Attention over a cache, with a running softmax.

One head of one sequence's cache holds its values [room, D], and then its keys as [room / BLOCK, D, BLOCK]. Both
products then broadcast a number of the left operand against vectors of the cache, so one tile serves both, for a
prompt and for a single token. The rows of a tile are (token, query head) pairs: a group reads its keys once.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsegate.kernels.cpu import isa, memory, workspace
from sparsegate.kernels.cpu.attention.tile import BLOCK, TILE_ROWS, Blocks, Lines, multiply
from sparsegate.kernels.cpu.emit import CACHE_LINE, FLOAT32, FORMATS, Code, Variable
from sparsegate.kernels.cpu.lanes import Int, float_bits
from sparsegate.kernels.cpu.matrix import Matrix
from sparsegate.kernels.cpu.rowwise.rows import claimed_rows, get, launch, put
from sparsegate.kernels.cpu.runtime import Kernel, Variant, ceil_div, claim, emitted, emitted_kernel, jit, read
from sparsegate.kernels.cpu.tensors import FORMAT_OF, contiguous, packed, strided, threads_for
from sparsegate.kernels.storage import address

_TASK_ROWS = 96
_SPAN = 256  # the keys between two updates of the softmax
_SPLIT = 512  # the keys of one task when decoding. It is fixed, so that no sum depends on the threads or the batch.

# Byte offsets in the workspace.
_SCORES = workspace.LEFT
_SCORES_STRIDE = 4 * _SPAN + CACHE_LINE
_STATE = _SCORES + TILE_ROWS * _SCORES_STRIDE


class Attend(NamedTuple):
    next_task: int
    next_thread: int
    cpu: Variant
    workspaces: int
    sequences: int
    length: int
    kv_heads: int
    group: int
    width: int  # D
    room: int
    splits: int
    scale: int  # the bits of an fp32 number
    starts: int  # the address of int64 [B]: the tokens that each sequence had cached
    cache: int
    format: int
    queries: Matrix  # a row per token
    keys: Matrix
    values: Matrix
    out: Matrix  # a row per (token, query head, split)
    softmaxes: int  # for each of those rows, the largest score and the sum of exp(score - largest), in fp32


class Head(NamedTuple):
    """One key-value head of one sequence."""

    number: int
    first_token: int  # the sequence's first row of `queries`, `keys` and `values`
    start: int
    values: int  # addresses in the cache
    keys: int


@emitted
def _append(code: Code, job: Attend, head: Head, first: Int, count: Int) -> None:
    """Cache `count` of the new tokens. A key is rounded in its value's place, and goes to its column from there."""
    for format in code.switch(job.format, FORMATS):
        size = 4 if format == FLOAT32 else 2
        for token in code.range(count):
            position, source = first + token + head.start, first + token + head.first_token
            line = position * job.width * size + head.values
            column = (position // BLOCK * job.width * BLOCK + position % BLOCK) * size + head.keys
            for matrix in (job.keys, job.values):
                for i, rest in code.vectors(job.width):
                    code.store(
                        line + i * size, get(code, matrix, source, i + head.number * job.width, rest), format, rest
                    )
                if matrix is job.keys:
                    for i in code.range(job.width):
                        code.copy(column + i * BLOCK * size, line + i * size, code.integer(size))


class _Row:
    """What a task keeps for one of its rows: the scaled query, the weighted sum of values, and the softmax so far."""

    def __init__(self, code: Code, job: Attend, space: Int, row: Int) -> None:
        size = (code.integer(job.width) + (BLOCK - 1)) // BLOCK * (4 * BLOCK)
        self.stride = size * 2 + CACHE_LINE
        self.query = space + _STATE + row * self.stride
        self.sum, self.top = self.query + size, self.query + size * 2
        self.total = self.top + 4


@emitted
def _begin(code: Code, job: Attend, head: Head, space: Int, first: Int, rows: Int) -> None:
    for number in code.range(rows):
        row, pair = _Row(code, job, space, number), first + number
        token, column = pair // job.group + head.first_token, (pair % job.group + head.number * job.group) * job.width
        for i, rest in code.vectors(job.width):
            code.store(row.query + i * 4, get(code, job.queries, token, column + i, rest) * code.from_bits(job.scale))
        for offset in code.range(row.top - row.sum, code.vector_bytes):
            code.store(row.sum + offset, code.zeros)
        code.store_number(row.top, code.zeros.splat(-math.inf))
        code.store_number(row.total, code.zeros)


def _weigh(code: Code, job: Attend, row: _Row, scores: Int, visible: Int, count: Int) -> None:
    """Turn `count` scores into weights, zero from `visible` on, and bring what came before to their scale."""
    before = code.broadcast(row.top)
    tops, total = Variable(before), Variable(code.zeros)
    for i, rest in code.vectors(visible):
        tops.value = tops.value.maximum(code.first(rest, code.load(scores + i * 4), -math.inf))
    top = tops.value.max()
    for i, rest in code.vectors(visible):
        weights = code.first(rest, (code.load(scores + i * 4) - top).exp(), 0)
        code.store(scores + i * 4, weights)
        total.value += weights
    for i in code.range(count - visible, code.lanes):
        code.store(scores + (visible + i) * 4, code.zeros)
    shrink = (before - top).exp()
    code.store_number(row.top, top)
    code.store_number(row.total, code.broadcast(row.total) * shrink + total.value.sum())
    for i in code.range(job.width, code.lanes):
        code.store(row.sum + i * 4, code.load(row.sum + i * 4) * shrink)


@emitted
def _add_span(code: Code, job: Attend, head: Head, space: Int, first: Int, tile: Int, rows: Int, key: Int) -> None:
    """Let a tile's rows see the span from `key` on. Reading its keys fetches its values, and those the next keys."""

    def visible(row: Int) -> Int:
        count = (first + tile + row) // job.group + head.start + 1 - key
        return (count > 0).select(count.at_most(_SPAN), 0)

    state, count, line = _Row(code, job, space, tile), visible(rows - 1), code.size(job.format) * job.width
    scores = Lines(space + _SCORES, _SCORES_STRIDE)
    keys = Blocks(key * line + head.keys, BLOCK, BLOCK * job.width, job.width, count, job.format)
    values = Blocks(key * line + head.values, job.width, BLOCK, count, job.width, job.format)
    multiply(code, rows, Lines(state.query, state.stride), keys, scores, False, values.address)
    for row in code.range(rows):
        _weigh(code, job, _Row(code, job, space, tile + row), scores.address + row * scores.stride, visible(row), count)
    following = keys.address + (count < _SPAN).select(0, _SPAN) * line
    multiply(code, rows, scores, values, Lines(state.sum, state.stride), True, following)


@emitted
def _finish(code: Code, job: Attend, head: Head, space: Int, first: Int, rows: Int, split: Int) -> None:
    for number in code.range(rows):
        row, pair = _Row(code, job, space, number), first + number
        token = pair // job.group + head.first_token
        place = ((token * job.kv_heads + head.number) * job.group + pair % job.group) * job.splits + split
        for i, rest in code.vectors(job.width):
            put(code, job.out, place, i, rest, code.load(row.sum + i * 4) / code.broadcast(row.total))
        with code.when(job.softmaxes):
            code.copy(place * 8 + job.softmaxes, row.top, code.integer(8))


@jit
def _head(job: Attend, number: int) -> Head:
    sequence, size = number // job.kv_heads, job.room * job.width * (4 if job.format == FLOAT32 else 2)
    values = job.cache + 2 * number * size
    return Head(
        number % job.kv_heads, sequence * job.length, read(job.cpu, job.starts, sequence), values, values + size
    )


@Kernel
def _append_all(pointer: Sequence[Attend]) -> None:
    job = pointer[0]
    blocks = ceil_div(job.length, BLOCK)
    while True:
        task = claim(pointer, 0)
        if task >= job.sequences * job.kv_heads * blocks:
            return
        first = task % blocks * BLOCK
        _append(job.cpu, job, _head(job, task // blocks), first, min(BLOCK, job.length - first))


@Kernel
def _attend(pointer: Sequence[Attend]) -> None:
    """A prompt must be in the cache already. A single token is put there by the task that reads it."""
    job = pointer[0]
    cpu, space, pairs = job.cpu, job.workspaces + claim(pointer, 1) * workspace.SIZE, job.length * job.group
    blocks = ceil_div(pairs, _TASK_ROWS)
    while True:
        task = claim(pointer, 0)
        if task >= job.sequences * job.kv_heads * blocks * job.splits:
            return
        head, split = _head(job, task // (blocks * job.splits)), task % job.splits
        first = (blocks - 1 - task // job.splits % blocks) * _TASK_ROWS  # the longest tasks go first
        rows = min(_TASK_ROWS, pairs - first)
        begin, end = split * _SPLIT, head.start + (first + rows - 1) // job.group + 1
        if job.splits > 1:
            end = min(end, begin + _SPLIT)
        if begin >= end:
            continue
        if job.length == 1 and end > head.start and blocks == 1:
            _append(cpu, job, head, 0, 1)
        _begin(cpu, job, head, space, first, rows)
        for key in range(begin, end, _SPAN):
            for tile in range(0, rows, TILE_ROWS):
                _add_span(cpu, job, head, space, first, tile, min(TILE_ROWS, rows - tile), key)
        _finish(cpu, job, head, space, first, rows, split)


class Merge(NamedTuple):
    next_task: int
    cpu: Variant
    rows: int
    width: int
    heads: int
    splits: int
    starts: int
    softmaxes: int
    parts: Matrix
    out: Matrix


@emitted_kernel
def _merge(code: Code, job: Merge) -> None:
    """Average the splits' results, each by its share of the softmax (Flash-Decoding)."""
    for row in claimed_rows(code, job):
        live, first = code.load_integer(row // job.heads * 8 + job.starts) // _SPLIT + 1, row * job.splits
        softmaxes, top, total = first * 8 + job.softmaxes, Variable(code.zeros.splat(-math.inf)), Variable(code.zeros)
        for split in code.range(live):
            top.value = top.value.maximum(code.broadcast(softmaxes + split * 8))
        for split in code.range(live):
            place = softmaxes + split * 8
            weight = (code.broadcast(place) - top.value).exp() * code.broadcast(place + 4)
            code.store_number(place, weight)
            total.value += weight
        for i, rest in code.vectors(job.width):
            mean = Variable(code.zeros)
            for split in code.range(live):
                share = code.broadcast(softmaxes + split * 8) / total.value
                mean.value += share * get(code, job.parts, first + split, i, rest)
            put(code, job.out, row, i, rest, mean.value)


def _by_token(heads: Tensor) -> Tensor:
    """[B, L, H, D] with a row per token, in place where it is a slice of a product's heads."""
    rows = heads.reshape(heads.shape[:2].numel(), heads.shape[2:].numel())
    return rows if rows.stride(1) == 1 else rows.contiguous()


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    cache: Tensor,
    starts: Tensor,
    softmaxes: Tensor | None = None,
) -> Tensor:
    """The arguments are those of `functional.attention`, checked. A backward pass needs `softmaxes` [B, L, H, 2]."""
    (sequences, length, heads, width), (_, kv_heads, _, room, _) = queries.shape, cache.shape
    group, rows, splits = heads // kv_heads, sequences * length * heads, -(-room // _SPLIT) if length == 1 else 1
    starts = contiguous(starts)
    parts = out = memory.empty(queries.shape, queries.dtype)
    if splits > 1:
        parts, softmaxes = (memory.empty((rows * splits, size), torch.float32) for size in (width, 2))
    operands, threads = [_by_token(each) for each in (queries, keys, values)], threads_for(4 * rows * room * width)
    job = (
        *(0, 0, 0, workspace.reserve(threads), sequences, length, kv_heads, group, width, room, splits),
        *(float_bits(scale), starts.data_ptr(), address(cache), FORMAT_OF[cache.dtype]),
        *(field for rows in operands for field in strided(rows)),
        *(*packed(parts), 0 if softmaxes is None else softmaxes.data_ptr()),
    )
    if length > 1 or group > _TASK_ROWS:
        _append_all.run(isa.widest(), job, threads)
    _attend.run(isa.widest(), job, threads)
    if splits > 1 and softmaxes is not None:
        launch(
            _merge, rows, width, heads, splits, starts.data_ptr(), softmaxes.data_ptr(), *packed(parts), *packed(out)
        )
    return out
