"""The one matmul of both passes: numbers of the left operand, broadcast against vectors of the right."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

from sparsegate.kernels.cpu.emit import CACHE_LINE, FLOAT32, FORMATS, Code, Variable
from sparsegate.kernels.cpu.lanes import Int
from sparsegate.kernels.paging import PAGE

BLOCK = PAGE
TILE_ROWS = 6
STREAMS = 4


class Lines(NamedTuple):
    """fp32 numbers. Strides count bytes: between rows, and within one."""

    address: Int
    stride: Int | int
    step: Int | int = 4


class Blocks(NamedTuple):
    """A right operand in squares of `BLOCK` numbers a side, which may lie anywhere."""

    at: Callable[[Int, Int], Int]  # the address of a row and a column
    stride: Int | int  # the bytes between the rows of a square
    depth: Int | int
    columns: Int | int
    format: Int | int = FLOAT32


def _lines(code: Code, right: Blocks, column: Int) -> Iterator[tuple[Int, Int]]:
    """The number of each row, and its address from that column on."""
    for first in code.range(right.depth, BLOCK):
        square = right.at(first, column)
        for row in code.range((code.integer(right.depth) - first).at_most(BLOCK)):
            yield first + row, square + row * right.stride


def multiply(
    code: Code, rows: Int, left: Lines, right: Blocks, out: Lines, add: bool, ahead: Int | None = None
) -> None:
    """`out[:rows] (+)= left right`, for up to `TILE_ROWS` rows. A ragged block reads and writes on to its end.

    As many bytes as it reads are fetched from the `STREAMS` addresses that `ahead` points to. A short tile waits on
    memory, which serves several distant streams faster than one.
    """
    step = Variable(code.integer(0))
    for format in code.switch(right.format, FORMATS):
        size = 4 if format == FLOAT32 else 2
        for height in code.switch(rows + rows % 2, range(2, TILE_ROWS + 1, 2)):
            numbers = [(rows - 1).at_most(row) for row in range(height)]  # an odd tile computes its last row twice
            vectors = 4 if 4 * height <= code.isa.rows * code.isa.vectors else 2
            columns = range(0, vectors * code.lanes, code.lanes)
            for first in code.range(right.columns, columns.stop):
                places = [[out.address + n * out.stride + (first + column) * 4 for column in columns] for n in numbers]
                totals = [[Variable(code.load(place) if add else code.zeros) for place in row] for row in places]
                for k, line in _lines(code, right, first):
                    loaded = [code.load(line + column * size, format) for column in columns]
                    if ahead is not None:
                        stream = code.load_integer(ahead + step.value % STREAMS * 8)
                        for offset in range(0, columns.stop * size, CACHE_LINE):
                            code.prefetch(stream + step.value // STREAMS * (columns.stop * size) + offset)
                        step.value += 1
                    for number, row in zip(numbers, totals, strict=True):
                        factor = code.broadcast(left.address + number * left.stride + k * left.step)
                        for total, vector in zip(row, loaded, strict=True):
                            total.value += factor * vector
                for place, total in zip(chain(*places), chain(*totals), strict=True):
                    code.store(place, total.value)
