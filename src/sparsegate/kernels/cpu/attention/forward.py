"""Attention over paged keys and values, with a running softmax.

Both matmuls broadcast a number of the left operand against vectors of a page, so one tile serves both, in prefill and
in decoding. The rows of a tile are (token, query head) pairs: a group reads its keys once.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsegate.kernels.cpu import isa, memory, workspace
from sparsegate.kernels.cpu.attention.pages import Attend, Head, Page, append, append_all, head_of
from sparsegate.kernels.cpu.attention.tile import BLOCK, STREAMS, TILE_ROWS, Blocks, Lines, multiply
from sparsegate.kernels.cpu.emit import CACHE_LINE, Code, Variable
from sparsegate.kernels.cpu.lanes import Int, Lanes
from sparsegate.kernels.cpu.matrix import ABSENT, Matrix
from sparsegate.kernels.cpu.rowwise.rows import claimed_rows, get, launch, put
from sparsegate.kernels.cpu.runtime import (
    Kernel,
    Pointer,
    Variant,
    ceil_div,
    claim,
    emitted,
    emitted_kernel,
    jit,
    write,
)
from sparsegate.kernels.cpu.tensors import FORMAT_OF, by_row, packed, threads_for
from sparsegate.kernels.paging import PAGE, PagedState

_TASK_ROWS = 96
_SPAN = STREAMS * PAGE  # the keys between two updates of the softmax
_LEAST_SPLIT, _MOST_SPLITS = 1024, 16  # in decoding. No sum then depends on the threads or on the batch.
_NO_WINDOW = 1 << 62

# Byte offsets in the workspace.
_NEXT_VALUES = workspace.LEFT
_NEXT_KEYS = _NEXT_VALUES + CACHE_LINE
_KEY_SCALES = _NEXT_KEYS + CACHE_LINE
_VALUE_SCALES = _KEY_SCALES + 4 * _SPAN
_SCORES = _VALUE_SCALES + 4 * _SPAN
_SCORES_STRIDE = 4 * _SPAN + CACHE_LINE
_STATE = _SCORES + TILE_ROWS * _SCORES_STRIDE


class _Row:
    """What a task keeps for one of its rows: the scaled query, the weighted sum of values, and the softmax so far."""

    def __init__(self, code: Code, args: Attend, space: Int, row: Int) -> None:
        size = (code.integer(args.width) + (BLOCK - 1)) // BLOCK * (4 * BLOCK)
        self.stride = size * 2 + CACHE_LINE
        self.query = space + _STATE + row * self.stride
        self.sum, self.top = self.query + size, self.query + size * 2
        self.total = self.top + 4


@emitted
def _begin(code: Code, args: Attend, head: Head, space: Int, first: Int, rows: Int) -> None:
    for number in code.range(rows):
        row, pair = _Row(code, args, space, number), first + number
        token, query_head = pair // args.group + head.first_token, pair % args.group + head.number * args.group
        for i, rest in code.vectors(args.width):
            query = get(code, args.queries, token, query_head * args.width + i, rest)
            code.store(row.query + i * 4, query * code.from_bits(args.scale))
        for offset in code.range(row.top - row.sum, code.vector_bytes):
            code.store(row.sum + offset, code.zeros)
        code.store_number(row.top, code.zeros.splat(-math.inf))
        code.store_number(row.total, code.zeros)


def _weigh(code: Code, args: Attend, space: Int, row: _Row, scores: Int, seen: Int, count: Int) -> None:
    """Turn `count` scores into weights, and bring what came before to their scale. The row's own key is `seen - 1`."""

    def score(i: Int) -> Lanes:
        return code.load(scores + i * 4) * code.load(space + _KEY_SCALES + i * 4)

    before, visible = code.broadcast(row.top), seen.at_least(0).at_most(_SPAN)
    tops, total = Variable(before), Variable(code.zeros)
    for i in code.range((seen - args.window).at_most(_SPAN)):
        code.store_number(scores + i * 4, code.zeros.splat(-math.inf))
    for i, rest in code.vectors(visible):
        tops.value = tops.value.maximum(code.first(rest, score(i), -math.inf))
    top = tops.value.max()
    for i, rest in code.vectors(visible):
        weights = (score(i) - top).exp()
        code.store(scores + i * 4, code.first(rest, weights * code.load(space + _VALUE_SCALES + i * 4), 0))
        total.value += code.first(rest, weights, 0)
    for i in code.range(count - visible, code.lanes):
        code.store(scores + (visible + i) * 4, code.zeros)
    shrink = (before - top).exp()
    code.store_number(row.top, top)
    code.store_number(row.total, code.broadcast(row.total) * shrink + total.value.sum())
    for i in code.range(args.width, code.lanes):
        code.store(row.sum + i * 4, code.load(row.sum + i * 4) * shrink)


def _page(code: Code, args: Attend, head: Head, position: Int) -> Page:
    """Past the sequence's end, its last page."""
    return Page(code, args, head, position.at_most(code.integer(head.start) + head.tokens - 1))


