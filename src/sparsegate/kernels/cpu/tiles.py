"""The innermost loops of a product: a register tile for many rows, and two that stream the weights for a few."""

from typing import NamedTuple

from sparsegate.kernels.cpu.emit import CACHE_LINE, FORMATS, Code, Variable, emitted
from sparsegate.kernels.cpu.lanes import Int
from sparsegate.kernels.cpu.matrix import Matrix, lines_or_zeros
from sparsegate.kernels.cpu.workspace import RUN, SUMS_STRIDE

FEW_STRIDE = 4 * RUN + CACHE_LINE
"""Between the fp32 rows that `dot_lines` and `add_lines` take as their left operand."""


class Ahead(NamedTuple):
    """Memory to fetch while the tile computes: `rate` cache lines for every L words, numbered from `first`.

    Cache line i lies `i >> shift` strides and `i & mask` cache lines past the address.
    """

    address: int
    stride: int
    shift: int
    mask: int
    first: int
    rate: int


@emitted
def multiply_tile(
    code: Code, rows: Int, left: Int, right: Int, words: Int, sums: Int, resume: Int, out: Matrix, ahead: Ahead
) -> None:
    """`out[:rows] = left right' (+ sums, if resume)`, for one tile of packed operands that are `words` deep."""
    isa, size = code.isa, code.size(out.format)
    totals = [[Variable(code.zeros) for _ in range(isa.vectors)] for _ in range(isa.rows)]
    for row in code.range(rows):
        code.prefetch(row * out.stride + out.address)

    step = isa.rows // 3  # short tiles come in three heights, and compute a few rows that they do not store
    for height in code.switch((rows + step - 1) // step * step, (step, 2 * step, 3 * step)):
        for start in code.range(words, code.lanes):
            for i in code.range(ahead.rate):
                number = start // code.lanes * ahead.rate + ahead.first + i
                offset = (number >> ahead.shift) * ahead.stride + (number & ahead.mask) * CACHE_LINE
                code.prefetch(offset + ahead.address)
            for k in code.range((words - start).at_most(code.lanes)):
                panel = right + (start + k) * isa.vectors * code.vector_bytes
                columns = [code.load(panel + i * code.vector_bytes) for i in range(isa.vectors)]
                for row in range(height):
                    value = code.broadcast(left + (start * isa.rows + row * code.lanes + k) * 4)
                    for total, column in zip(totals[row], columns, strict=True):
                        total.value = code.add_words(total.value, value, column)

    with code.when(resume > 0):
        for row, line in enumerate(totals):
            for i, total in enumerate(line):
                total.value += code.load(sums + row * SUMS_STRIDE + i * code.vector_bytes)
    for format in code.switch(out.format, FORMATS):
        for row, line in enumerate(totals):
            with code.when(rows > row):
                for i, total in enumerate(line):
                    code.store(size * i * code.lanes + row * out.stride + out.address, total.value, format)


@emitted
def dot_lines(code: Code, rows: Int, left: Int, right: Matrix, columns: Int, depth: Int, sums: Int, zeros: Int) -> None:
    """`sums += left right'`, where right's lines run along the sum: dot products, four lines by up to three rows."""
    for column in code.range(columns, 4):
        lines = lines_or_zeros(code, right, column, 4, columns, zeros)
        for first in code.range(rows, 3):
            for height in code.switch((rows - first).at_most(3), (1, 2, 3)):
                totals = [[Variable(code.zeros) for _ in range(height)] for _ in lines]
                for k, count in code.vectors(depth):
                    offset = k * code.size(right.format)
                    values = [code.load(left + (first + i) * FEW_STRIDE + k * 4, count=count) for i in range(height)]
                    code.prefetch(lines[0] + 4 * right.stride + offset * 4)
                    code.prefetch(lines[0] + 4 * right.stride + offset * 4 + CACHE_LINE)
                    for format in code.switch(right.format, FORMATS):
                        for line, products in zip(lines, totals, strict=True):
                            weights = code.load(line + offset, format, count)
                            for total, value in zip(products, values, strict=True):
                                total.value += value * weights
                for j, products in enumerate(totals):
                    for i, total in enumerate(products):
                        code.add_sum(sums + (first + i) * SUMS_STRIDE + (column + j) * 4, total.value)


@emitted
def add_lines(code: Code, rows: Int, left: Int, right: Matrix, columns: Int, depth: Int, sums: Int, zeros: Int) -> None:
    """`sums += left right'`, where right's lines run across the sum: scaled lines, eight at a time."""
    for k in code.range(depth, 8):
        lines = lines_or_zeros(code, right, k, 8, depth, zeros)
        for row in code.range(rows):
            values = left + row * FEW_STRIDE + k * 4
            scales = [code.broadcast((k + i < depth).select(values + 4 * i, zeros)) for i in range(8)]
            for column, count in code.vectors(columns):
                offset, target = column * code.size(right.format), sums + row * SUMS_STRIDE + column * 4
                total = Variable(code.load(target))
                for format in code.switch(right.format, FORMATS):
                    for line, scale in zip(lines, scales, strict=True):
                        code.prefetch(line + 8 * right.stride + offset)
                        total.value += scale * code.load(line + offset, format, count)
                code.store(target, total.value)
