"""Sums, scalings, casts and copies of rows: one kernel, which stands in for torch's while a pass is recorded."""

from typing import NamedTuple

from torch import Tensor

from sparsegate.kernels.cpu.emit import Code, Variable
from sparsegate.kernels.cpu.lanes import float_bits
from sparsegate.kernels.cpu.matrix import ABSENT, Matrix, line
from sparsegate.kernels.cpu.rowwise.rows import claimed_rows, get, launch, put
from sparsegate.kernels.cpu.runtime import Variant, emitted_kernel
from sparsegate.kernels.cpu.tensors import strided


class Affine(NamedTuple):
    next_task: int
    cpu: Variant
    rows: int
    width: int
    scale: int  # the bits of an fp32 number
    divisor: int  # likewise
    sigmoid: int
    x: Matrix
    base: Matrix
    out: Matrix


@emitted_kernel
def _affine(code: Code, job: Affine) -> None:
    for row in claimed_rows(code, job):
        start = line(code, job.x, row)
        for column, count in code.vectors(job.width):
            base = Variable(code.zeros)
            with code.when(job.base.address):
                base.value = get(code, job.base, row, column, count)
            x = code.load(start + column * code.size(job.x.format), job.x.format, count)
            value = Variable((x * code.from_bits(job.scale) + base.value) / code.from_bits(job.divisor))
            with code.when(job.sigmoid):
                value.value = value.value.sigmoid()
            put(code, job.out, row, column, count, value.value)


def affine(
    out: Tensor,
    x: Tensor,
    base: Tensor | None = None,
    *,
    scale: float = 1,
    divisor: float = 1,
    sigmoid: bool = False,
    index: int = 0,
) -> None:
    """`out = (x[index] * scale + base) / divisor`, or its sigmoid, for matrices whose rows are contiguous."""
    matrices = *strided(x, index), *(ABSENT if base is None else strided(base)), *strided(out)
    launch(_affine, *out.shape, float_bits(scale), float_bits(divisor), sigmoid, *matrices)
