"""One product, `left [rows, depth] x right [columns, depth]'`, on one thread.

Results go to fp32 sums in the workspace. The order of each sum depends on the depth and the right operand's layout
only, so the way in which work is cut among threads never changes a bit.
"""

from sparsegate.kernels.cpu.emit import CACHE_LINE
from sparsegate.kernels.cpu.matrix import Matrix, convert, corner, plain, size_of, skip
from sparsegate.kernels.cpu.packing import pack
from sparsegate.kernels.cpu.runtime import Variant, ceil_div, jit
from sparsegate.kernels.cpu.tiles import FEW_STRIDE, Ahead, add_lines, dot_lines, multiply_tile
from sparsegate.kernels.cpu.workspace import (
    BLOCK_WORDS,
    DEEP_BLOCK,
    LEFT,
    RIGHT,
    RUN,
    SHALLOW_BLOCK,
    SUMS_STRIDE,
    ZEROS,
)


@jit
def are_few(rows: int, left: Matrix, right: Matrix) -> bool:
    """Whether packing the right operand would cost more than it saves."""
    return not left.transposed and rows <= (2 if right.transposed else 6)


@jit
def multiply_few(
    cpu: Variant, space: int, left: Matrix, right: Matrix, rows: int, columns: int, depth: int, sums: int
) -> None:
    """Add the product to `sums`, reading the right operand once, where it lies."""
    for k in range(0, depth, RUN):
        length, lines = min(RUN, depth - k), corner(right, 0, k)
        convert(cpu, plain(space + LEFT, FEW_STRIDE), skip(left, 0, k), rows, length)
        if right.transposed:
            add_lines(cpu, rows, space + LEFT, lines, columns, length, sums, space + ZEROS)
        else:
            dot_lines(cpu, rows, space + LEFT, lines, columns, length, sums, space + ZEROS)


@jit
def _cache_lines(block: Matrix, rows: int, depth: int) -> tuple[int, int]:
    """How many cache lines to fetch for a block, and the base-2 logarithm of the count in each of its lines."""
    lines, length = (depth, rows) if block.transposed else (rows, depth)
    shift = 0
    while CACHE_LINE << shift < length * size_of(block):
        shift += 1
    return (0 if block.index or length <= 0 else lines << shift), shift


@jit
def multiply_many(
    cpu: Variant,
    space: int,
    left: Matrix,
    right: Matrix,
    rows: int,
    columns: int,
    depth: int,
    sums: int,
    resume: bool,
    out: Matrix,
    direct: int,
) -> None:
    """Set `sums` to the product, or add to them if `resume`. The first `direct` columns end in `out` instead.

    Each block of the right operand is packed while it is in cache: the tiles fetch the next one as they compute.
    """
    lanes, tile_rows, tile_columns, per_word = cpu.shape
    block_words = SHALLOW_BLOCK if right.transposed else DEEP_BLOCK
    block_depth = block_words * per_word
    while block_words > 32 and (block_words // 2) * per_word >= depth:
        block_words //= 2
    block_columns = BLOCK_WORDS // block_words

    for k in range(0, max(depth, 1), block_depth):
        length = min(block_depth, depth - k)
        words = ceil_div(length, per_word)
        chunks = ceil_div(words, lanes)
        pack(cpu, space, LEFT, corner(left, 0, k), rows, length)
        for first in range(0, columns, block_columns):
            width = min(block_columns, columns - first)
            pack(cpu, space, RIGHT, corner(right, first, k), width, length)

            next_first, next_k = (first + width, k) if first + width < columns else (0, k + length)
            block = corner(right, next_first, next_k)
            wanted, shift = _cache_lines(
                block, min(block_columns, columns - next_first), min(block_depth, depth - next_k)
            )
            fetched, chances = 0, ceil_div(rows, tile_rows) * ceil_div(width, tile_columns) * chunks

            for row in range(0, rows, tile_rows):
                for column in range(first, first + width, tile_columns):
                    rate = ceil_div(wanted - fetched, chances) if fetched < wanted else 0
                    partial = sums + row * SUMS_STRIDE + column * 4
                    finished = k + length == depth and column < direct
                    multiply_tile(
                        cpu,
                        min(tile_rows, rows - row),
                        space + LEFT + row * chunks * lanes * 4,
                        space + RIGHT + (column - first) * chunks * lanes * 4,
                        words,
                        partial,
                        resume or k > 0,
                        skip(out, row, column) if finished else plain(partial, SUMS_STRIDE),
                        Ahead(block.address, block.stride, shift, (1 << shift) - 1, fetched, rate),
                    )
                    fetched, chances = fetched + rate * chunks, chances - chunks
