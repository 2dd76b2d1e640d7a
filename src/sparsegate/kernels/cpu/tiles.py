"""The innermost loops of a product: a register tile for many rows, and two that stream the weights for a few."""

from typing import NamedTuple

from sparsegate.kernels.cpu.emit import CACHE_LINE, FORMATS, Code, Variable
from sparsegate.kernels.cpu.lanes import Int
from sparsegate.kernels.cpu.matrix import Matrix, lines_or_zeros
from sparsegate.kernels.cpu.runtime import emitted
from sparsegate.kernels.cpu.workspace import RUN, SUMS_STRIDE

FEW_STRIDE = 4 * RUN + CACHE_LINE
"""Between the fp32 rows that `dot_lines` and `add_lines` take as their left operand."""


PIECE = 2 * CACHE_LINE
"""The bytes behind each address in the queue of memory to fetch."""


class Sums(NamedTuple):
    """A product's fp32 sums in the workspace."""

    address: int
    resume: bool  # whether they hold something to add to
    keep: bool  # whether they also get a result that goes elsewhere


@emitted
def multiply_tile(
    code: Code,
    rows: Int,
    left: Int,
    right: Int,
    words: Int,
    sums: Sums,
    out: Matrix,
    queue: Int,
    pieces: Int,
    rate: Int,
) -> None:
    """`out[:rows] = left right'` for one tile of packed operands that are `words` deep.

    Meanwhile it fetches `pieces` from the `queue`, `rate` of them every L words.
    """
    isa, size = code.isa, code.size(out.format)
    totals = [[Variable(code.zeros) for _ in range(isa.vectors)] for _ in range(isa.rows)]
    for row in code.range(rows):
        code.prefetch(row * out.stride + out.address)

    def add_word(height: int, start: Int, k: Int | int) -> None:
        panel, tile = right + start * isa.vectors * code.vector_bytes, left + start * isa.rows * 4
        columns = [code.load(panel + (k * isa.vectors + i) * code.vector_bytes) for i in range(isa.vectors)]
        for row in range(height):
            value = code.broadcast(tile + (k + row * code.lanes) * 4)
            for total, column in zip(totals[row], columns, strict=True):
                total.value = code.add_words(total.value, value, column)

    tail, fetched = words % code.lanes, Variable(code.integer(0))
    step = isa.rows // 3  # short tiles come in three heights, and compute a few rows that they do not store
    for height in code.switch((rows + step - 1) // step * step, (step, 2 * step, 3 * step)):
        for start in code.range(words - tail, code.lanes):
            for _ in code.range((pieces - fetched.value).at_most(rate)):
                piece = code.load_integer(queue + fetched.value * 8)
                for offset in range(0, PIECE, CACHE_LINE):
                    code.prefetch(piece + offset)
                fetched.value += 1
            for unrolled in range(code.lanes):
                add_word(height, start, unrolled)
        for k in code.range(tail):
            add_word(height, words - tail, k)

    places = [
        (total, code.integer(sums.address) + row * SUMS_STRIDE + i * code.vector_bytes)
        for row, line in enumerate(totals)
        for i, total in enumerate(line)
    ]
    with code.when(sums.resume):
        for total, place in places:
            total.value += code.load(place)
    with code.when(sums.keep):
        for total, place in places:
            code.store(place, total.value)
    for format in code.switch(out.format, FORMATS):
        for row, line in enumerate(totals):
            with code.when(rows > row):
                for i, total in enumerate(line):
                    code.store(size * i * code.lanes + row * out.stride + out.address, total.value, format)


@emitted
def dot_lines(code: Code, rows: Int, left: Int, right: Matrix, columns: Int, depth: Int, sums: Int, zeros: Int) -> None:
    """`sums += left right'`, where right's lines run along the sum: dot products, four lines by a few rows at a time.

    The four lines lie a quarter of the matrix apart, so that each is part of one long forward read. The processor's
    own prefetcher then keeps memory at its full rate, which it does not for neighbouring lines.
    """
    tallest = code.isa.rows * code.isa.vectors // 4
    passes, quarter = (rows + tallest - 1) // tallest, (columns + 3) // 4
    size = code.size(right.format)
    lead, pace = depth * size * (passes - 1) // passes + 8 * CACHE_LINE, size * code.lanes // passes
    for column in code.range(quarter):
        lines = lines_or_zeros(code, right, [column + quarter * j for j in range(4)], columns, zeros)
        ahead = Variable(lead)  # by the last pass, it has run through the next four lines
        for first in code.range(rows, tallest):
            for height in code.switch((rows - first).at_most(tallest), range(1, tallest + 1)):
                totals = [[Variable(code.zeros) for _ in range(height)] for _ in lines]
                for k, count in code.vectors(depth):
                    values = [code.load(left + (first + i) * FEW_STRIDE + k * 4, count=count) for i in range(height)]
                    for format in code.switch(right.format, FORMATS):
                        for line, products in zip(lines, totals, strict=True):
                            code.prefetch(line + ahead.value)
                            weights = code.load(line + k * code.size(format), format, count)
                            for total, value in zip(products, values, strict=True):
                                total.value += value * weights
                    ahead.value += pace
                for j, products in enumerate(totals):
                    for i, total in enumerate(products):
                        code.add_sum(sums + (first + i) * SUMS_STRIDE + (column + quarter * j) * 4, total.value)


@emitted
def add_lines(code: Code, rows: Int, left: Int, right: Matrix, columns: Int, depth: Int, sums: Int, zeros: Int) -> None:
    """`sums += left right'`, where right's lines run across the sum: scaled lines, eight at a time."""
    for k in code.range(depth, 8):
        lines = lines_or_zeros(code, right, [k + i for i in range(8)], depth, zeros)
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
