"""The weights' gradients. One program owns a tile of one expert's result and walks that expert's rows, if any."""

import triton
import triton.language as tl

from sparsegate.kernels.triton.products import grouped_order


@triton.jit
def _read(matrix, tokens, row, live, column, columns):
    source = row if tokens is None else tl.load(tokens + row, live, other=0)
    at = matrix.start + source.to(tl.int64)[:, None] * matrix.stride + column[None, :]
    return tl.load(at, live[:, None] & (column < columns)[None, :], other=0.0)


@triton.jit
def sum_outer_products(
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
    down, across = tl.cdiv(height, ROWS), tl.cdiv(width, COLUMNS)
    expert = tl.program_id(0) // (down * across)  # in order of expert, whose rows then stay in L2
    i, j = grouped_order(tl.program_id(0) % (down * across), down, across)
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
