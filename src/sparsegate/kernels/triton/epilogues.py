"""What becomes of a finished tile of a matmul, a strip of columns at a time.

An epilogue takes a strip's fp32 sums. With the gate's columns first, a gated matmul has `second` sums, for the same
columns of its other half. `place` is the strip's first row, the row after its expert's last, and its first column. Each
of the `outputs` is a matrix and its map. Pre-activations and their gradient come as a matrix for each half, if they
have halves.
"""

import triton
import triton.language as tl
from triton.tools.ragged_tma import to_ragged_indices

from sparsegate.kernels.activations import Activation

UNGATED, HALVES, INTERLEAVED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


def layout(activation: Activation) -> int:
    return (INTERLEAVED if activation.interleaved else HALVES if activation.gated else UNGATED).value


@triton.jit
def finish(
    total, place, outputs, inputs,
    EPILOGUE: tl.constexpr, FORMULA: tl.constexpr, LAYOUT: tl.constexpr, PARTS: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    if PARTS == 2:
        first, second = _halves(total)
    else:
        first, second = total, total
    share = _by_strips(first, second, place, outputs, inputs, EPILOGUE, FORMULA, LAYOUT, STRIP)
    if inputs is not None:  # going back, each tile has a share of the routing weights' gradient
        _write((inputs.shares, None), (place[0], place[1], place[2] // first.shape[1]), share[:, None])


@triton.jit
def _by_strips(
    total, second, place, outputs, inputs,
    EPILOGUE: tl.constexpr, FORMULA: tl.constexpr, LAYOUT: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    """A whole tile's results would fit neither the registers nor what the operands leave of shared memory."""
    if total.shape[1] > STRIP:
        left, right = _halves(total)
        second_left, second_right = _halves(second)
        further = place[0], place[1], place[2] + left.shape[1]
        share = _by_strips(left, second_left, place, outputs, inputs, EPILOGUE, FORMULA, LAYOUT, STRIP)
        share += _by_strips(right, second_right, further, outputs, inputs, EPILOGUE, FORMULA, LAYOUT, STRIP)
    else:
        share = EPILOGUE(total, second, place, outputs, inputs, FORMULA, LAYOUT)
    return share


@triton.jit
def store(total, second, place, outputs, inputs, FORMULA: tl.constexpr, LAYOUT: tl.constexpr):
    _write(outputs[0], place, total)
    return 0


@triton.jit
def activate(total, second, place, outputs, inputs, FORMULA: tl.constexpr, LAYOUT: tl.constexpr):
    """Writes the activation and, if they are kept, the pre-activations. It reads those rounded, as backward will."""
    gate, up = total.to(outputs[0][0].start.dtype.element_ty), second.to(outputs[0][0].start.dtype.element_ty)
    _write(outputs[1], place, gate)
    _write(outputs[2], place, up)
    if LAYOUT == INTERLEAVED:
        gate, up = _unzip(gate)
        place = place[0], place[1], place[2] // 2
    _write(outputs[0], place, FORMULA(gate.to(tl.float32), up.to(tl.float32)))
    return 0


@triton.jit
def activate_backward(grad, second, place, outputs, inputs, FORMULA: tl.constexpr, LAYOUT: tl.constexpr):
    """Writes the weighted activation and the gradient of the pre-activations. Returns that of the routing weights."""
    zipped = place[0], place[1], 2 * place[2]
    if LAYOUT == INTERLEAVED:
        gate, up = _unzip(_read(inputs.gate, zipped, grad.shape[0], 2 * grad.shape[1]))
    else:
        gate = _read(inputs.gate, place, grad.shape[0], grad.shape[1])
        up = _read(inputs.up, place, grad.shape[0], grad.shape[1])
    value, by_gate, by_up = FORMULA(gate.to(tl.float32), up.to(tl.float32))
    row = place[0] + tl.arange(0, grad.shape[0])
    weight = tl.load(inputs.weights + row, row < place[1], other=0.0)[:, None]
    share = tl.sum(grad * value, 1)  # past the last column `grad` is zero
    _write(outputs[0], place, value * weight)
    grad *= weight
    if LAYOUT == INTERLEAVED:
        _write(outputs[1], zipped, tl.interleave(grad * by_gate, grad * by_up))
    else:
        _write(outputs[1], place, grad * by_gate)
        _write(outputs[2], place, grad * by_up)
    return share


@triton.jit
def _halves(both):
    return tl.split(tl.permute(tl.reshape(both, (both.shape[0], 2, both.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _unzip(both):
    return tl.split(tl.reshape(both, (both.shape[0], both.shape[1] // 2, 2)))


@triton.jit
def _block(matrix, place, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The addresses of a block, and which are its expert's and inside the matrix."""
    row, column = (place[0] + tl.arange(0, ROWS))[:, None], (place[2] + tl.arange(0, COLUMNS))[None, :]
    return matrix.start + row.to(tl.int64) * matrix.stride + column, (row < place[1]) & (column < matrix.width)


@triton.jit
def _read(matrix, place, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at, inside = _block(matrix, place, ROWS, COLUMNS)
    return tl.load(at, inside, other=0.0)


@triton.jit
def _write(output, place, values):
    if output[1] is not None:
        i, j, row = to_ragged_indices(place[0], place[1] - place[0], 0)
        block = tl.reshape(values.to(output[1].dtype), (1, 1, values.shape[0], values.shape[1]))
        output[1].store([i, j, row, place[2]], block)
    elif output[0] is not None:
        at, inside = _block(output[0], place, values.shape[0], values.shape[1])
        tl.store(at, values, inside)
