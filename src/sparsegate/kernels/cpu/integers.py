"""The integer forms of the innermost loops, for quantised weights on the right and `ENCODED` rows on the left.

A word holds four bytes. Sums are exact integers within a group of 128, and are then scaled into fp32. Where the
instruction takes only 4-bit codes without overflow, 8-bit codes pass as two *planes*, their low and high halves.
Packed, for each group,

    left     [tile rows] [an encoded group]
    right    [planes] [32 words, then the plane's fp32 scale] [tile columns]
"""

from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from sparsegate.kernels.cpu.emit import Code, Variable
from sparsegate.kernels.cpu.isa import Quads
from sparsegate.kernels.cpu.lanes import F32, I8, I16, Int, Lanes, call, transpose
from sparsegate.kernels.cpu.matrix import CODES4, CODES8, ENCODED_BYTES, code_bytes
from sparsegate.kernels.cpu.workspace import LEFT, RIGHT
from sparsegate.kernels.quantization import GROUP

WORDS = GROUP // 4
PLANE_BYTES = GROUP + 4


class Plane(NamedTuple):
    """Part of a group of weights: `(code - middle) * scale`."""

    vectors: list[Lanes]
    scale: Lanes


def _quads(code: Code) -> Quads:
    assert code.isa.quads
    return code.isa.quads


