"""The innermost loops of a matmul: a register tile for many rows, and two that stream the weights for a few."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from sparsegate.kernels.cpu import integers
from sparsegate.kernels.cpu.emit import CACHE_LINE, FLOAT32, FORMATS, Code, Totals, Variable
from sparsegate.kernels.cpu.lanes import Int
from sparsegate.kernels.cpu.matrix import Matrix, line, lines_or_zeros
from sparsegate.kernels.cpu.runtime import emitted
from sparsegate.kernels.cpu.workspace import SUMS_STRIDE

PIECE = 2 * CACHE_LINE
"""The bytes behind each address in the queue of memory to fetch."""

_LEAD = 32 * CACHE_LINE  # how far ahead of its use a streamed line is fetched


class Packed(NamedTuple):
    """The addresses of a tile's packed operands."""

    left: int
    right: int
    depth: int


class Sums(NamedTuple):
    """A matmul's fp32 sums in the workspace."""

    address: int
    resume: bool  # whether they hold something to add to
    keep: bool  # whether they also get a result that goes elsewhere


def _add_tile(code: Code, totals: Totals, left: Int, right: Int, depth: Int, fetch: Callable[[], None]) -> None:
    """Add the matmul of packed operands to a tile of totals."""
    isa = code.isa

    def add_word(start: Int, k: Int | int) -> None:
        panel, tile = right + start * isa.vectors * code.vector_bytes, left + start * isa.rows * 4
        columns = [code.load(panel + (k * isa.vectors + i) * code.vector_bytes) for i in range(isa.vectors)]
        for row, outputs in enumerate(totals):
            value = code.broadcast(tile + (k + row * code.lanes) * 4)
            for total, column in zip(outputs, columns, strict=True):
                total.value = code.add_words(total.value, value, column)

    words = (depth + (isa.per_word - 1)) // isa.per_word
    tail = words % code.lanes
    for start in code.range(words - tail, code.lanes):
        fetch()
        for unrolled in range(code.lanes):
            add_word(start, unrolled)
    for k in code.range(tail):
        add_word(words - tail, k)


@emitted
def multiply_tile(
    code: Code, rows: Int, packed: Packed, sums: Sums, out: Matrix, queue: Int, pieces: Int, rate: Int
) -> None:
    """`out[:rows] = left right'` for one tile. Meanwhile it fetches `pieces` from the `queue`, `rate` every L words."""
    isa, size, fetched = code.isa, code.size(out.format), Variable(code.integer(0))
    totals = [[Variable(code.zeros) for _ in range(isa.vectors)] for _ in range(isa.rows)]
    for row in code.range(rows):
        code.prefetch(row * out.stride + out.address)

    def fetch() -> None:
        for _ in code.range((pieces - fetched.value).at_most(rate)):
            piece = code.load_integer(queue + fetched.value * 8)
            for offset in range(0, PIECE, CACHE_LINE):
                code.prefetch(piece + offset)
            fetched.value += 1

    left, right, depth = map(code.integer, packed)
    step = isa.rows // 3  # short tiles come in three heights, and compute a few rows that they do not store
    for height in code.switch((rows + step - 1) // step * step, (step, 2 * step, 3 * step)):
        (integers.add_tile if isa.quads else _add_tile)(code, totals[:height], left, right, depth, fetch)

    places = [
        (total, code.integer(sums.address) + i * SUMS_STRIDE + j * code.vector_bytes)
        for i, outputs in enumerate(totals)
        for j, total in enumerate(outputs)
    ]
    with code.when(sums.resume):
        for total, place in places:
            total.value += code.load(place)
    with code.when(sums.keep):
        for total, place in places:
            code.store(place, total.value)
    for case in code.switch(out.format, FORMATS):
        for i, outputs in enumerate(totals):
            with code.when(rows > i):
                for j, total in enumerate(outputs):
                    code.store(size * j * code.lanes + i * out.stride + out.address, total.value, case)


def _add_dots(
    code: Code, totals: Totals, rows: list[Int], lines: list[Int], depth: Int, fetch: Callable[[int], None], format: int
) -> None:
    """Add each fp32 row's dot product with each line to the lanes of `totals[line][row]`."""
    size = 4 if format == FLOAT32 else 2
    for k, count in code.vectors(depth):
        fetch(size * code.lanes)
        values = [code.load(row + k * 4, count=count) for row in rows]
        for start, outputs in zip(lines, totals, strict=True):
            weights = code.load(start + k * size, format, count)
            for total, value in zip(outputs, values, strict=True):
                total.value += value * weights


@emitted
def dot_lines(
    code: Code, rows: Int, left: Matrix, right: Matrix, columns: Int, depth: Int, sums: Int, zeros: Int
) -> None:
    """`sums += left right'`, where right's lines run along the sum: dot products, four lines by a few rows at a time.

    The four lines lie a quarter of the matrix apart, so that each is part of one long forward read. The processor's
    own prefetcher then keeps memory at its full rate, which it does not for neighbouring lines.
    """
    tallest = 3 if code.isa.quads else code.isa.rows * code.isa.vectors // 4
    passes, quarter = (rows + tallest - 1) // tallest, (columns + 3) // 4
    lead, ahead = (passes - 1) * right.stride // passes + _LEAD, Variable(code.integer(0))
    lines: list[Int] = []

    def fetch(consumed: int) -> None:
        """Over all passes, run through the next four lines."""
        for start in lines:
            for offset in range(0, max(consumed - CACHE_LINE // 2, 1), CACHE_LINE):
                code.prefetch(start + ahead.value + offset, level=1)
        ahead.value += code.integer(consumed) // passes

    for format in [0] if code.isa.quads else code.switch(right.format, FORMATS):
        add = integers.add_dots if code.isa.quads else partial(_add_dots, format=format)
        for column in code.range(quarter):
            numbers = [column + quarter * j for j in range(4)]
            lines[:], ahead.value = lines_or_zeros(code, right._replace(order=0), numbers, columns, zeros), lead
            for first in code.range(rows, tallest):
                for height in code.switch((rows - first).at_most(tallest), range(1, tallest + 1)):
                    totals = [[Variable(code.zeros) for _ in range(height)] for _ in lines]
                    add(code, totals, [line(code, left, first + i) for i in range(height)], lines, depth, fetch)
                    for number, outputs in zip(numbers, totals, strict=True):
                        for i, total in enumerate(outputs):
                            code.add_sum(sums + (first + i) * SUMS_STRIDE + number * 4, total.value)


@emitted
def add_lines(
    code: Code, rows: Int, left: Matrix, right: Matrix, columns: Int, depth: Int, sums: Int, zeros: Int
) -> None:
    """`sums += left right'`, where right's lines run across the sum: scaled lines, eight at a time."""
    for k in code.range(depth, 8):
        lines = lines_or_zeros(code, right, [k + i for i in range(8)], depth, zeros)
        for row in code.range(rows):
            values = line(code, left, row) + k * 4
            scales = [code.broadcast((k + i < depth).select(values + 4 * i, zeros)) for i in range(8)]
            for column, count in code.vectors(columns):
                offset, target = column * code.size(right.format), sums + row * SUMS_STRIDE + column * 4
                total = Variable(code.load(target))
                for format in code.switch(right.format, FORMATS):
                    for start, scale in zip(lines, scales, strict=True):
                        code.prefetch(start + 8 * right.stride + offset)
                        total.value += scale * code.load(start + offset, format, count)
                code.store(target, total.value)