@emitted
def _fetch_keys(code: Code, args: Attend, head: Head, key: Int) -> None:
    """For the first span of a decoding task, which nothing before it has fetched."""
    starts = [_page(code, args, head, key + i * PAGE).keys for i in range(STREAMS)]
    for offset in code.range((code.size(args.format) * args.width + 8) * PAGE, CACHE_LINE):
        for start in starts:
            code.prefetch(start + offset)


@emitted
def _begin_span(code: Code, args: Attend, head: Head, space: Int, key: Int, following: Int) -> None:
    """Gather the scales of the span from `key` on. Reading its keys will fetch its values, and those the next keys."""
    for i in range(STREAMS):
        page, ahead = (_page(code, args, head, first + i * PAGE) for first in (key, following))
        code.copy(space + _KEY_SCALES + 4 * i * PAGE, page.key_scales, code.integer(4 * PAGE))
        code.copy(space + _VALUE_SCALES + 4 * i * PAGE, page.value_scales, code.integer(4 * PAGE))
        code.store_integer(space + _NEXT_VALUES + 8 * i, page.values)
        code.store_integer(space + _NEXT_KEYS + 8 * i, ahead.keys)
        for offset in range(0, 8 * PAGE, CACHE_LINE):
            code.prefetch(ahead.value_scales + offset)


@emitted
def _add_span(code: Code, args: Attend, head: Head, space: Int, first: Int, tile: Int, rows: Int, key: Int) -> None:
    """Let a tile's rows see the span from `key` on."""

    def seen(row: Int) -> Int:
        return (first + tile + row) // args.group + head.start + 1 - key

    def key_at(channel: Int, number: Int) -> Int:
        return _page(code, args, head, key + number).keys + (channel * PAGE + number % PAGE) * size

    def value_at(number: Int, channel: Int) -> Int:
        return _page(code, args, head, key + number).values + (number % PAGE * args.width + channel) * size

    state, size = _Row(code, args, space, tile), code.size(args.format)
    count, scores = seen(rows - 1).at_least(0).at_most(_SPAN), Lines(space + _SCORES, _SCORES_STRIDE)
    keys = Blocks(key_at, size * PAGE, args.width, count, args.format)
    values = Blocks(value_at, size * args.width, count, args.width, args.format)
    multiply(code, rows, Lines(state.query, state.stride), keys, scores, False, space + _NEXT_VALUES)
    for row in code.range(rows):
        line = scores.address + row * scores.stride
        _weigh(code, args, space, _Row(code, args, space, tile + row), line, seen(row), count)
    multiply(code, rows, scores, values, Lines(state.sum, state.stride), True, space + _NEXT_KEYS)


@emitted
def _finish(code: Code, args: Attend, head: Head, space: Int, first: Int, rows: Int, out: Matrix, split: Int) -> None:
    """`split` is -1 for a whole result."""
    for number in code.range(rows):
        row, pair = _Row(code, args, space, number), first + number
        token = pair // args.group + head.first_token
        whole = (token * args.kv_heads + head.number) * args.group + pair % args.group
        part = whole * _MOST_SPLITS + split.at_least(0)
        place = (split < 0).select(whole, part)
        for i, rest in code.vectors(args.width):
            put(code, out, place, i, rest, code.load(row.sum + i * 4) / code.broadcast(row.total))
        with code.when(args.softmaxes):
            softmax = (code.integer(args.splits) > 0).select(part, whole)
            code.copy(softmax * 8 + args.softmaxes, row.top, code.integer(8))


