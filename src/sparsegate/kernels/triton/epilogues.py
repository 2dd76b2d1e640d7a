"""What becomes of a finished tile of a matmul.

Each takes the fp32 sums, the tile's rows (64-bit) and which of them are live, its place among the column tiles, the
count of the matmul's columns, and contiguous buffers. With the gate's columns first, a gated matmul has two sums, for
the same columns of each half, and `columns` counts one half. Otherwise `second` is ignored.
"""

import triton
import triton.language as tl

from sparsegate.kernels.activations import Activation

UNGATED, HALVES, INTERLEAVED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


def layout(activation: Activation) -> int:
    return (INTERLEAVED if activation.interleaved else HALVES if activation.gated else UNGATED).value


@triton.jit
def _block(row, live, stride, tile, columns, COLUMNS: tl.constexpr):
    """The offsets of a tile in a buffer, and which lie inside it."""
    column = (tile * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return row[:, None] * stride + column, live[:, None] & (column < columns)


@triton.jit
def _unzip(both):
    return tl.split(tl.reshape(both, (both.shape[0], both.shape[1] // 2, 2)))


@triton.jit
def store(total, second, row, live, tile, columns, buffers, FORMULA: tl.constexpr, LAYOUT: tl.constexpr):
    at, inside = _block(row, live, columns, tile, columns, total.shape[1])
    tl.store(buffers[0] + at, total, inside)


@triton.jit
def activate(total, second, row, live, tile, columns, buffers, FORMULA: tl.constexpr, LAYOUT: tl.constexpr):
    """Buffers: the activation, its width and, if kept, the pre-activations. It reads them rounded, as backward will."""
    hidden, width = buffers[0], buffers[1]
    gate, up = total.to(hidden.dtype.element_ty), second.to(hidden.dtype.element_ty)
    if len(buffers) == 3:
        at, inside = _block(row, live, width if LAYOUT == UNGATED else 2 * width, tile, columns, total.shape[1])
        tl.store(buffers[2] + at, gate, inside)
        if LAYOUT == HALVES:
            tl.store(buffers[2] + width + at, up, inside)
    if LAYOUT == INTERLEAVED:
        gate, up = _unzip(gate)
    at, inside = _block(row, live, width, tile, width, gate.shape[1])
    tl.store(hidden + at, FORMULA(gate.to(tl.float32), up.to(tl.float32)), inside)


@triton.jit
def activate_backward(grad, second, row, live, tile, columns, buffers, FORMULA: tl.constexpr, LAYOUT: tl.constexpr):
    """Buffers: `pre` and the routing weights, then the results, with a share of the weights' gradient per tile."""
    pre, weights, d_pre, weighted, d_weights = buffers
    weight = tl.load(weights + row, live, other=0.0)
    share = _back_by_strips(grad, weight, row, live, tile, columns, pre, d_pre, weighted, FORMULA, LAYOUT)
    tl.store(d_weights + row * tl.cdiv(columns, grad.shape[1]) + tile, share, live)


@triton.jit
def _back_by_strips(
    grad, weight, row, live, tile, columns, pre, d_pre, weighted, FORMULA: tl.constexpr, LAYOUT: tl.constexpr
):
    """A whole tile's values and slopes would not fit the registers, so it is halved until they do."""
    if grad.shape[1] > (16 if LAYOUT == INTERLEAVED else 32) and grad.shape[0] * grad.shape[1] > 2048:
        left, right = tl.split(tl.permute(tl.reshape(grad, (grad.shape[0], 2, grad.shape[1] // 2)), (0, 2, 1)))
        share = _back_by_strips(left, weight, row, live, 2 * tile, columns, pre, d_pre, weighted, FORMULA, LAYOUT)
        share += _back_by_strips(right, weight, row, live, 2 * tile + 1, columns, pre, d_pre, weighted, FORMULA, LAYOUT)
    else:
        share = _back(grad, weight, row, live, tile, columns, pre, d_pre, weighted, FORMULA, LAYOUT)
    return share


@triton.jit
def _back(grad, weight, row, live, tile, columns, pre, d_pre, weighted, FORMULA: tl.constexpr, LAYOUT: tl.constexpr):
    own, own_inside = _block(row, live, columns, tile, columns, grad.shape[1])
    if LAYOUT == INTERLEAVED:
        at, inside = _block(row, live, 2 * columns, tile, 2 * columns, 2 * grad.shape[1])
        gate, up = _unzip(tl.load(pre + at, inside, other=0.0))
    else:
        at, inside = _block(row, live, 2 * columns if LAYOUT == HALVES else columns, tile, columns, grad.shape[1])
        gate = tl.load(pre + at, inside, other=0.0)
        up = tl.load(pre + columns + at, inside, other=0.0) if LAYOUT == HALVES else gate
    value, by_gate, by_up = FORMULA(gate.to(tl.float32), up.to(tl.float32))
    tl.store(weighted + own, value * weight[:, None], own_inside)
    scaled = grad * weight[:, None]
    if LAYOUT == INTERLEAVED:
        tl.store(d_pre + at, tl.interleave(scaled * by_gate, scaled * by_up), inside)
    else:
        tl.store(d_pre + at, scaled * by_gate, inside)
        if LAYOUT == HALVES:
            tl.store(d_pre + columns + at, scaled * by_up, inside)
    return tl.sum(tl.where(own_inside, grad * value, 0.0), 1)
