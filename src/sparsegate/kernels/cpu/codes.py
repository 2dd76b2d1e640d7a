"""Rows into and out of the rotated groups of `quantization`."""

from array import array
from typing import NamedTuple

import torch
from llvmlite import ir
from torch import Tensor

from sparsegate.kernels.cpu import memory
from sparsegate.kernels.cpu.emit import CACHE_LINE, FORMATS, Code, Variable
from sparsegate.kernels.cpu.integers import load_scale
from sparsegate.kernels.cpu.lanes import I8, ROUNDING, Int, Lanes
from sparsegate.kernels.cpu.matrix import CODES4, CODES8, ENCODED, ENCODED_BYTES, Matrix, code_bytes
from sparsegate.kernels.cpu.rowwise.rows import claimed_rows, get, launch, put
from sparsegate.kernels.cpu.runtime import Pointer, Variant, emitted_kernel, fault_flag
from sparsegate.kernels.cpu.tensors import contiguous, packed
from sparsegate.kernels.quantization import GROUP, shape_of, sign

# AVX2 sums in 16 bits: two products with 8-bit codes, and 64 with 4-bit ones. These bounds on the sum of a row's
# magnitudes leave a half for the rounding of each.
_MOST_OF_TWO = (2**15 - 1) // 255 - 1
_MOST_OF_64 = (2**15 - 1) // 15 - 33

_LEAD = 4096  # bytes fetched ahead of the group being encoded


class Encode(NamedTuple):
    next_task: int
    cpu: Variant
    rows: int
    width: int
    offsets: Pointer  # if given, `offsets[experts]` counts the rows that hold anything
    experts: int
    x: Matrix
    out: Matrix


class Lookup(NamedTuple):
    next_task: int
    cpu: Variant
    rows: int
    width: int
    ids: Pointer  # each row's line of the table, unless it is all of them in order
    lines: int
    fault: Pointer  # set by an id past the table
    table: Matrix
    out: Matrix


def _signed(code: Code, vectors: list[Lanes]) -> list[Lanes]:
    """The rotation's signs, with its factor."""
    signs = [sign(i) * GROUP**-0.5 for i in range(GROUP)]
    return [each * code.constant(signs[i * code.lanes :][: code.lanes]) for i, each in enumerate(vectors)]


def _hadamard(code: Code, vectors: list[Lanes]) -> list[Lanes]:
    lanes, span = range(code.lanes), 1
    while span < code.lanes:
        signs = code.constant([-1 if lane & span else 1 for lane in lanes])
        vectors = [each * signs + each.swap(span) for each in vectors]
        span *= 2
    span = 1
    while span < len(vectors):
        vectors = [vectors[i ^ span] - each if i & span else each + vectors[i ^ span] for i, each in enumerate(vectors)]
        span *= 2
    return vectors


@emitted_kernel
def _encode(code: Code, args: Encode) -> None:
    width, live = code.integer(args.width), Variable(code.integer(args.rows))
    with code.when(args.offsets):
        live.value = code.load_integer(args.offsets + args.experts * 8)
    for row in claimed_rows(code, args._replace(rows=live.value)):  # type: ignore[arg-type]
        for start in code.range(width, GROUP):
            columns = [start + offset for offset in range(0, GROUP, code.lanes)]
            loaded = [
                code.first(width - column, get(code, args.x, row, column.at_most(width - code.lanes), None), 0)
                for column in columns
            ]
            for offset in range(0, 4 * GROUP, CACHE_LINE):
                code.prefetch(row * args.x.stride + args.x.address + start * code.size(args.x.format) + offset + _LEAD)
            rotated = _hadamard(code, _signed(code, loaded))
            largest = magnitude = code.zeros
            for each in rotated:
                largest, magnitude = largest.maximum(each.abs() + each.abs().swap(1)), magnitude + each.abs()
            for span in 1, 4, 8:  # all but 2: that leaves the sums of the two halves of each word
                magnitude = magnitude + magnitude.swap(span) if span < code.lanes else magnitude
            scale = (largest.max() * (1 / _MOST_OF_TWO)).maximum(magnitude.max() * (1 / _MOST_OF_64))  # NaN stays
            inverse, total = scale.splat(1) / scale.clamp(min=1e-30), code.zeros
            group = row * args.out.stride + args.out.address + start // GROUP * ENCODED_BYTES
            for i, each in enumerate(rotated):
                rounded = each * inverse + ROUNDING
                total += rounded - ROUNDING
                small = code.builder.trunc(rounded.bits()[0], ir.VectorType(I8, code.lanes))
                code.builder.store(small, (group + i * code.lanes).pointer(small.type), align=1)
            code.store_number(group + GROUP, scale)
            code.store_number(group + GROUP + 4, total.sum() * scale)