@jit
def _keys(args: Attend, head: Head, first: int, rows: int) -> tuple[int, int]:
    """The positions that some pairs see, from the start of a page on."""
    oldest = max(head.start + first // args.group + 1 - args.window, 0)
    return oldest - oldest % PAGE, head.start + (first + rows - 1) // args.group + 1


@jit
def _run(args: Attend, head: Head, space: int, first: int, split: int, split_size: int) -> None:
    cpu, rows = args.cpu, min(_TASK_ROWS, head.tokens * args.group - first)
    begin, end = _keys(args, head, first, rows)
    if split >= 0:
        begin, end = begin + split * split_size, min(begin + (split + 1) * split_size, end)
    if args.splits:
        _fetch_keys(cpu, args, head, begin)
        append(cpu, args, head, 0, int(end > head.start))
    _begin(cpu, args, head, space, first, rows)
    for key in range(begin, end, _SPAN):
        _begin_span(cpu, args, head, space, key, key + _SPAN if key + _SPAN < end else key)
        for tile in range(0, rows, TILE_ROWS):
            _add_span(cpu, args, head, space, first, tile, min(TILE_ROWS, rows - tile), key)
    _finish(cpu, args, head, space, first, rows, args.out if split < 0 else args.parts, split)


@Kernel
def _attend(pointer: Sequence[Attend]) -> None:
    """In decoding, a token is stored by the task that reads it. Otherwise all must be in their pages already."""
    args, task, first_token = pointer[0], claim(pointer, 0), 0
    space = args.workspaces + claim(pointer, 1) * workspace.SIZE
    earlier = 0  # the tasks of the sequences before this one
    for sequence in range(args.sequences):
        head = head_of(args, sequence, first_token, 0)
        begin, end = _keys(args, head, 0, 1)
        size = max(_LEAST_SPLIT, ceil_div(end - begin, _MOST_SPLITS * _SPAN) * _SPAN)
        pieces = ceil_div(end - begin, size) if args.splits else ceil_div(head.tokens * args.group, _TASK_ROWS)
        while task < earlier + args.kv_heads * pieces:
            number, piece = divmod(task - earlier, pieces)
            head = head_of(args, sequence, first_token, number)
            if args.splits:
                write(args.cpu, args.splits, sequence, pieces)
                first, split = 0, piece if pieces > 1 else -1
            else:  # the longest tasks go first
                first, split = (pieces - 1 - piece) * _TASK_ROWS, -1
            _run(args, head, space, first, split, size)
            task = claim(pointer, 0)
        earlier, first_token = earlier + args.kv_heads * pieces, first_token + head.tokens


class Merge(NamedTuple):
    next_task: int
    cpu: Variant
    rows: int
    width: int
    heads: int
    splits: Pointer
    softmaxes: Pointer
    parts: Matrix
    out: Matrix


@emitted_kernel
def _merge(code: Code, args: Merge) -> None:
    """Average the splits' results, each by its share of the softmax (Flash-Decoding)."""
    for row in claimed_rows(code, args):
        splits, first = code.load_integer(row // args.heads * 8 + args.splits), row * _MOST_SPLITS
        softmaxes, top, total = first * 8 + args.softmaxes, Variable(code.zeros.splat(-math.inf)), Variable(code.zeros)
        with code.when(splits > 1):
            for split in code.range(splits):
                top.value = top.value.maximum(code.broadcast(softmaxes + split * 8))
            for split in code.range(splits):
                place = softmaxes + split * 8
                weight = (code.broadcast(place) - top.value).exp() * code.broadcast(place + 4)
                code.store_number(place, weight)
                total.value += weight
            for i, rest in code.vectors(args.width):
                mean = Variable(code.zeros)
                for split in code.range(splits):
                    share = code.broadcast(softmaxes + split * 8) / total.value
                    mean.value += share * get(code, args.parts, first + split, i, rest)
                put(code, args.out, row, i, rest, mean.value)


def attend_paged(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None, state: PagedState
) -> Tensor:
    """The arguments are those of `functional.attention`, checked."""
    dtype = state.page(state.spans[0], state.spans[0].start).dtype
    return _launch(queries, keys, values, scale, window, state.table, state.layer, dtype, None)


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None, softmaxes: Tensor | None = None
) -> Tensor:
    """Whole sequences, through pages that last for the call. A backward pass needs `softmaxes` [B, L, H, 2]."""
    sequences, length, kv_heads, width = keys.shape
    count, size = -(-length // PAGE), kv_heads * 2 * PAGE * (width * keys.itemsize + 4)
    pages = memory.empty((sequences * count, size), torch.uint8)
    tables = torch.arange(len(pages), device="cpu") * size + pages.data_ptr()
    spans = torch.tensor([(0, length, tables.data_ptr() + 8 * count * i) for i in range(sequences)], device="cpu")
    return _launch(queries, keys, values, scale, window, spans, 0, keys.dtype, softmaxes)


def _launch(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    window: int | None,
    spans: Tensor,
    layer: int,
    dtype: torch.dtype,
    softmaxes: Tensor | None,
) -> Tensor:
    """Nothing here depends on the lengths so far, so a graph of one step serves every later one."""
    (*_, heads, width), kv_heads, tokens = queries.shape, keys.shape[2], queries.shape[:2].numel()
    out, splits, parts = memory.empty(queries.shape, queries.dtype), None, ABSENT
    if tokens == len(spans) and heads // kv_heads <= _TASK_ROWS and softmaxes is None:
        splits = memory.empty((tokens,), torch.int64)
        softmaxes = memory.empty((tokens * heads * _MOST_SPLITS, 2), torch.float32)
        parts = packed(memory.empty((len(softmaxes), width), torch.float32))
    given = {"queries": queries, "keys": keys, "values": values}
    arguments = dict(
        sequences=len(spans),
        spans=spans,
        layer=layer,
        format=FORMAT_OF[dtype],
        kv_heads=kv_heads,
        group=heads // kv_heads,
        width=width,
        window=min(window or _NO_WINDOW, _NO_WINDOW),
        scale=scale,
        out=packed(out),
        softmaxes=softmaxes,
        splits=splits,
        parts=parts,
        **{name: by_row(each, each.shape[2] * width) for name, each in given.items()},
    )
    threads = threads_for(4 * out.numel() * _SPAN)
    if splits is None:
        append_all.launch(isa.widest(), threads, **arguments)
    _attend.launch(isa.widest(), threads, **arguments)
    if splits is not None:
        launch(_merge, out, heads=heads, splits=splits, softmaxes=softmaxes, parts=parts, out=packed(out))
    return out
