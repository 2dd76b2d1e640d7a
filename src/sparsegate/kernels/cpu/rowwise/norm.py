"""RMSNorm (arXiv:1910.07467), computed in fp32."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsegate.kernels.cpu import memory
from sparsegate.kernels.cpu.emit import Code, Variable
from sparsegate.kernels.cpu.lanes import Int, Lanes
from sparsegate.kernels.cpu.matrix import ABSENT, Matrix
from sparsegate.kernels.cpu.rowwise.rows import RUN_OF_ROWS, claimed_rows, get, launch, put
from sparsegate.kernels.cpu.runtime import Float, Variant, emitted_kernel
from sparsegate.kernels.cpu.tensors import by_row, contiguous, packed


class Norm(NamedTuple):
    next_task: int
    cpu: Variant
    rows: int
    width: int
    eps: Float
    x: Matrix
    weight: Matrix
    out: Matrix  # or the gradient of x
    spans: int = 1  # how many runs of `width` numbers, each normed on its own, lie in a row of x
    grad: Matrix = ABSENT
    d_weight: Matrix = ABSENT  # zeros: a partial sum for each run of rows


def _mean_product(code: Code, args: Norm, *factors: tuple[Matrix, Int | int]) -> Lanes:
    total = Variable(code.zeros)
    for column, count in code.vectors(args.width):
        first, *others = (get(code, *factor, column, count) for factor in factors)
        for other in others:
            first *= other
        total.value += first
    return total.value.sum() / code.number(args.width)


def _inverse_rms(code: Code, args: Norm, x: tuple[Matrix, Int]) -> Lanes:
    return (_mean_product(code, args, x, x) + code.from_bits(args.eps)).rsqrt()


@emitted_kernel
def _forward(code: Code, args: Norm) -> None:
    for row in claimed_rows(code, args):
        span = row % args.spans * args.width * code.size(args.x.format)
        x = args.x._replace(address=args.x.address + span), row // args.spans
        scale = _inverse_rms(code, args, x)
        for place in code.vectors(args.width):
            put(code, args.out, row, *place, get(code, *x, *place) * scale * get(code, args.weight, 0, *place))


@emitted_kernel
def _backward(code: Code, args: Norm) -> None:
    for row in claimed_rows(code, args):
        scale, run = _inverse_rms(code, args, (args.x, row)), row // RUN_OF_ROWS
        along = _mean_product(code, args, (args.grad, row), (args.weight, 0), (args.x, row)) * scale
        for place in code.vectors(args.width):
            grad, unit = get(code, args.grad, row, *place), get(code, args.x, row, *place) * scale
            put(code, args.out, row, *place, (grad * get(code, args.weight, 0, *place) - unit * along) * scale)
            put(code, args.d_weight, run, *place, get(code, args.d_weight, run, *place) + grad * unit)


def forward(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Some of the heads [..., H, D] of a wider tensor are read in place."""
    out, spans = memory.empty(x.shape, x.dtype), x.shape[-2] if x.dim() > 2 else 1
    rows = by_row(x, spans * x.shape[-1])
    launch(_forward, x, eps=eps, x=rows, weight=packed(contiguous(weight)), out=packed(out), spans=spans)
    return out


def backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    d_x = memory.empty(x.shape, x.dtype)
    d_weight = x.new_zeros(-(-x.shape[:-1].numel() // RUN_OF_ROWS), len(weight), dtype=torch.float32)
    given = {"x": x, "weight": weight, "grad": grad, "out": d_x, "d_weight": d_weight}
    launch(_backward, x, eps=eps, **{name: packed(contiguous(each)) for name, each in given.items()})
    return d_x, d_weight.sum(0).to(weight.dtype)
