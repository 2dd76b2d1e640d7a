"""The one product of both passes: numbers of the left operand, broadcast against vectors of the right."""

from itertools import chain
from typing import NamedTuple

from sparsegate.kernels.cpu.emit import CACHE_LINE, FLOAT32, FORMATS, Code, Variable
from sparsegate.kernels.cpu.lanes import Int

BLOCK = 64
TILE_ROWS = 6


class Lines(NamedTuple):
    """fp32 numbers. Strides count bytes: between rows, and within one."""

    address: Int
    stride: Int | int
    step: Int | int = 4


class Blocks(NamedTuple):
    """A right operand. Strides count numbers: between its rows, and between its blocks of `BLOCK` columns."""

    address: Int
    stride: Int | int
    block_stride: Int | int
    depth: Int | int
    columns: Int | int
    format: Int | int = FLOAT32


def multiply(
    code: Code, rows: Int, left: Lines, right: Blocks, out: Lines, add: bool, ahead: Int | None = None
) -> None:
    """`out[:rows] (+)= left right`, for up to `TILE_ROWS` rows. A ragged block reads and writes on to its end.

    As many bytes as it reads are fetched from `ahead` on. A short tile waits on memory, which serves four distant
    streams faster than one.
    """
    step = Variable(code.integer(0))
    for format in code.switch(right.format, FORMATS):
        size = 4 if format == FLOAT32 else 2
        for height in code.switch(rows + rows % 2, range(2, TILE_ROWS + 1, 2)):
            numbers = [(rows - 1).at_most(row) for row in range(height)]  # an odd tile computes its last row twice
            vectors = 4 if 4 * height <= code.isa.rows * code.isa.vectors else 2
            columns = range(0, vectors * code.lanes, code.lanes)
            streams = 4 if height < TILE_ROWS else 1
            apart = code.integer(right.depth) * right.columns * size // streams
            for first in code.range(right.columns, columns.stop):
                start = (first // BLOCK * right.block_stride + first % BLOCK) * size + right.address
                places = [[out.address + n * out.stride + (first + column) * 4 for column in columns] for n in numbers]
                totals = [[Variable(code.load(place) if add else code.zeros) for place in row] for row in places]
                for k in code.range(right.depth):
                    loaded = [code.load(start + (k * right.stride + column) * size, format) for column in columns]
                    if ahead is not None:
                        wanted = ahead + step.value % streams * apart + step.value // streams * (columns.stop * size)
                        for offset in range(0, columns.stop * size, CACHE_LINE):
                            code.prefetch(wanted + offset)
                        step.value += 1
                    for number, row in zip(numbers, totals, strict=True):
                        factor = code.broadcast(left.address + number * left.stride + k * left.step)
                        for total, vector in zip(row, loaded, strict=True):
                            total.value += factor * vector
                for place, total in zip(chain(*places), chain(*totals), strict=True):
                    code.store(place, total.value)
