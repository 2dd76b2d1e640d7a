"""Operands as the kernels see them: raw lines of numbers, in any format, perhaps reached through an index."""

from collections.abc import Iterable
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from sparsegate.kernels.cpu.emit import FLOAT16, FLOAT32, Code, Variable
from sparsegate.kernels.cpu.lanes import Int
from sparsegate.kernels.cpu.runtime import Pointer, Variant, emitted, jit

BY_ROW = -1
"""As a size: the count of the expert's rows. As `expert_stride`: an expert's lines are its rows."""


class Matrix(NamedTuple):
    """A line is contiguous. It is a row of the matrix or, if `transposed`, a column. Strides are in bytes.

    The format is one of `emit.FORMATS` or, for quantised weights and activations, the bytes that 256 numbers take.
    """

    address: Pointer
    format: int
    stride: int
    order: Pointer  # to each line's number, unless lines are in order
    transposed: int
    expert_stride: int


ABSENT = Matrix(None, 0, 0, None, 0, 0)


@jit
def is_quantized(matrix: Matrix) -> bool:
    return matrix.format > FLOAT16


@jit
def bytes_of(matrix: Matrix, numbers: int) -> int:
    if is_quantized(matrix):
        return numbers * matrix.format // 256
    return numbers * (4 if matrix.format == FLOAT32 else 2)


@jit
def skip(matrix: Matrix, lines: int, numbers: int) -> Matrix:
    """What is left after so many lines, and so many numbers of each line."""
    address, index = matrix.address + bytes_of(matrix, numbers), matrix.order
    if index:
        index += 8 * lines
    else:
        address += lines * matrix.stride
    return Matrix(address, matrix.format, matrix.stride, index, matrix.transposed, matrix.expert_stride)


@jit
def corner(matrix: Matrix, row: int, column: int) -> Matrix:
    """`matrix[row:, column:]`."""
    return skip(matrix, column, row) if matrix.transposed else skip(matrix, row, column)


@jit
def plain(address: int, stride: int) -> Matrix:
    """Rows of fp32 numbers."""
    return Matrix(address, FLOAT32, stride, 0, 0, 0)


def line(code: Code, matrix: Matrix, number: Int) -> Int:
    """The address of a line, in emitted code."""
    place, index = Variable(number), code.integer(matrix.order)
    with code.when(index):
        place.value = code.load_integer(index + number * 8)
    return place.value * matrix.stride + matrix.address


def lines_or_zeros(code: Code, matrix: Matrix, numbers: Iterable[Int], stop: Int, zeros: Int) -> list[Int]:
    """The addresses of lines, with `zeros` for those from `stop` on."""
    return [(number < stop).select(line(code, matrix, number.at_most(stop - 1)), zeros) for number in numbers]


@emitted
def _convert(code: Code, target: Matrix, source: Matrix, lines: Int, length: Int) -> None:
    # Inlined into `pack`, LLVM 22 loses the loop over whole vectors when a word holds a pair.
    code.builder.function.attributes.add("noinline")
    for number in code.range(lines):
        to, start = line(code, target, number), line(code, source, number)
        for offset, count in code.vectors(length):
            value = code.load(start + offset * code.size(source.format), source.format, count)
            code.store(to + offset * code.size(target.format), value, target.format, count)


@jit
def convert(cpu: Variant, target: Matrix, source: Matrix, lines: int, length: int) -> None:
    """Copy lines, from one format to another."""
    _convert(cpu, target, source, lines, length)


@emitted
def clear(code: Code, address: Int, stride: Int, lines: Int, size: Int) -> None:
    """Zero `size` bytes of each line."""
    for number in code.range(lines):
        cgutils.memset(code.builder, (address + number * stride).pointer(ir.IntType(8)), size.ir, 0)
