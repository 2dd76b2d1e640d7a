"""Grouped matmuls: the one kernel behind `matmul`, `activate` and `activate_backward`, and the weights' gradients."""

import triton
import triton.language as tl

from sparsegate.kernels.triton.pairs import sorted_tile, unsorted_pairs, unsorted_tile

_GROUP = tl.constexpr(8)


@triton.jit
def _grouped_order(program, down, across):
    """A program's tile in a down x across grid. Neighbours cover a few rows of tiles, whose operands stay in L2."""
    top = program // (_GROUP * across) * _GROUP
    height = tl.minimum(down - top, _GROUP)
    place = program - top * across
    return top + place % height, place // height


@triton.jit
def _fetch(stack_map, expert, column, done, BY_COLUMNS: tl.constexpr):
    """A block [depth, columns] of an expert's matrix, through the copy engine."""
    if BY_COLUMNS:
        block = stack_map.load([expert, done, column])
        block = tl.reshape(block, (block.shape[1], block.shape[2]))
    else:
        block = stack_map.load([expert, column, done])
        block = tl.trans(tl.reshape(block, (block.shape[1], block.shape[2])))
    return block


@triton.jit
def _add_term(
    total,
    second,
    matrix,
    matrix_map,
    stack,
    stack_map,
    expert,
    first_row,
    source,
    live,
    first_column,
    columns,
    DEPTH: tl.constexpr,
    PAIRED: tl.constexpr,
    BY_COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Add the rows `source` of `matrix` times a strip of `stack` and, if PAIRED, times the strip `columns` further on.

    A map reads whole blocks, whatever rows and columns they run into. Those reach only sums that are never stored.
    """
    step, column = tl.arange(0, DEPTH), first_column + tl.arange(0, total.shape[1])
    column_stride, depth_stride = tl.cast(stack.column_stride, tl.int64), tl.cast(stack.depth_stride, tl.int64)
    lefts = matrix.start + source[:, None] * matrix.stride + step[None, :]
    rights = stack.start + expert.to(tl.int64) * stack.expert_stride
    rights += step[:, None] * depth_stride + column[None, :] * column_stride
    for done in range(0, stack.depth, DEPTH):
        remains = step < stack.depth - done
        inside = remains[:, None] & (column < columns)[None, :]
        if matrix_map is None:
            left = tl.load(lefts, live[:, None] & remains[None, :], other=0.0)
        else:
            left = matrix_map.load([first_row, done])
        if stack_map is None:
            right = tl.load(rights, inside, other=0.0).to(left.dtype)
        else:
            right = _fetch(stack_map, expert, first_column, done, BY_COLUMNS)
        total = tl.dot(left, right, total, input_precision=PRECISION)
        if PAIRED:
            if stack_map is None:
                right = tl.load(rights + columns * column_stride, inside, other=0.0).to(left.dtype)
            else:
                right = _fetch(stack_map, expert, columns + first_column, done, BY_COLUMNS)
            second = tl.dot(left, right, second, input_precision=PRECISION)
        lefts += DEPTH
        rights += DEPTH * depth_stride
    return total, second


@triton.jit(do_not_specialize=["count", "choices", "experts"])
def multiply(
    slots,  # the tables, or else
    token_of_row,
    ids,  # few pairs' ids
    count,  # of slots
    choices,
    experts,
    matrix,
    matrix_map,
    stack,
    stack_map,
    thin_matrix,  # a LoRA's term, or None
    thin_stack,
    bias,
    columns,
    buffers,
    EPILOGUE: tl.constexpr,
    FORMULA: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BY_TOKEN: tl.constexpr,
    PAIRED: tl.constexpr,
    BY_COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    slot, tile = _grouped_order(tl.program_id(0), count, tl.cdiv(columns, COLUMNS))
    if ids is None:
        expert, first_row, stop = sorted_tile(slots, slot)
    else:
        expert, first_row, stop = unsorted_tile(ids, slot, count, experts, ROWS)
    if first_row >= stop:
        return
    row = (first_row + tl.arange(0, ROWS)).to(tl.int64)
    live = row < stop
    if not BY_TOKEN:
        source = row
    elif ids is None:
        source = tl.load(token_of_row + row, live, other=0).to(tl.int64)
    else:
        source = (unsorted_pairs(ids, slot, count, experts, expert, ROWS) // choices).to(tl.int64)

    first_column = tile * COLUMNS
    total, second = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    total, second = _add_term(
        total, second, matrix, matrix_map, stack, stack_map, expert, first_row, source, live, first_column, columns,
        DEPTH, PAIRED, BY_COLUMNS, PRECISION,
    )  # fmt: skip
    if thin_stack is not None:
        total, second = _add_term(
            total, second, thin_matrix, None, thin_stack, None, expert, first_row, row, live, first_column, columns,
            16, PAIRED, False, PRECISION,
        )  # fmt: skip
    if bias is not None:
        column = first_column + tl.arange(0, COLUMNS)
        line = bias.start + expert.to(tl.int64) * bias.stride + column
        total += tl.load(line, column < columns, other=0.0).to(tl.float32)[None, :]
        if PAIRED:
            second += tl.load(line + columns, column < columns, other=0.0).to(tl.float32)[None, :]
    EPILOGUE(total, second, row, live, tile, columns, buffers, FORMULA, LAYOUT)


@triton.jit
def _read(matrix, tokens, row, live, column, columns):
    source = row if tokens is None else tl.load(tokens + row, live, other=0)
    at = matrix.start + source.to(tl.int64)[:, None] * matrix.stride + column[None, :]
    return tl.load(at, live[:, None] & (column < columns)[None, :], other=0.0)


@triton.jit
def weight_gradient(
    offsets,
    left,
    left_tokens,  # each row's token if the matrix is read through it, or None
    right,
    right_tokens,
    out,
    height,
    width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """One program owns a tile of one expert's result, and walks that expert's rows, if it has any."""
    down, across = tl.cdiv(height, ROWS), tl.cdiv(width, COLUMNS)
    expert = tl.program_id(0) // (down * across)  # in order of expert, whose rows then stay in L2
    i, j = _grouped_order(tl.program_id(0) % (down * across), down, across)
    line, column = i * ROWS + tl.arange(0, ROWS), j * COLUMNS + tl.arange(0, COLUMNS)
    stop = tl.load(offsets + expert + 1)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(tl.load(offsets + expert), stop, DEPTH):
        row = first + tl.arange(0, DEPTH)
        lefts = _read(left, left_tokens, row, row < stop, line, height)
        rights = _read(right, right_tokens, row, row < stop, column, width)
        total = tl.dot(tl.trans(lefts), rights, total, input_precision=PRECISION)
    at = out + (expert.to(tl.int64) * height + line[:, None]) * width + column[None, :]
    tl.store(at, total, (line < height)[:, None] & (column < width)[None, :])