def _decode_group(code: Code, group: Int, format: int) -> list[Lanes]:
    builder, (like, constant) = code.builder, code.zeros.bits()
    stored = [
        builder.zext(builder.load((group + offset).pointer(ir.VectorType(I8, code.lanes)), align=1), like.type)
        for offset in range(0, code_bytes(format) - 2, code.lanes)
    ]
    if format == CODES4:
        stored = [
            builder.and_(builder.lshr(each, constant(shift)), constant(15)) for shift in (0, 4) for each in stored
        ]
    middle, scale = 7.5 if format == CODES4 else 127.5, load_scale(code, group, format)
    levels = [code.zeros.like(builder.sitofp(each, code.zeros.ir.type)) - middle for each in stored]
    return _signed(code, _hadamard(code, [each * scale for each in levels]))


@emitted_kernel
def _lookup(code: Code, args: Lookup) -> None:
    for row in claimed_rows(code, args):
        line = Variable(row)
        with code.when(args.ids):
            wanted = code.load_integer(row * 8 + args.ids)
            line.value = (wanted < 0).select(args.lines, wanted)
            with code.when(line.value > args.lines - 1):
                code.store_integer(code.integer(args.fault), code.integer(1))
                line.value = code.integer(0)
        for format in code.switch(args.table.format, (*FORMATS, CODES8, CODES4)):
            if format in FORMATS:
                for place in code.vectors(args.width):
                    put(code, args.out, row, *place, get(code, args.table._replace(format=format), line.value, *place))
                continue
            for start in code.range(args.width, GROUP):
                group = line.value * args.table.stride + args.table.address + start // GROUP * code_bytes(format)
                for i, each in enumerate(_decode_group(code, group, format)):
                    with code.when(start + i * code.lanes < args.width):
                        put(code, args.out, row, start + i * code.lanes, None, each)


def encode(x: Tensor, offsets: "array[int] | None") -> Matrix:
    """Rotate contiguous x [R, D] and round it to bytes: all rows, or the live ones of a sort's `offsets` [E + 2]."""
    out = packed(memory.empty((len(x), -(-x.shape[1] // GROUP) * ENCODED_BYTES), torch.int8))._replace(format=ENCODED)
    launch(_encode, x, offsets=offsets, experts=len(offsets or ()) - 2, x=packed(x), out=out)
    return out


def decode(stack: Tensor, dtype: torch.dtype) -> Tensor:
    """The numbers that quantised weights stand for."""
    stack, out = contiguous(stack), memory.empty(shape_of(stack), dtype)
    launch(_lookup, out, ids=None, lines=0, fault=None, table=packed(stack), out=packed(out))
    return out


def lookup(ids: Tensor, table: Tensor) -> Tensor:
    """The rows `ids` [...] of a table [V, D] of floats or codes, in fp32."""
    ids, table, fault = contiguous(ids, torch.int64), contiguous(table), fault_flag()
    lines, width = shape_of(table)
    out = memory.empty((*ids.shape, width), torch.float32)
    launch(_lookup, out, ids=ids, lines=lines, fault=fault, table=packed(table), out=packed(out))
    if fault[0]:
        bad = ids[(ids < 0) | (ids >= lines)][0].item()
        raise IndexError(f"the id {bad} is not in the vocabulary; use 0 to {lines - 1}.")
    return out
