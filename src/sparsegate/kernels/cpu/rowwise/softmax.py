"""The log of a softmax's denominator, and the gradient of a cross-entropy, with no fp32 copy of the logits."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sparsegate.kernels.cpu import memory
from sparsegate.kernels.cpu.emit import Code, Variable
from sparsegate.kernels.cpu.matrix import ABSENT, Matrix
from sparsegate.kernels.cpu.rowwise.rows import claimed_rows, get, launch, put
from sparsegate.kernels.cpu.runtime import Pointer, Variant, emitted_kernel
from sparsegate.kernels.cpu.tensors import contiguous, packed


class Softmax(NamedTuple):
    next_task: int
    cpu: Variant
    rows: int
    width: int
    logits: Matrix
    out: Matrix
    # A value per row:
    shifts: Pointer  # fp32, subtracted from the logits
    scales: Pointer  # fp32
    targets: Pointer  # int64, only ever compared


@emitted_kernel
def _sums(code: Code, args: Softmax) -> None:
    """Writes each row's largest logit to `shifts`, and the sum of exp(logit - largest) to `scales`."""
    for row in claimed_rows(code, args):
        top, total = Variable(code.zeros.splat(-math.inf)), Variable(code.zeros)
        for column, count in code.vectors(args.width):
            top.value = top.value.maximum(code.first(count, get(code, args.logits, row, column, count), -math.inf))
        shift = top.value.max()
        for column, count in code.vectors(args.width):
            total.value += code.first(count, (get(code, args.logits, row, column, count) - shift).exp(), 0)
        code.store_number(row * 4 + args.shifts, shift)
        code.store_number(row * 4 + args.scales, total.value.sum())


@emitted_kernel
def _gradient(code: Code, args: Softmax) -> None:
    """Writes scale * (exp(logit - shift) - 1 at the target)."""
    for row in claimed_rows(code, args):
        shift, scale = code.broadcast(row * 4 + args.shifts), code.broadcast(row * 4 + args.scales)
        target = code.load_integer(row * 8 + args.targets)
        for column, count in code.vectors(args.width):
            probs = (get(code, args.logits, row, column, count) - shift).exp()
            put(code, args.out, row, column, count, (probs - code.one_hot(target - column)) * scale)


def logsumexp(logits: Tensor) -> Tensor:
    """[T, V] -> fp32 [T]."""
    logits, (tops, sums) = contiguous(logits), logits.new_empty(2, len(logits), dtype=torch.float32)
    launch(_sums, logits, logits=packed(logits), out=ABSENT, shifts=tops, scales=sums, targets=None)
    return tops + sums.log()


def cross_entropy_backward(grad: Tensor, logits: Tensor, logsumexps: Tensor, targets: Tensor) -> Tensor:
    """The gradient of the logits [T, V], given that of each row's loss."""
    logits, out = contiguous(logits), memory.empty(logits.shape, logits.dtype)
    launch(
        _gradient,
        logits,
        logits=packed(logits),
        out=packed(out),
        shifts=contiguous(logsumexps),
        scales=contiguous(grad, torch.float32),
        targets=contiguous(targets, torch.int64),
    )
    return out
