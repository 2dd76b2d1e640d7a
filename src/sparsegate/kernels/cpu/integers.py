"""The integer forms of the innermost loops, for quantised weights on the right and rounded activations on the left.

A word holds four bytes. Sums are exact integers within each run that shares a scale, and are then scaled into fp32.
For each of the format's spans, with every number in fp32,

    activations     [signed bytes] [their scale] [for each run, the scale times its sum]
    packed left     [tile rows] [activations]
    packed right    [words of codes, a byte each; then each run's scale; then any minimums] [tile columns]
"""

from collections.abc import Callable, Sequence

from llvmlite import ir

from sparsegate.kernels.cpu.emit import Code, Totals, Variable
from sparsegate.kernels.cpu.isa import Quads
from sparsegate.kernels.cpu.lanes import F32, I8, I16, Int, Lanes, call, transpose
from sparsegate.kernels.cpu.unpacking import unpack_span
from sparsegate.kernels.cpu.workspace import LEFT, RIGHT
from sparsegate.kernels.quantization import Format


def rounded_bytes(format: Format) -> int:
    """The size of a span of activations."""
    return format.span + 4 + 4 * format.runs


def packed_words(format: Format) -> int:
    """The size of a span of one packed column."""
    return format.span // 4 + format.runs * (1 + format.has_minimums)


def _quads(code: Code) -> Quads:
    assert code.isa.quads
    return code.isa.quads


def _is_flipped(code: Code) -> bool:
    """Whether 128 is taken off each code, for an instruction that reads them as signed."""
    return _quads(code).signed and code.isa.format.code_bits == 8


def _operands(code: Code, codes: Sequence[Lanes]) -> list[Lanes]:
    flip = code.zeros.bits()[1](-0x7F7F7F80)  # 0x80808080
    return [each.like(code.builder.xor(each.bits()[0], flip)) if _is_flipped(code) else each for each in codes]


def _stays_halved(code: Code) -> bool:
    """Whether a run's sums are kept in 16 bits. Activations are rounded so that they fit."""
    return _quads(code).halved and code.isa.format.code_bits <= 4


def _widen(code: Code, halves: ir.Value) -> ir.Value:
    ones = halves.type([1] * halves.type.count)
    return call(code.builder, "llvm.x86.avx2.pmadd.wd", code.zeros.bits()[0].type, halves, ones)


def add_quads(code: Code, total: Lanes, codes: Lanes, values: Lanes) -> Lanes:
    """Add the products of four codes and four signed bytes to each lane's integer sum."""
    builder, quads, sums = code.builder, _quads(code), total.bits()[0]
    operands = [builder.bitcast(each.ir, ir.VectorType(I8, 4 * code.lanes)) for each in (codes, values)]
    if "dotprod" in code.isa.features:
        # Numba's target has only what LLVM's probe reports. llvmlite's own `add` takes no attribute with a value.
        set.add(builder.function.attributes, '"target-features"="+neon,+dotprod"')
    if not quads.halved:
        return total.like(call(builder, quads.intrinsic, sums.type, sums, *operands))
    halves = call(builder, quads.intrinsic, ir.VectorType(I16, 2 * code.lanes), *operands)
    products = halves if _stays_halved(code) else _widen(code, halves)
    return total.like(builder.add(builder.bitcast(sums, products.type), products))


