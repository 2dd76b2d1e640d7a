"""The integer forms of the innermost loops, for quantised weights on the right and `ENCODED` rows on the left.

A word holds four bytes. Sums are exact integers within a group of 128, and are then scaled into fp32. Packed, for each
group,

    left     [tile rows] [an encoded group]
    right    [32 words of codes, a byte each, then their fp32 scale] [tile columns]
"""

from collections.abc import Callable

from llvmlite import ir

from sparsegate.kernels.cpu.emit import Code, Totals, Variable
from sparsegate.kernels.cpu.isa import Quads
from sparsegate.kernels.cpu.lanes import F32, I8, I16, Int, Lanes, call, transpose
from sparsegate.kernels.cpu.matrix import CODES4, CODES8, ENCODED_BYTES, code_bytes
from sparsegate.kernels.cpu.workspace import LEFT, RIGHT
from sparsegate.kernels.quantization import GROUP

WORDS = GROUP // 4
PACKED_BYTES = GROUP + 4


def _quads(code: Code) -> Quads:
    assert code.isa.quads
    return code.isa.quads


def _middle(code: Code, format: int) -> float:
    return 7.5 if format == CODES4 else -0.5 if _quads(code).signed else 127.5


def load_scale(code: Code, group: Int, format: int) -> Lanes:
    """The bf16 number that ends a group is the high half of the word that ends it."""
    bits, constant = code.broadcast(group + (code_bytes(format) - 4)).fenced().bits()
    return code.zeros.like(code.builder.and_(bits, constant(-1 << 16)))


def _load_codes(code: Code, group: Int, format: int) -> list[Lanes]:
    """A group's codes, a byte each."""
    builder, (_, constant) = code.builder, code.zeros.bits()
    stored = [code.load(group + offset).bits()[0] for offset in range(0, code_bytes(format) - 2, code.vector_bytes)]
    if format == CODES4:
        mask = constant(0x0F0F0F0F)
        stored = [builder.and_(builder.lshr(bits, constant(shift)), mask) for shift in (0, 4) for bits in stored]
    elif _quads(code).signed:
        stored = [builder.xor(bits, constant(-0x7F7F7F80)) for bits in stored]  # 0x80808080
    return [code.zeros.like(bits) for bits in stored]


def _stays_halved(code: Code, format: int) -> bool:
    """Whether a group's sums are kept in 16 bits. `codes.encode` bounds the rows so that they fit."""
    return _quads(code).halved and format == CODES4


def _widen(code: Code, halves: ir.Value) -> ir.Value:
    ones = halves.type([1] * halves.type.count)
    return call(code.builder, "llvm.x86.avx2.pmadd.wd", code.zeros.bits()[0].type, halves, ones)


def add_quads(code: Code, total: Lanes, codes: Lanes, values: Lanes, format: int) -> Lanes:
    """Add the products of four codes and four signed bytes to each lane's integer sum."""
    builder, quads, sums = code.builder, _quads(code), total.bits()[0]
    operands = [builder.bitcast(each.ir, ir.VectorType(I8, 4 * code.lanes)) for each in (codes, values)]
    if "dotprod" in code.isa.features:
        # Numba's target has only what LLVM's probe reports. llvmlite's own `add` takes no attribute with a value.
        set.add(builder.function.attributes, '"target-features"="+neon,+dotprod"')
    if not quads.halved:
        return total.like(call(builder, quads.intrinsic, sums.type, sums, *operands))
    halves = call(builder, quads.intrinsic, ir.VectorType(I16, 2 * code.lanes), *operands)
    products = halves if _stays_halved(code, format) else _widen(code, halves)
    return total.like(builder.add(builder.bitcast(sums, products.type), products))


