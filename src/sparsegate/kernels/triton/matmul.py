"""Grouped matmuls: the one kernel behind `matmul`, `activate` and `activate_backward`, and the weights' gradients."""

import triton
import triton.language as tl
from triton.tools.ragged_tma import to_ragged_indices

from sparsegate.kernels.triton import quantized
from sparsegate.kernels.triton.epilogues import finish
from sparsegate.kernels.triton.pairs import filled_slots, sorted_tile, unsorted_pairs, unsorted_tile

_GROUP = tl.constexpr(8)


@triton.jit
def _grouped_order(program, down, across):
    """A program's tile in a down x across grid. Neighbours cover a few rows of tiles, whose operands stay in L2."""
    top = program // (_GROUP * across) * _GROUP
    height = tl.minimum(down - top, _GROUP)
    place = program - top * across
    return top + place % height, place // height


@triton.jit
def _strip(first_column, columns, COLUMNS: tl.constexpr, PARTS: tl.constexpr):
    """A tile's columns of a stack, and which exist. It takes the same ones from each part of `columns` columns."""
    lane = tl.arange(0, COLUMNS)
    column = first_column + lane % (COLUMNS // PARTS)
    return lane // (COLUMNS // PARTS) * columns + column, column < columns


@triton.jit
def _fetch(stack_map, expert, column, done, DEPTH: tl.constexpr, COLUMNS: tl.constexpr, BY_COLUMNS: tl.constexpr):
    """A block [depth, columns] of an expert's matrix, through the copy engine."""
    if BY_COLUMNS:
        block = tl.reshape(stack_map.load([expert, done, 0, column]), (DEPTH, COLUMNS))
    else:
        block = tl.trans(tl.reshape(stack_map.load([expert, 0, column, done]), (COLUMNS, DEPTH)))
    return block


@triton.jit
def _starts(matrix, source, stack, expert, place, columns, COLUMNS: tl.constexpr, PARTS: tl.constexpr):
    """Where a tile's rows of `matrix` begin and which are live, and the same for its columns of `stack`."""
    column, exists = _strip(place[2], columns, COLUMNS, PARTS)
    lefts = matrix.start + source.to(tl.int64)[:, None] * matrix.stride
    rights = stack.start + expert.to(tl.int64) * stack.expert_stride + column.to(tl.int64) * stack.column_stride
    return lefts, (place[0] + tl.arange(0, source.shape[0]) < place[1])[:, None], rights, exists


@triton.jit
def _add_term(
    total, matrix, matrix_map, source, stack, stack_map, expert, place, columns,
    DEPTH: tl.constexpr, PARTS: tl.constexpr, BY_COLUMNS: tl.constexpr, ALIGNED: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Add the rows `source` of `matrix` times a strip of `stack`.

    A map reads whole blocks, whatever rows it runs into. Those reach only sums that are never stored.
    """
    lefts, live, rights, exists = _starts(matrix, source, stack, expert, place, columns, total.shape[1], PARTS)
    for done in range(0, matrix.width, DEPTH):
        step = done + tl.arange(0, DEPTH)
        remains = step < matrix.width
        if matrix_map is None:
            at = lefts + step[None, :]
            if ALIGNED:  # Triton forgets this in a flattened loop, and would then not fetch ahead
                at = tl.max_contiguous(tl.multiple_of(at, [2, 16]), [1, DEPTH])
            left = tl.load(at, live & remains[None, :], other=0.0)
        else:
            left = matrix_map.load([place[0], done])
        if stack_map is None:
            block = rights[None, :] + step.to(tl.int64)[:, None] * stack.depth_stride
            right = tl.load(block, remains[:, None] & exists[None, :], other=0.0).to(left.dtype)
        else:
            right = _fetch(stack_map, expert, place[2], done, DEPTH, total.shape[1], BY_COLUMNS)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    return total


@triton.jit
def _add_quantized_term(
    total, matrix, source, stack, table, expert, place, columns,
    DEPTH: tl.constexpr, PARTS: tl.constexpr, FORMAT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """`_add_term` for a stack of blocks, which are decoded in registers."""
    lefts, live, rights, exists = _starts(matrix, source, stack, expert, place, columns, total.shape[1], PARTS)
    for done in range(0, matrix.width, DEPTH):
        pieces = quantized.read(rights, exists, done, matrix.width, table, FORMAT, DEPTH)
        for index in tl.static_range(len(pieces)):
            right, step = quantized.placed(pieces[index], index, done, FORMAT[1])
            left = tl.load(lefts + step[None, :], live & (step < matrix.width)[None, :], other=0.0)
            total = tl.dot(left, tl.trans(right.to(left.dtype)), total, input_precision=PRECISION)
    return total


@triton.jit(do_not_specialize=["pairs", "choices", "experts"])
def multiply(
    slots,  # the tables, or else
    token_of_row,
    ids,  # few pairs' ids
    pairs,
    choices,
    experts,
    matrix,
    matrix_map,
    stack,
    stack_map,
    table,  # of a quantised stack's format
    thin_matrix,  # a LoRA's term, or None
    thin_stack,
    bias,
    columns,  # in each of the stack's parts
    inputs,  # the epilogue's, and its outputs. A launch takes no map inside a tuple.
    first,
    first_map,
    second,
    second_map,
    third,
    third_map,
    EPILOGUE: tl.constexpr,
    FORMULA: tl.constexpr,
    LAYOUT: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIP: tl.constexpr,
    BY_TOKEN: tl.constexpr,
    PARTS: tl.constexpr,
    BY_COLUMNS: tl.constexpr,
    PERSISTENT: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """A program makes one tile or, if PERSISTENT, tile after tile, fetching the next one's operands as it finishes."""
    down, across = filled_slots(slots) if ids is None else pairs, tl.cdiv(columns, COLUMNS // PARTS)
    if tl.program_id(0) >= down * across:
        return
    if PERSISTENT:
        tl.assume(matrix.width > 0)
    turns = tl.cdiv(down * across - tl.program_id(0), tl.num_programs(0)) if PERSISTENT else 1
    for turn in tl.range(0, turns, flatten=PERSISTENT):
        slot, tile = _grouped_order(tl.program_id(0) + turn * tl.num_programs(0), down, across)
        if ids is None:
            expert, first_row, stop = sorted_tile(slots, slot)
        else:
            expert, first_row, stop = unsorted_tile(ids, slot, pairs, experts, ROWS)
        if ids is None or first_row < stop:
            row = first_row + tl.arange(0, ROWS)
            if not BY_TOKEN:
                source = row
            elif ids is None:
                source = tl.load(token_of_row + row, row < stop, other=0)
            else:
                source = unsorted_pairs(ids, slot, pairs, experts, expert, ROWS) // choices
            place = first_row, stop, tile * (COLUMNS // PARTS)
            total = tl.zeros((ROWS, COLUMNS), tl.float32)
            if table is None:
                total = _add_term(
                    total, matrix, matrix_map, source, stack, stack_map, expert, place, columns,
                    DEPTH, PARTS, BY_COLUMNS, PERSISTENT, PRECISION,
                )  # fmt: skip
            else:
                total = _add_quantized_term(
                    total, matrix, source, stack, table, expert, place, columns, DEPTH, PARTS, FORMAT, PRECISION
                )
            if thin_stack is not None:
                total = _add_term(
                    total, thin_matrix, None, row, thin_stack, None, expert, place, columns,
                    16, PARTS, False, False, PRECISION,
                )  # fmt: skip
            if bias is not None:
                column, exists = _strip(place[2], columns, COLUMNS, PARTS)
                total += tl.load(bias.start + expert.to(tl.int64) * bias.stride + column, exists, other=0.0)[None, :]
            outputs = (first, first_map), (second, second_map), (third, third_map)
            finish(total, place, outputs, inputs, EPILOGUE, FORMULA, LAYOUT, PARTS, STRIP)


@triton.jit
def _read(matrix, matrix_map, token, BY_TOKEN: tl.constexpr, first, stop, first_column, COLUMNS: tl.constexpr):
    """The rows from `first` on, or their tokens' rows, with zeros from `stop` on."""
    if matrix_map is None:
        row, column = first + tl.arange(0, token.shape[0]), first_column + tl.arange(0, COLUMNS)
        at = matrix.start + (token if BY_TOKEN else row).to(tl.int64)[:, None] * matrix.stride + column[None, :]
        block = tl.load(at, (row < stop)[:, None] & (column < matrix.width)[None, :], other=0.0)
    else:
        i, j, row = to_ragged_indices(first, stop - first, 0)
        block = tl.reshape(matrix_map.load([i, j, row, first_column]), (token.shape[0], COLUMNS))
    return block


@triton.jit
def weight_gradient(
    offsets,
    token_of_row,
    left,
    left_map,
    right,
    right_map,
    out,
    out_map,
    LEFT_BY_TOKEN: tl.constexpr,
    RIGHT_BY_TOKEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """One program owns a tile of one expert's result, and walks that expert's rows, if it has any."""
    height, width = left.width, right.width
    down, across = tl.cdiv(height, ROWS), tl.cdiv(width, COLUMNS)
    expert = tl.program_id(0) // (down * across)  # in order of expert, whose rows then stay in L2
    i, j = _grouped_order(tl.program_id(0) % (down * across), down, across)
    start, stop, step = tl.load(offsets + expert), tl.load(offsets + expert + 1), tl.arange(0, DEPTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(start, stop, DEPTH):
        token = tl.load(token_of_row + first + step, first + step < stop, other=0)
        lefts = _read(left, left_map, token, LEFT_BY_TOKEN, first, stop, i * ROWS, ROWS)
        rights = _read(right, right_map, token, RIGHT_BY_TOKEN, first, stop, j * COLUMNS, COLUMNS)
        total = tl.dot(tl.trans(lefts), rights, total, input_precision=PRECISION)
    if out_map is None:
        line, column = i * ROWS + tl.arange(0, ROWS), j * COLUMNS + tl.arange(0, COLUMNS)
        at = out + (expert.to(tl.int64) * height + line[:, None]) * width + column[None, :]
        tl.store(at, total, (line < height)[:, None] & (column < width)[None, :])
    else:
        out_map.store([expert, i * ROWS, j * COLUMNS], tl.reshape(total.to(out_map.dtype), (1, ROWS, COLUMNS)))
