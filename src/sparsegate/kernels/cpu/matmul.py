"""One matmul, `left [rows, depth] x right [columns, depth]'`, on one thread.

Results go to fp32 sums in the workspace. The order of each sum depends on the depth and the right operand's layout
only, so the way in which work is cut among threads never changes a bit.
"""

from typing import NamedTuple

from sparsegate.kernels.cpu.emit import CACHE_LINE, Code, Variable
from sparsegate.kernels.cpu.lanes import Int
from sparsegate.kernels.cpu.matrix import Matrix, bytes_of, convert, corner, is_quantized, line, plain, skip
from sparsegate.kernels.cpu.packing import pack, packed_bytes
from sparsegate.kernels.cpu.runtime import Variant, ceil_div, emitted, jit
from sparsegate.kernels.cpu.tiles import PIECE, Packed, Sums, add_lines, dot_lines, multiply_tile
from sparsegate.kernels.cpu.workspace import (
    BLOCK_WORDS,
    DEEP_BLOCK,
    LEFT,
    QUEUE,
    QUEUE_LENGTH,
    RIGHT,
    RUN,
    SHALLOW_BLOCK,
    SUMS_STRIDE,
    ZEROS,
)

_FEW_STRIDE = 4 * RUN + CACHE_LINE


class Matmul(NamedTuple):
    left: Matrix
    right: Matrix
    rows: int
    columns: int
    depth: int


@jit
def are_few(rows: int, left: Matrix, right: Matrix) -> bool:
    """Whether packing the right operand would cost more than it saves."""
    return not left.transposed and rows <= (2 if right.transposed else 5 if is_quantized(left) else 12)


@jit
def multiply_few(cpu: Variant, space: int, matmul: Matmul, sums: int) -> None:
    """Add the matmul to `sums`, reading the right operand once, where it lies."""
    left, right, rows, columns, depth = matmul
    for k in range(0, depth, RUN):
        length, values, lines = min(RUN, depth - k), skip(left, 0, k), corner(right, 0, k)
        if not is_quantized(left):
            widened = plain(space + LEFT, _FEW_STRIDE)
            convert(cpu, widened, values, rows, length)
            values = widened
        if right.transposed:
            add_lines(cpu, rows, values, lines, columns, length, sums, space + ZEROS)
        else:
            dot_lines(cpu, rows, values, lines, columns, length, sums, space + ZEROS)


@jit
def _block_shape(cpu: Variant, matmul: Matmul) -> tuple[int, int]:
    """The columns and the depth of a block of the right operand. Depths are even, so that none is a sliver."""
    _, _, tile_columns, per_word, chunk = cpu.shape
    depth = max(matmul.depth, 1)
    blocks = ceil_div(depth, (SHALLOW_BLOCK if matmul.right.transposed else DEEP_BLOCK) * per_word)
    depth = ceil_div(depth, blocks * chunk) * chunk
    return 4 * BLOCK_WORDS // (packed_bytes(cpu, RIGHT, depth) * tile_columns) * tile_columns, depth


@emitted
def _append_pieces(code: Code, queue: Int, queued: Int, block: Matrix, lines: Int, size: Int) -> Int:
    end = Variable(queued)
    for number in code.range(lines):
        start = line(code, block, number)
        for offset in code.range(size, PIECE):
            code.store_integer(queue + end.value * 8, start + offset)
            end.value += 1
    return end.value


@jit
def _enqueue(cpu: Variant, space: int, queued: int, block: Matrix, rows: int, depth: int) -> int:
    """Queue `block[:rows, :depth]` to be fetched, or as much as fits. Returns the queue's length."""
    lines, length = (depth, rows) if block.transposed else (rows, depth)
    size = bytes_of(block, length)
    lines = min(lines, (QUEUE_LENGTH - queued) // (size // PIECE + 1))
    return _append_pieces(cpu, space + QUEUE, queued, block, lines, size)


@jit
def _enqueue_block(cpu: Variant, space: int, matmul: Matmul, column: int, k: int) -> int:
    """Queue what the block at (`column`, `k`) will pack: the right operand and, for the first column, the left."""
    width, depth = _block_shape(cpu, matmul)
    width, depth = min(width, matmul.columns - column), min(depth, matmul.depth - k)
    queued = _enqueue(cpu, space, 0, corner(matmul.right, column, k), width, depth)
    return _enqueue(cpu, space, queued, corner(matmul.left, 0, k), 0 if column else matmul.rows, depth)


@jit
def multiply_many(
    cpu: Variant, space: int, matmul: Matmul, after: Matmul, sums: Sums, out: Matrix, direct: int
) -> None:
    """Compute the matmul into `sums`, except that its first `direct` columns end in `out`.

    Packing from memory would stall on every line, so the tiles of each block fetch what the next block will pack. The
    last block fetches for the matmul that comes `after`.
    """
    left, right, rows, columns, depth = matmul
    lanes, tile_rows, tile_columns, _, _ = cpu.shape
    block_columns, block_depth = _block_shape(cpu, matmul)
    for k in range(0, max(depth, 1), block_depth):
        length = min(block_depth, depth - k)
        left_bytes, right_bytes = packed_bytes(cpu, LEFT, length), packed_bytes(cpu, RIGHT, length)
        deepest = k + length == depth
        pack(cpu, space, LEFT, corner(left, 0, k), rows, length)
        for first in range(0, columns, block_columns):
            stop = min(first + block_columns, columns)
            pack(cpu, space, RIGHT, corner(right, first, k), stop - first, length)

            upcoming, next_column, next_k = matmul, stop, k
            if stop == columns:
                upcoming, next_column, next_k = (after, 0, 0) if deepest else (matmul, 0, k + length)
            queued = _enqueue_block(cpu, space, upcoming, next_column, next_k)
            share = ceil_div(queued, ceil_div(rows, tile_rows) * ceil_div(stop - first, tile_columns))
            rate, fetched = ceil_div(share, max(right_bytes // (4 * lanes), 1)), 0

            for row in range(0, rows, tile_rows):
                for column in range(first, stop, tile_columns):
                    partial = sums.address + row * SUMS_STRIDE + column * 4
                    finished, pieces = deepest and column < direct, min(share, queued - fetched)
                    lefts, rights = space + LEFT + row * left_bytes, space + RIGHT + (column - first) * right_bytes
                    multiply_tile(
                        cpu,
                        min(tile_rows, rows - row),
                        Packed(lefts, rights, length),
                        Sums(partial, sums.resume or k > 0, sums.keep and finished),
                        skip(out, row, column) if finished else plain(partial, SUMS_STRIDE),
                        space + QUEUE + 8 * fetched,
                        pieces,
                        rate,
                    )
                    fetched += pieces
