"""The activation and its derivative, applied to a task's sums while they are still in cache."""

from collections.abc import Sequence

from sparsegate.kernels.cpu.emit import FLOAT32, Code, Variable
from sparsegate.kernels.cpu.lanes import Int, Lanes
from sparsegate.kernels.cpu.runtime import Kernel, ceil_div, emitted
from sparsegate.kernels.cpu.tasks import STRIP, Buffers, GroupedMatmul
from sparsegate.kernels.cpu.workspace import SUMS_STRIDE


def _places(code: Code, width: Int | int, column: Int, count: Int | None) -> list[tuple[Int, Int | None]]:
    """The vectors of a row of pre-activations, as (start, count), behind one vector of the activation."""
    if not code.activation.interleaved:
        return [(column + part * width, count) for part in range(code.activation.inputs)]
    if count is None:
        return [(column * 2, None), (column * 2 + code.lanes, None)]
    first = (count * 2).at_most(code.lanes)
    return [(column * 2, first), (column * 2 + code.lanes, count * 2 - first)]


def _load_pre(code: Code, row: Int, format: Int | int, width: Int | int, column: Int, count: Int | None) -> list[Lanes]:
    """The gate and, if there is one, up."""
    parts = [code.load(row + at * code.size(format), format, n) for at, n in _places(code, width, column, count)]
    if code.activation.interleaved:
        return [parts[0].shuffle(parts[1], range(first, 2 * code.lanes, 2)) for first in (0, 1)]
    return parts


def _store_pre(code: Code, row: Int, args: Buffers, column: Int, count: Int | None, parts: list[Lanes]) -> None:
    if code.activation.interleaved:
        order = [i // 2 + i % 2 * code.lanes for i in range(2 * code.lanes)]
        parts = [parts[0].shuffle(parts[1], half) for half in (order[: code.lanes], order[code.lanes :])]
    for part, (at, n) in zip(parts, _places(code, args.width, column, count), strict=True):
        code.store(row + at * code.size(args.format), part, args.format, n)


@emitted
def _forward(code: Code, args: Buffers, sums: Int, row: Int, rows: Int, column: Int, columns: Int) -> None:
    if code.activation.interleaved:  # the matmul counted gate and up columns alike
        column, columns = column // 2, columns // 2
    size = code.size(args.format)
    for i in code.range(rows):
        hidden = ((row + i) * args.width + column) * size + args.hidden
        for j, count in code.vectors(columns):
            value = code.activation.value(*_load_pre(code, sums + i * SUMS_STRIDE, FLOAT32, columns, j, count))
            code.store(hidden + j * size, value, args.format, count)


@emitted
def _backward(
    code: Code, args: Buffers, sums: Int, row: Int, rows: Int, column: Int, columns: Int, strips: Int
) -> None:
    size = code.size(args.format)
    for i in code.range(rows):
        hidden, weight = (row + i) * args.width * size, code.broadcast((row + i) * 4 + args.weights)
        pre = hidden * code.activation.inputs
        for strip in code.range(columns, STRIP):
            d_weight = Variable(code.zeros)
            for j, count in code.vectors((columns - strip).at_most(STRIP)):
                at, grad = column + strip + j, code.load(sums + i * SUMS_STRIDE + (strip + j) * 4, count=count)
                inputs = _load_pre(code, pre + args.pre, args.format, args.width, at, count)
                value, slopes = code.activation.value_and_slopes(*inputs)
                d_weight.value += grad * value
                code.store(hidden + args.hidden + at * size, value * weight, args.format, count)
                _store_pre(code, pre + args.d_pre, args, at, count, [grad * weight * slope for slope in slopes])
            code.add_sum(((row + i) * strips + (column + strip) // STRIP) * 4 + args.d_weights, d_weight.value)


@Kernel
def forward(args: Sequence[GroupedMatmul], sums: int, row: int, rows: int, column: int, columns: int) -> None:
    """The sums are pre-activations. Writes `hidden`."""
    _forward(args[0].cpu, args[0].buffers, sums, row, rows, column, columns)


@Kernel
def backward(args: Sequence[GroupedMatmul], sums: int, row: int, rows: int, column: int, columns: int) -> None:
    """The sums are the gradient of the weighted activation. Writes that activation, `d_pre` and `d_weights`."""
    _backward(args[0].cpu, args[0].buffers, sums, row, rows, column, columns, ceil_div(args[0].buffers.width, STRIP))