def _side_by_side(values: Sequence[Lanes], lanes: int) -> Lanes:
    """A vector with so many lanes of each of the values, which fill their own vectors."""
    joined, size = values[0], len(values[0])
    for number, value in enumerate(values[1:], 1):
        joined = joined.shuffle(value, [lane + size * (lane // lanes == number) for lane in range(size)])
    return joined


def _scaled(
    code: Code, sums: Lanes, row: Int, runs: Sequence[Int | int], factors: Sequence[Lanes], lanes: int = 1
) -> Lanes:
    """Integer sums with a span of activations, as floats.

    Args:
        runs: those that the sums are of, each spread over so many `lanes`.
        factors: the weights' scales for those lanes, and their minimums if they have any.
    """
    format, integers = code.isa.format, sums.bits()[0]
    if _stays_halved(code):
        integers = _widen(code, code.builder.bitcast(integers, ir.VectorType(I16, 2 * code.lanes)))
    floats = sums.like(code.builder.sitofp(integers, ir.VectorType(F32, code.lanes)))
    totals = _side_by_side([code.broadcast(row + format.span + 4 + run * 4) for run in runs], lanes).fenced()
    zero_point = format.zero_point - 128 * _is_flipped(code)
    scaled = (floats * code.broadcast(row + format.span) - totals * (zero_point / lanes)) * factors[0]
    return scaled - totals * (1 / lanes) * factors[1] if format.has_minimums else scaled


def count_spans(code: Code, depth: Int) -> Int:
    return (depth + (code.isa.format.span - 1)) // code.isa.format.span


def pack_spans(code: Code, space: Int, side: Int, lines: list[Int], strip: Int, depth: Int) -> None:
    """Pack L lines, which are the block's `strip`."""
    rows, vectors, lanes, spans = code.isa.rows, code.isa.vectors, code.lanes, count_spans(code, depth)
    size, length = rounded_bytes(code.isa.format), packed_words(code.isa.format)

    def unpacked(line: Int, span: Int) -> list[Lanes]:
        codes, scales, minimums = unpack_span(code, line, span, depth)
        numbers = [*scales, *minimums]
        factors = [_side_by_side(numbers[i : i + lanes], 1) for i in range(0, len(numbers), lanes)]
        return _operands(code, codes) + factors

    for to in code.switch(side, (LEFT, RIGHT)):
        if to == LEFT:
            for i, line in enumerate(lines):
                row = strip * lanes + i
                for span in code.range(spans):
                    place = ((row // rows * spans + span) * rows + row % rows) * size
                    code.copy(space + LEFT + place, line + span * size, code.integer(size))
            continue
        for span in code.range(spans):
            squares = zip(*(unpacked(line, span) for line in lines), strict=True)
            words = [word for square in squares for word in transpose(square)]
            first = (strip // vectors * spans + span) * length
            for i, word in enumerate(words[:length]):
                code.store(space + RIGHT + ((first + i) * vectors + strip % vectors) * code.vector_bytes, word)


def add_tile(code: Code, totals: Totals, left: Int, right: Int, depth: Int, fetch: Callable[[], None]) -> None:
    """Add the product of packed operands to a tile of totals."""
    isa, format, step = code.isa, code.isa.format, code.isa.vectors * code.vector_bytes
    size, words = rounded_bytes(format), format.run // 4
    code.align_spills()  # the integer sums take the registers, so the totals live on the stack
    for span in code.range(count_spans(code, depth)):
        rows = [left + span * (isa.rows * size) + i * size for i in range(len(totals))]
        panel = right + span * (packed_words(format) * step)
        # Out of a loop of one turn, LLVM would hoist the activations' scales and spill them.
        for run in code.range(format.runs) if format.runs > 1 else [code.integer(0)]:
            sums = [[Variable(code.zeros) for _ in line] for line in totals]
            for start in code.range(words, code.lanes):
                fetch()
                for word in code.range(min(code.lanes, words)):  # unrolled, LLVM would reorder these sums and spill
                    k = run * words + start + word
                    columns = [code.load(panel + k * step + i * code.vector_bytes) for i in range(isa.vectors)]
                    for row, line in zip(rows, sums, strict=True):
                        values = code.broadcast(row + k * 4)
                        for total, column in zip(line, columns, strict=True):
                            total.value = add_quads(code, total.value, column, values)
            places = [panel + (run + k) * step for k in range(format.span // 4, packed_words(format), format.runs)]
            for row, line, outputs in zip(rows, sums, totals, strict=True):
                for i, (total, output) in enumerate(zip(line, outputs, strict=True)):
                    factors = [code.load(place + i * code.vector_bytes) for place in places]
                    output.value += _scaled(code, total.value, row, [run], factors)


def add_dots(
    code: Code, totals: Totals, rows: list[Int], lines: list[Int], depth: Int, fetch: Callable[[int], None]
) -> None:
    """Add each row's product with each line to the lanes of `totals[line][row]`."""
    format, size = code.isa.format, rounded_bytes(code.isa.format)
    # One vector of sums serves a part of a span: a run, or as many short runs as fill a vector.
    part = max(format.run, code.vector_bytes)
    runs, span_bytes = part // format.run, format.row_bytes(format.span)

    def multiply(line: Int, span: Int) -> list[list[Lanes]]:
        sums = [[code.zeros for _ in rows] for _ in range(format.span // part)]
        for i, codes in enumerate(_operands(code, unpack_span(code, line, span, depth).codes)):
            of_part = sums[i * code.vector_bytes // part]
            for j, row in enumerate(rows):
                of_part[j] = add_quads(code, of_part[j], codes, code.load(row + span * size + i * code.vector_bytes))
        return sums

    def scale(line: Int, span: Int, sums: list[list[Lanes]], outputs: list[Variable[Lanes]]) -> None:
        _, *numbers = unpack_span(code, line, span, depth)  # LLVM drops the half that each of these two leaves unused
        for first, of_part in zip(range(0, format.runs, runs), sums, strict=True):
            lanes = code.lanes // runs
            factors = [_side_by_side(each[first : first + runs], lanes) for each in numbers if each]
            for row, total, output in zip(rows, of_part, outputs, strict=True):
                output.value += _scaled(code, total, row + span * size, range(first, first + runs), factors, lanes)

    if len(rows) > 1 or part < format.span:
        for span in code.range(count_spans(code, depth)):
            fetch(span_bytes)
            for line, outputs in zip(lines, totals, strict=True):
                scale(line, span, multiply(line, span), outputs)
        return
    # One sum for each line is too few chains to fill the processor, so each is scaled a turn after it is multiplied.
    last, pending = count_spans(code, depth) - 1, [Variable(multiply(line, code.integer(0))[0][0]) for line in lines]
    fetch(span_bytes)
    for span in code.range(last):
        fetch(span_bytes)
        for line, total, outputs in zip(lines, pending, totals, strict=True):
            scale(line, span, [[total.value]], outputs)
        for line, total in zip(lines, pending, strict=True):
            total.value = multiply(line, span + 1)[0][0]
    for line, total, outputs in zip(lines, pending, totals, strict=True):
        scale(line, last, [[total.value]], outputs)
