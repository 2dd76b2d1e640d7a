"""Quantised weights: a format's unpacking as a Triton function, for the matmul and for decoding a whole stack."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsegate.kernels.quantization import Format, QuantizedTensor
from sparsegate.kernels.quantization.formats import ROTATED
from sparsegate.kernels.quantization.tensor import rotation
from sparsegate.kernels.triton.operands import Matrix, launch
from sparsegate.kernels.triton.tracing import Traced, jit

_DECODED_ROWS, _DECODED_WIDTH = 16, 256  # a program's share of a whole decoding


@triton.jit
def _bytes(at, inside, COUNT: tl.constexpr):
    return tl.load(at + tl.arange(0, COUNT)[None, None, :], inside, other=0)


@triton.jit
def _number(at, inside, BITS: tl.constexpr, FLOAT: tl.constexpr):
    """Byte by byte, since a block may start at any address."""
    bits = _bytes(at, inside, 1).to(BITS)
    for i in tl.static_range(1, BITS.primitive_bitwidth // 8):
        bits |= _bytes(at + i, inside, 1).to(BITS) << 8 * i
    return bits.to(FLOAT, bitcast=True).to(tl.float32)


class _Blocks:
    """A `Block` of the function being written, which reads many at once."""

    def __init__(self) -> None:
        self.at, self.table = Traced("at", {}), list[float]()

    def bytes(self, start: int, count: int) -> Traced:
        return self.at.let(f"_bytes(at + {start}, inside, {count})")

    def number(self, start: int, dtype: torch.dtype) -> Traced:
        name = str(dtype).removeprefix("torch.")
        return self.at.let(f"_number(at + {start}, inside, tl.uint{8 * dtype.itemsize}, tl.{name})")

    def look_up(self, byte: Traced, table: Sequence[float]) -> Traced:
        if isinstance(table, range):
            return byte.let(f"{byte}.to(tl.float32)") * table.step + table.start
        self.table += table
        return byte.let(f"tl.load(table + {len(self.table) - len(table)} + {byte}.to(tl.int32))")


@cache
def unpacking(format: Format, device: torch.device) -> tuple[tuple[Any, int, int], Tensor]:
    """A format as a kernel's FORMAT, and its table. FORMAT is a function, the numbers in a block, and its bytes.

    The function takes (at, inside, table), and gives the numbers of the blocks `at` [rows, blocks, 1]. They come in
    equal pieces [rows, blocks, length]. Joining them would cost a trip through shared memory.
    """
    blocks = _Blocks()
    pieces, scales, minimums = format.unpack(blocks)
    length = format.block // len(pieces)

    def spread(by_run: Sequence[Traced], first: int) -> Traced:
        """The entry of each number's run, for the piece that starts at `first`."""
        value = by_run[first // format.run]
        for edge in range(format.run, length, format.run):
            later = by_run[(first + edge) // format.run]
            value = value.let(f"tl.where(tl.arange(0, {length})[None, None, :] < {edge}, {value}, {later})")
        return value

    def numbers(index: int, codes: Traced) -> Traced:
        levels = blocks.look_up(codes, format.levels or range(256))
        scaled = (levels - format.zero_point) * spread(scales, index * length)
        return scaled - spread(minimums, index * length) if minimums else scaled

    result = tuple(numbers(*each) for each in enumerate(pieces))
    function = jit("at, inside, table", blocks.at.lines, result, _bytes, _number)
    table = torch.tensor(blocks.table or [0], dtype=torch.float32, device="cpu")
    return (function, format.block, format.block_bytes), _lasting(table, device)


@triton.jit
def read(lines, exists, done, width, table, FORMAT: tl.constexpr, SPAN: tl.constexpr):
    """The pieces of numbers `done` to `done + SPAN` in the rows that start at `lines`. Past a row they are finite."""
    block = done // FORMAT[1] + tl.arange(0, SPAN // FORMAT[1])[None, :, None]
    inside = exists[:, None, None] & (block * FORMAT[1] < width)
    return FORMAT[0](lines[:, None, None] + block * FORMAT[2], inside, table)


@triton.jit
def placed(piece, index, done, BLOCK: tl.constexpr):
    """A piece as a matrix [rows, numbers], and the place of each of those numbers in its row."""
    lane = tl.arange(0, piece.shape[1] * piece.shape[2])
    place = done + index * piece.shape[2] + lane // piece.shape[2] * BLOCK + lane % piece.shape[2]
    return tl.reshape(piece, (piece.shape[0], lane.shape[0])), place


@triton.jit
def _decode(blocks, table, out, rows, width, FORMAT: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr):
    across = tl.cdiv(width, SPAN)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    done = tl.program_id(0) % across * SPAN
    pieces = read(blocks.start + row * blocks.stride, row < rows, done, width, table, FORMAT, SPAN)
    for index in tl.static_range(len(pieces)):
        numbers, place = placed(pieces[index], index, done, FORMAT[1])
        tl.store(out + row[:, None] * width + place[None, :], numbers, (row < rows)[:, None] & (place < width)[None, :])


def dequantize(stack: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    """The floats that a stack stands for."""
    format, blocks = stack.format, stack.blocks.flatten(0, -2)
    width = blocks.shape[1] // format.block_bytes * format.block
    out, (unpack, table) = blocks.new_empty(*stack.shape[:-1], width, dtype=dtype), unpacking(format, stack.device)
    programs = -(-len(blocks) // _DECODED_ROWS) * -(-width // _DECODED_WIDTH)
    sizes = unpack, _DECODED_ROWS, _DECODED_WIDTH
    launch(_decode, programs, stack.device, Matrix.of(blocks), table, out, len(blocks), width, *sizes)
    return (_mixed(out, _rotation(out.device, dtype).T) if format.rotated else out)[..., : stack.shape[-1]]


def rotated(rows: Tensor) -> Tensor:
    """Activations [R, D] as a rotated format's weights meet them, padded as those are."""
    padded = torch.nn.functional.pad(rows, (0, short)) if (short := -rows.shape[1] % ROTATED) else rows
    return _mixed(padded, _rotation(rows.device, rows.dtype))


def _mixed(numbers: Tensor, matrix: Tensor) -> Tensor:
    out = numbers.new_empty(numbers.shape)
    torch.mm(numbers.reshape(-1, ROTATED), matrix, out=out.view(-1, ROTATED))  # with `out`, autocast leaves it alone
    return out


@cache
def _rotation(device: torch.device, dtype: torch.dtype) -> Tensor:
    return _lasting(rotation(torch.device("cpu")).to(dtype), device)


def _lasting(tensor: Tensor, device: torch.device) -> Tensor:
    """Another thread makes the copy. This one may allocate from a CUDA graph's pool, where nothing may be kept."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(tensor.to, device).result()
