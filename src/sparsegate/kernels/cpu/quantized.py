"""Rounding activations for the integer matmul, and reading rows of weights as floats."""

from array import array
from functools import reduce
from typing import NamedTuple

import torch
from llvmlite import ir
from torch import Tensor

from sparsegate.kernels.cpu import memory
from sparsegate.kernels.cpu.emit import CACHE_LINE, FORMATS, Code, Variable
from sparsegate.kernels.cpu.integers import count_spans, rounded_bytes
from sparsegate.kernels.cpu.lanes import I8, I32, ROUNDING, Int, Lanes
from sparsegate.kernels.cpu.matrix import BY_ROW, Matrix
from sparsegate.kernels.cpu.rowwise.rows import claimed_rows, get, launch, put
from sparsegate.kernels.cpu.runtime import Pointer, Variant, emitted_kernel, fault_flag
from sparsegate.kernels.cpu.tensors import contiguous, packed, strided
from sparsegate.kernels.cpu.unpacking import cut, unpack_span
from sparsegate.kernels.quantization import Format, QuantizedTensor, is_quantized, stored
from sparsegate.kernels.quantization.formats import ROTATED, rotation_sign

_LEAD = 4096  # bytes fetched ahead of the span being rounded


class Round(NamedTuple):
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
    signs = [rotation_sign(i) * ROTATED**-0.5 for i in range(ROTATED)]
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


def _batched(vectors: list[Lanes], numbers: int) -> list[list[Lanes]]:
    count = numbers // len(vectors[0])
    return [vectors[i : i + count] for i in range(0, len(vectors), count)]


def _choose_scale(code: Code, vectors: list[Lanes]) -> Lanes:
    """AVX2 sums in 16 bits: two products with 8-bit codes, and half of a run's with 4-bit ones.

    The bounds on the sums of the activations' magnitudes leave a half for the rounding of each.
    """
    format = code.isa.format
    most_of_two, most_of_half = (2**15 - 1) // 255 - 1, (2**15 - 1) // 15 - format.span // 4 - 1
    if format.code_bits < 8 and format.run <= 32:  # any bytes fit
        return reduce(Lanes.maximum, (each.abs() for each in vectors)).max() * (1 / 127)
    largest = magnitude = code.zeros
    for each in vectors:
        largest, magnitude = largest.maximum(each.abs() + each.abs().swap(1)), magnitude + each.abs()
    for span in 1, 4, 8:  # all but 2: that leaves the sums of the two halves of each word
        magnitude = magnitude + magnitude.swap(span) if span < code.lanes else magnitude
    return (largest.max() * (1 / most_of_two)).maximum(magnitude.max() * (1 / most_of_half))  # NaN stays


@emitted_kernel
def _round(code: Code, args: Round) -> None:
    format, width, live = code.isa.format, code.integer(args.width), Variable(code.integer(args.rows))
    with code.when(args.offsets):
        live.value = code.load_integer(args.offsets + args.experts * 8)
    for row in claimed_rows(code, args._replace(rows=live.value)):  # type: ignore[arg-type]
        for start in code.range(width, format.span):
            columns = [start + offset for offset in range(0, format.span, code.lanes)]
            vectors = [
                code.first(width - column, get(code, args.x, row, column.at_most(width - code.lanes), None), 0)
                for column in columns
            ]
            for offset in range(0, 4 * format.span, CACHE_LINE):
                code.prefetch(row * args.x.stride + args.x.address + start * code.size(args.x.format) + offset + _LEAD)
            if format.rotated:
                vectors = [each for part in _batched(vectors, ROTATED) for each in _hadamard(code, _signed(code, part))]
            scale = _choose_scale(code, vectors)
            inverse = scale.splat(1) / scale.clamp(min=1e-30)
            rounded = [each * inverse + ROUNDING for each in vectors]
            out = row * args.out.stride + args.out.address + start // format.span * rounded_bytes(format)
            for i, each in enumerate(rounded):
                small = code.builder.trunc(each.bits()[0], ir.VectorType(I8, code.lanes))
                code.builder.store(small, (out + i * code.lanes).pointer(small.type), align=1)
            code.store_number(out + format.span, scale)
            for i, run in enumerate(_batched(rounded, format.run), 1):
                total = sum((each - ROUNDING for each in run), code.zeros)
                code.store_number(out + format.span + 4 * i, total.sum() * scale)