def _to_float(code: Code, total: Lanes, format: int) -> Lanes:
    sums = total.bits()[0]
    if _stays_halved(code, format):
        sums = _widen(code, code.builder.bitcast(sums, ir.VectorType(I16, 2 * code.lanes)))
    return total.like(code.builder.sitofp(sums, ir.VectorType(F32, code.lanes)))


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
                starts = [line + group * code_bytes(case) for line in lines]
                by_line = [[*_load_codes(code, start, case), load_scale(code, start, case)] for start in starts]
                words = [word for square in zip(*by_line, strict=True) for word in transpose(square)]
                first = (strip // vectors * groups + group) * (WORDS + 1)
                for i, word in enumerate(words[: WORDS + 1]):
                    code.store(space + RIGHT + ((first + i) * vectors + strip % vectors) * code.vector_bytes, word)


def _scaled(code: Code, total: Lanes, row: Int, format: int, lanes: int = 1) -> Lanes:
    """A group's integer sums with the encoded `row`, spread over so many lanes, in units of the weights' scale."""
    bias = code.broadcast(row + GROUP + 4).fenced() * (_middle(code, format) / lanes)
    return _to_float(code, total, format) * code.broadcast(row + GROUP) - bias


def add_tile(
    code: Code, totals: Totals, left: Int, right: Int, depth: Int, format: Int, fetch: Callable[[], None]
) -> None:
    """Add the product of packed operands to a tile of totals."""
    isa, step = code.isa, code.isa.vectors * code.vector_bytes
    code.align_spills()  # the integer sums take the registers, so the totals live on the stack
    for case in code.switch(format, (CODES8, CODES4)):
        for group in code.range(depth // GROUP):
            rows = [left + group * (isa.rows * ENCODED_BYTES) + i * ENCODED_BYTES for i in range(len(totals))]
            panel = right + group * ((WORDS + 1) * step)
            sums = [[Variable(code.zeros) for _ in line] for line in totals]
            for start in code.range(WORDS, code.lanes):
                fetch()
                for word in code.range(code.lanes):  # unrolled, LLVM would reorder these integer sums and spill
                    k = start + word
                    columns = [code.load(panel + k * step + i * code.vector_bytes) for i in range(isa.vectors)]
                    for row, line in zip(rows, sums, strict=True):
                        values = code.broadcast(row + k * 4)
                        for total, column in zip(line, columns, strict=True):
                            total.value = add_quads(code, total.value, column, values, case)
            for row, line, outputs in zip(rows, sums, totals, strict=True):
                for i, (total, output) in enumerate(zip(line, outputs, strict=True)):
                    scales = code.load(panel + WORDS * step + i * code.vector_bytes)
                    output.value += _scaled(code, total.value, row, case) * scales


def add_dots(
    code: Code, totals: Totals, rows: list[Int], lines: list[Int], depth: Int, format: int, fetch: Callable[[int], None]
) -> None:
    """Add each row's product with each line to the lanes of `totals[line][row]`."""

    def multiply(line: Int, group: Int) -> list[Lanes]:
        sums = [code.zeros for _ in rows]
        for i, codes in enumerate(_load_codes(code, line + group * code_bytes(format), format)):
            values = [code.load(row + group * ENCODED_BYTES + i * code.vector_bytes) for row in rows]
            sums = [add_quads(code, total, codes, each, format) for total, each in zip(sums, values, strict=True)]
        return sums

    def scale(line: Int, group: Int, sums: list[Lanes], outputs: list[Variable[Lanes]]) -> None:
        factor = load_scale(code, line + group * code_bytes(format), format)
        for row, total, output in zip(rows, sums, outputs, strict=True):
            output.value += _scaled(code, total, row + group * ENCODED_BYTES, format, code.lanes) * factor

    if len(rows) > 1:
        for group in code.range(depth // GROUP):
            fetch(code_bytes(format))
            for line, outputs in zip(lines, totals, strict=True):
                scale(line, group, multiply(line, group), outputs)
        return
    # One row has too few chains to fill the processor, so each group is scaled a turn after it is multiplied.
    last, pending = depth // GROUP - 1, [Variable(*multiply(line, code.integer(0))) for line in lines]
    fetch(code_bytes(format))
    for group in code.range(last):
        fetch(code_bytes(format))
        for line, total, outputs in zip(lines, pending, totals, strict=True):
            scale(line, group, [total.value], outputs)
        for line, total in zip(lines, pending, strict=True):
            (total.value,) = multiply(line, group + 1)
    for line, total, outputs in zip(lines, pending, totals, strict=True):
        scale(line, last, [total.value], outputs)
