"""Copying a block of an operand into the order in which the tile reads it.

Packing is also the gather, the change of format and the transposition, so the tile knows of none of them. With L lanes
and the depth (the axis that is summed over) in words, the two orders are

    left     [rows / tile rows] [depth / L] [tile rows] [L]       each word is broadcast
    right    [rows / tile columns] [depth] [tile columns]         words are loaded as vectors

and both are made of squares of L x L words. `integers` has the orders for quantised weights.
"""

from sparsegate.kernels.cpu import integers
from sparsegate.kernels.cpu.emit import FORMATS, Code
from sparsegate.kernels.cpu.lanes import Int, Lanes, transpose
from sparsegate.kernels.cpu.matrix import Matrix, clear, convert, is_quantized, lines_or_zeros, skip
from sparsegate.kernels.cpu.runtime import Variant, ceil_div, emitted, jit
from sparsegate.kernels.cpu.workspace import EDGE, LEFT, RIGHT, ZEROS


def _load_square(code: Code, lines: list[Int], number: Int, format: int, transposed: int) -> list[Lanes]:
    """The `number`-th square along the lines, a vector per line, or per two lines where a word spans them."""
    vector = code.size(format) * code.lanes
    if code.isa.per_word == 1:
        return [code.load(line + number * vector, format) for line in lines]
    if transposed:
        starts = [line + number * vector for line in lines]
        return [code.load_pairs(starts[i], starts[i + 1], format, interleave=True) for i in range(0, len(lines), 2)]
    starts = [line + number * vector * 2 for line in lines]
    return [code.load_pairs(start, start + vector, format, interleave=False) for start in starts]


def _store_square(code: Code, space: Int, side: int, square: list[Lanes], group: Int, chunk: Int, chunks: Int) -> None:
    """Put rows `group * L` on, at depth `chunk * L` on. A left vector is one row, a right vector one depth."""
    rows, vectors = code.isa.rows, code.isa.vectors
    for i, vector in enumerate(square):
        if side == LEFT:
            row = group * code.lanes + i
            place = (row // rows * chunks + chunk) * rows + row % rows
        else:
            place = ((group // vectors * chunks + chunk) * code.lanes + i) * vectors + group % vectors
        code.store(space + side + place * code.vector_bytes, vector)


@emitted
def _pack_squares(
    code: Code, space: Int, side: Int, source: Matrix, lines: Int, strip: Int, first: Int, squares: Int, depth: Int
) -> None:
    """Pack `squares` squares along the first lines of `source`, the block's `strip` from square `first` on."""
    if code.isa.quads:
        starts = lines_or_zeros(code, source, map(code.integer, range(code.lanes)), lines, space + ZEROS)
        integers.pack_spans(code, space, side, starts, strip, depth)
        return
    chunks = (depth + (code.isa.chunk - 1)) // code.isa.chunk
    for transposed in code.switch(source.transposed, (0, 1)):
        count = code.lanes * (code.isa.per_word if transposed else 1)
        starts = lines_or_zeros(code, source, map(code.integer, range(count)), lines, space + ZEROS)
        for to in code.switch(side, (LEFT, RIGHT)):
            for format in code.switch(source.format, FORMATS):
                for number in code.range(squares):
                    square = _load_square(code, starts, number, format, transposed)
                    if transposed == (to == LEFT):
                        square = transpose(square)
                    group, chunk = (first + number, strip) if transposed else (strip, first + number)
                    _store_square(code, space, to, square, group, chunk, chunks)


@emitted
def packed_bytes(code: Code, side: Int, depth: Int) -> Int:
    """The size of one packed row."""
    chunks = (depth + (code.isa.chunk - 1)) // code.isa.chunk
    if not code.isa.quads:
        return chunks * code.vector_bytes
    format = code.isa.format
    return chunks * (side < LEFT).select(4 * integers.packed_words(format), integers.rounded_bytes(format))


@jit
def pack(cpu: Variant, space: int, side: int, source: Matrix, rows: int, depth: int) -> None:
    """Pack `source[:rows, :depth]` into the workspace's `LEFT` or `RIGHT`, padded with zeros to whole squares."""
    lanes, _, _, _, chunk = cpu.shape
    if source.transposed:
        lines, length, square_lines, square_length = depth, rows, chunk, lanes
    else:
        lines, length, square_lines, square_length = rows, depth, lanes, chunk
    whole, ragged = divmod(length, square_length)
    for strip in range(ceil_div(lines, square_lines)):
        part, count = skip(source, strip * square_lines, 0), min(square_lines, lines - strip * square_lines)
        first, squares = 0, whole
        for edge in range(2 if ragged and not is_quantized(source) else 1):
            if edge:
                padded = Matrix(space + EDGE, 0, 128, 0, source.transposed, 0)
                clear(cpu, padded.address, 0, 1, 128 * count)
                convert(cpu, padded, skip(part, 0, length - ragged), count, ragged)
                part, first, squares = padded, whole, 1
            _pack_squares(cpu, space, side, part, count, strip, first, squares, depth)
