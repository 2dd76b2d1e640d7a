"""The log of a softmax's denominator, and the gradient of a cross-entropy, with no fp32 copy of the logits."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sparsegate.kernels.cpu import memory
from sparsegate.kernels.cpu.emit import Code, Variable
from sparsegate.kernels.cpu.matrix import ABSENT, Matrix
from sparsegate.kernels.cpu.rowwise.rows import claimed_rows, get, launch, put
from sparsegate.kernels.cpu.runtime import Variant, emitted_kernel
from sparsegate.kernels.cpu.tensors import contiguous, packed


class Softmax(NamedTuple):
    next_task: int
    cpu: Variant
    rows: int
    width: int
    logits: Matrix
    out: Matrix
    # The addresses of a value per row:
    shifts: int  # fp32, subtracted from the logits
    scales: int  # fp32
    targets: int  # int64, only ever compared


@emitted_kernel
def _sums(code: Code, job: Softmax) -> None:
    """Writes each row's largest logit to `shifts`, and the sum of exp(logit - largest) to `scales`."""
    for row in claimed_rows(code, job):
        top, total = Variable(code.zeros.splat(-math.inf)), Variable(code.zeros)
        for column, count in code.vectors(job.width):
            top.value = top.value.maximum(code.first(count, get(code, job.logits, row, column, count), -math.inf))
        shift = top.value.max()
        for column, count in code.vectors(job.width):
            total.value += code.first(count, (get(code, job.logits, row, column, count) - shift).exp(), 0)
        code.store_number(row * 4 + job.shifts, shift)
        code.store_number(row * 4 + job.scales, total.value.sum())


@emitted_kernel
def _gradient(code: Code, job: Softmax) -> None:
    """Writes scale * (exp(logit - shift) - 1 at the target)."""
    for row in claimed_rows(code, job):
        shift, scale = code.broadcast(row * 4 + job.shifts), code.broadcast(row * 4 + job.scales)
        target = code.load_integer(row * 8 + job.targets)
        for column, count in code.vectors(job.width):
            probs = (get(code, job.logits, row, column, count) - shift).exp()
            put(code, job.out, row, column, count, (probs - code.one_hot(target - column)) * scale)


def logsumexp(logits: Tensor) -> Tensor:
    """[T, V] -> fp32 [T]."""
    logits, (tops, sums) = contiguous(logits), logits.new_empty(2, len(logits), dtype=torch.float32)
    launch(_sums, *logits.shape, *packed(logits), *ABSENT, tops.data_ptr(), sums.data_ptr(), 0)
    return tops + sums.log()


def cross_entropy_backward(grad: Tensor, logits: Tensor, logsumexps: Tensor, targets: Tensor) -> Tensor:
    """The gradient of the logits [T, V], given that of each row's loss."""
    logits, out = contiguous(logits), memory.empty(logits.shape, logits.dtype)
    by_row = contiguous(logsumexps), contiguous(grad, torch.float32), contiguous(targets, torch.int64)
    launch(_gradient, *logits.shape, *packed(logits), *packed(out), *(each.data_ptr() for each in by_row))
    return out