def planes(code: Code, format: Int | int) -> Int:
    return (code.integer(format) > CODES8).select(1, 8 // _quads(code).bits)


def _middle(code: Code, format: Int | int) -> Lanes:
    quads = _quads(code)
    whole_bytes = -0.5 if quads.signed else 2 ** (quads.bits - 1) - 0.5
    return (code.number(format) - CODES8).if_(">", 0, 7.5, whole_bytes)


def load_scale(code: Code, group: Int, format: int) -> Lanes:
    """The bf16 number that ends a group is the high half of the word that ends it."""
    bits, constant = code.broadcast(group + (code_bytes(format) - 4)).bits()
    return code.zeros.like(code.builder.and_(bits, constant(-1 << 16)))


def _load_planes(code: Code, group: Int, format: int) -> list[Plane]:
    builder, quads, scale = code.builder, _quads(code), load_scale(code, group, format)
    stored = [code.load(group + offset).bits() for offset in range(0, code_bytes(format) - 2, code.vector_bytes)]
    if format == CODES8 and quads.bits == 8:
        flip = -0x7F7F7F80 if quads.signed else 0  # 0x80808080
        return [Plane([scale.like(builder.xor(bits, constant(flip))) for bits, constant in stored], scale)]
    low, high = (
        [
            scale.like(builder.and_(builder.lshr(bits, constant(shift)), constant(0x0F0F0F0F)))
            for bits, constant in stored
        ]
        for shift in (0, 4)
    )
    return [Plane(low + high, scale)] if format == CODES4 else [Plane(low, scale), Plane(high, scale * 16)]


def add_quads(code: Code, total: Lanes, codes: Lanes, values: Lanes) -> Lanes:
    """Add the products of four codes and four signed bytes to each lane's integer sum."""
    builder, quads = code.builder, _quads(code)
    operands = [builder.bitcast(each.ir, ir.VectorType(I8, 4 * code.lanes)) for each in (codes, values)]
    if quads.bits == 8:
        return total.like(call(builder, quads.intrinsic, total.bits()[0].type, total.bits()[0], *operands))
    halves = ir.VectorType(I16, 2 * code.lanes)
    return total.like(builder.add(builder.bitcast(total.ir, halves), call(builder, quads.intrinsic, halves, *operands)))


def _to_float(code: Code, total: Lanes) -> Lanes:
    builder, sums = code.builder, total.bits()[0]
    if _quads(code).bits == 4:
        halves = ir.VectorType(I16, 2 * code.lanes)
        sums = call(
            builder, "llvm.x86.avx2.pmadd.wd", sums.type, builder.bitcast(sums, halves), halves([1] * halves.count)
        )
    return total.like(builder.sitofp(sums, ir.VectorType(F32, code.lanes)))


def pack_groups(
    code: Code, space: Int, side: Int, lines: list[Int], format: Int | int, strip: Int, groups: Int
) -> None:
    """Pack L lines, which are the block's `strip`."""
    rows, vectors = code.isa.rows, code.isa.vectors
    for to in code.switch(side, (LEFT, RIGHT)):
        if to == LEFT:
            for i, line in enumerate(lines):
                row = strip * code.lanes + i
                for group in code.range(groups):
                    place = ((row // rows * groups + group) * rows + row % rows) * ENCODED_BYTES
                    code.copy(space + LEFT + place, line + group * ENCODED_BYTES, code.integer(ENCODED_BYTES))
            continue
        for case in code.switch(format, (CODES8, CODES4)):
            for group in code.range(groups):
                by_line = [_load_planes(code, line + group * code_bytes(case), case) for line in lines]
                for number, plane in enumerate(zip(*by_line, strict=True)):
                    squares = zip(*([*each.vectors, each.scale] for each in plane), strict=True)
                    words = [word for square in squares for word in transpose(square)]
                    start = ((strip // vectors * groups + group) * len(by_line[0]) + number) * (WORDS + 1)
                    for i, word in enumerate(words[: WORDS + 1]):
                        code.store(space + RIGHT + ((start + i) * vectors + strip % vectors) * code.vector_bytes, word)


def add_tile(
    code: Code,
    totals: list[list[Variable[Lanes]]],
    left: Int,
    right: Int,
    depth: Int,
    format: Int,
    fetch: Callable[[], None],
) -> None:
    """Add the product of packed operands to a tile of totals."""
    isa, count, middle = code.isa, planes(code, format), _middle(code, format)
    step = isa.vectors * code.vector_bytes
    for number in code.range(depth // GROUP * count):
        rows = [
            left + (number >> count - 1) * (isa.rows * ENCODED_BYTES) + i * ENCODED_BYTES for i in range(len(totals))
        ]
        panel = right + number * ((WORDS + 1) * step)
        sums = [[Variable(code.zeros) for _ in line] for line in totals]
        for start in code.range(WORDS, code.lanes):
            fetch()
            for word in code.range(code.lanes):  # unrolled, LLVM would reorder these integer sums and spill
                k = start + word
                columns = [code.load(panel + k * step + i * code.vector_bytes) for i in range(isa.vectors)]
                for row, line in zip(rows, sums, strict=True):
                    values = code.broadcast(row + k * 4)
                    for total, column in zip(line, columns, strict=True):
                        total.value = add_quads(code, total.value, column, values)
        for row, line, outputs in zip(rows, sums, totals, strict=True):
            scale, bias = code.broadcast(row + GROUP), code.broadcast(row + GROUP + 4) * middle
            for i, (total, output) in enumerate(zip(line, outputs, strict=True)):
                weight_scales = code.load(panel + WORDS * step + i * code.vector_bytes)
                output.value += (_to_float(code, total.value) * scale - bias) * weight_scales


def add_dots(
    code: Code,
    totals: list[list[Variable[Lanes]]],
    rows: list[Int],
    lines: list[Int],
    depth: Int,
    format: int,
    fetch: Callable[[int], None],
) -> None:
    """Add each row's product with each line to the lanes of `totals[line][row]`."""
    middle = _middle(code, format) * (1 / code.lanes)
    for group in code.range(depth // GROUP):
        fetch(code_bytes(format))
        starts = [row + group * ENCODED_BYTES for row in rows]
        for line, outputs in zip(lines, totals, strict=True):
            for plane in _load_planes(code, line + group * code_bytes(format), format):
                for start, output in zip(starts, outputs, strict=True):
                    total = code.zeros
                    for i, codes in enumerate(plane.vectors):
                        total = add_quads(code, total, codes, code.load(start + i * code.vector_bytes))
                    scale, bias = code.broadcast(start + GROUP), code.broadcast(start + GROUP + 4) * middle
                    output.value += (_to_float(code, total) * scale - bias) * plane.scale
