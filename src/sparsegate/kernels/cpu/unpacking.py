"""Running a format's unpacking in generated code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from llvmlite import ir
from numba.core import cgutils

from sparsegate.kernels.cpu.emit import Code
from sparsegate.kernels.cpu.isa import BYTE_SHUFFLES
from sparsegate.kernels.cpu.lanes import F32, I8, I32, I64, Int, Lanes, call
from sparsegate.kernels.quantization.formats import Unpacked


def _bitwise(instruction: str) -> Callable[[_Bytes, _Bytes | int], _Bytes]:
    def emit(self: _Bytes, other: _Bytes | int) -> _Bytes:
        operand = other.ir if isinstance(other, _Bytes) else self.ir.type([other] * self.ir.type.count)
        return _Bytes(self.builder, getattr(self.builder, instruction)(self.ir, operand))

    return emit


@dataclass
class _Bytes:
    """A vector of bytes of any length, which LLVM cuts into registers."""

    builder: ir.IRBuilder
    ir: ir.Value

    __and__, __or__, __xor__, __lshift__, __rshift__ = map(_bitwise, ("and_", "or_", "xor", "shl", "lshr"))


@dataclass
class _Block:
    """The `formats.Block` at an address. Its numbers fill every lane."""

    code: Code
    address: Int

    def bytes(self, start: int, count: int) -> _Bytes:
        builder = self.code.builder
        return _Bytes(builder, builder.load((self.address + start).pointer(ir.VectorType(I8, count)), align=1))

    def number(self, start: int, dtype: torch.dtype) -> Lanes:
        code, builder, place = self.code, self.code.builder, self.address + start
        if dtype == torch.float16:
            return code.spread(builder.fpext(builder.load(place.pointer(ir.HalfType()), align=1), F32))
        if dtype == torch.float32:
            return code.broadcast(place)
        # bf16 is the high half of a word, and a word is loaded and broadcast in one instruction.
        bits, constant = code.broadcast(place - 2 if start > 1 else place).fenced().bits()
        return code.zeros.like(builder.and_(bits, constant(-1 << 16)) if start > 1 else builder.shl(bits, constant(16)))

    def look_up(self, byte: _Bytes, table: Sequence[float]) -> Lanes:
        builder, values = self.code.builder, ir.ArrayType(F32, len(table))([float(each) for each in table])
        held = cgutils.global_constant(builder, builder.module.get_unique_name("table"), values)
        index = builder.zext(builder.extract_element(byte.ir, I32(0)), I64)
        return self.code.spread(builder.load(builder.gep(held, [I64(0), index])))


def unpack_span(code: Code, line: Int, span: Int, depth: Int) -> Unpacked:
    """The `span`-th span of a line of `depth` numbers. Its codes come as whole vectors of bytes.

    Past the line's end its last block is read again, so that nothing beyond the tensor is.
    """
    format = code.isa.format
    count = format.span // format.block
    numbers = [span] if count == 1 else [(span * count + i).at_most((depth - 1) // format.block) for i in range(count)]
    blocks = [format.unpack(_Block(code, line + number * format.block_bytes)) for number in numbers]
    pieces, scales, minimums = ([each for part in parts for each in part] for parts in zip(*blocks, strict=True))
    vectors = _whole_vectors(code, [piece.ir for piece in pieces])
    if format.levels:
        table = vectors[0].type([*format.levels, *[0] * (16 - len(format.levels))] * (code.vector_bytes // 16))
        vectors = [call(code.builder, BYTE_SHUFFLES[code.lanes], each.type, table, each) for each in vectors]
    return Unpacked(list(map(code.zeros.like, vectors)), scales, minimums)


def _whole_vectors(code: Code, pieces: list[ir.Value]) -> list[ir.Value]:
    """Cut pieces of bytes to one size, and join neighbours until they fill a register."""
    size = min(code.vector_bytes, *(piece.type.count for piece in pieces))
    parts = [cut(code, piece, start, size) for piece in pieces for start in range(0, piece.type.count, size)]
    while size < code.vector_bytes:
        size *= 2
        both = ir.VectorType(I32, size)(list(range(size)))
        parts = [code.builder.shuffle_vector(*parts[i : i + 2], both) for i in range(0, len(parts), 2)]
    return parts


def cut(code: Code, vector: ir.Value, start: int, count: int) -> ir.Value:
    return code.builder.shuffle_vector(vector, vector, ir.VectorType(I32, count)(list(range(start, start + count))))
