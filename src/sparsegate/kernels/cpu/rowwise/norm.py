"""RMSNorm (arXiv:1910.07467), computed in fp32."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsegate.kernels.cpu import memory
from sparsegate.kernels.cpu.emit import Code, Variable
from sparsegate.kernels.cpu.lanes import Int, Lanes, float_bits
from sparsegate.kernels.cpu.matrix import ABSENT, Matrix
from sparsegate.kernels.cpu.rowwise.rows import RUN_OF_ROWS, claimed_rows, get, launch, put
from sparsegate.kernels.cpu.runtime import Variant, emitted_kernel
from sparsegate.kernels.cpu.tensors import contiguous, packed


class Norm(NamedTuple):
    next_task: int
    cpu: Variant
    rows: int
    width: int
    eps: int  # the bits of an fp32 number
    x: Matrix
    weight: Matrix
    out: Matrix  # or the gradient of x
    grad: Matrix
    d_weight: Matrix  # zeros: a partial sum for each run of rows


def _mean_product(code: Code, job: Norm, *factors: tuple[Matrix, Int | int]) -> Lanes:
    total = Variable(code.zeros)
    for column, count in code.vectors(job.width):
        first, *others = (get(code, *factor, column, count) for factor in factors)
        for other in others:
            first *= other
        total.value += first
    return total.value.sum() / code.number(job.width)


def _inverse_rms(code: Code, job: Norm, row: Int) -> Lanes:
    return (_mean_product(code, job, (job.x, row), (job.x, row)) + code.from_bits(job.eps)).rsqrt()


@emitted_kernel
def _forward(code: Code, job: Norm) -> None:
    for row in claimed_rows(code, job):
        scale = _inverse_rms(code, job, row)
        for place in code.vectors(job.width):
            put(code, job.out, row, *place, get(code, job.x, row, *place) * scale * get(code, job.weight, 0, *place))


@emitted_kernel
def _backward(code: Code, job: Norm) -> None:
    for row in claimed_rows(code, job):
        scale, run = _inverse_rms(code, job, row), row // RUN_OF_ROWS
        along = _mean_product(code, job, (job.grad, row), (job.weight, 0), (job.x, row)) * scale
        for place in code.vectors(job.width):
            grad, unit = get(code, job.grad, row, *place), get(code, job.x, row, *place) * scale
            put(code, job.out, row, *place, (grad * get(code, job.weight, 0, *place) - unit * along) * scale)
            put(code, job.d_weight, run, *place, get(code, job.d_weight, run, *place) + grad * unit)


def forward(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x, weight, out = contiguous(x), contiguous(weight), memory.empty(x.shape, x.dtype)
    matrices = *packed(x), *packed(weight), *packed(out), *ABSENT, *ABSENT
    launch(_forward, x.shape[:-1].numel(), x.shape[-1], float_bits(eps), *matrices)
    return out


def backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    grad, x, weight, rows = contiguous(grad), contiguous(x), contiguous(weight), x.shape[:-1].numel()
    d_x, d_weight = (
        memory.empty(x.shape, x.dtype),
        x.new_zeros(-(-rows // RUN_OF_ROWS), len(weight), dtype=torch.float32),
    )
    matrices = *packed(x), *packed(weight), *packed(d_x), *packed(grad), *packed(d_weight)
    launch(_backward, rows, x.shape[-1], float_bits(eps), *matrices)
    return d_x, d_weight.sum(0).to(weight.dtype)