def _dequantize_span(code: Code, line: Int, span: Int, width: Int) -> list[Lanes]:
    builder, format, vectors = code.builder, code.isa.format, list[Lanes]()
    codes, scales, minimums = unpack_span(code, line, span, width)
    for start in range(0, format.span, code.lanes):
        whole = builder.bitcast(codes[start // code.vector_bytes].ir, ir.VectorType(I8, code.vector_bytes))
        integers = builder.zext(cut(code, whole, start % code.vector_bytes, code.lanes), ir.VectorType(I32, code.lanes))
        levels = code.zeros.like(builder.sitofp(integers, code.zeros.ir.type)) - format.zero_point
        numbers = levels * scales[start // format.run]
        vectors.append(numbers - minimums[start // format.run] if minimums else numbers)
    if format.rotated:
        return [each for part in _batched(vectors, ROTATED) for each in _signed(code, _hadamard(code, part))]
    return vectors


@emitted_kernel
def _lookup(code: Code, args: Lookup) -> None:
    width = code.integer(args.width)
    for row in claimed_rows(code, args):
        line = Variable(row)
        with code.when(args.ids):
            wanted = code.load_integer(row * 8 + args.ids)
            line.value = (wanted < 0).select(args.lines, wanted)
            with code.when(line.value > args.lines - 1):
                code.store_integer(code.integer(args.fault), code.integer(1))
                line.value = code.integer(0)
        if not code.isa.weights:
            for format in code.switch(args.table.format, FORMATS):
                for place in code.vectors(width):
                    put(code, args.out, row, *place, get(code, args.table._replace(format=format), line.value, *place))
            continue
        for span in code.range(count_spans(code, width)):
            vectors = _dequantize_span(code, line.value * args.table.stride + args.table.address, span, width)
            for i, each in enumerate(vectors):
                column = span * code.isa.format.span + i * code.lanes
                with code.when(column < width):
                    put(code, args.out, row, column, None, each)


def round_activations(x: Tensor, format: Format, offsets: array[int] | None) -> Matrix:
    """Round contiguous x [R, D] to meet weights of a format: all rows, or the live ones of a sort's `offsets`."""
    size = rounded_bytes(format)
    rounded = memory.empty((x.shape[0], -(-x.shape[1] // format.span) * size), torch.uint8)
    out = Matrix(rounded, size * 256 // format.span, rounded.shape[1], None, 0, BY_ROW)
    launch(_round, x, format, offsets=offsets, experts=len(offsets or ()) - 2, x=packed(x), out=out)
    return out


def dequantize(stack: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    """The numbers that quantised weights stand for."""
    table, out = strided(stack.blocks.flatten(0, -2)), memory.empty(stack.shape, dtype)
    launch(_lookup, out, stack.format, ids=None, lines=0, fault=None, table=table, out=packed(out))
    return out


def lookup(ids: Tensor, table: Tensor) -> Tensor:
    """The rows `ids` [...] of a table [V, D], quantised or not, in fp32."""
    ids, format, fault = contiguous(ids, torch.int64), table.format if is_quantized(table) else None, fault_flag()
    lines, width = table.shape
    out = memory.empty((*ids.shape, width), torch.float32)
    launch(_lookup, out, format, ids=ids, lines=lines, fault=fault, table=strided(stored(table)), out=packed(out))
    if fault[0]:
        bad = ids[(ids < 0) | (ids >= lines)][0].item()
        raise IndexError(f"the id {bad} is not in the vocabulary; use 0 to {lines - 1}.")
    return out
