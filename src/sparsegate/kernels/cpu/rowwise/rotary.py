"""Rotary positions (arXiv:2104.09864), pairing channel i of a head with channel i + half."""

from typing import NamedTuple

from torch import Tensor

from sparsegate.kernels.cpu import memory
from sparsegate.kernels.cpu.emit import Code
from sparsegate.kernels.cpu.matrix import Matrix
from sparsegate.kernels.cpu.rowwise.rows import claimed_rows, get, launch, put
from sparsegate.kernels.cpu.runtime import Variant, emitted_kernel
from sparsegate.kernels.cpu.tensors import contiguous, packed


class Rotary(NamedTuple):
    next_task: int
    cpu: Variant
    rows: int
    width: int
    turned: int  # the first so many heads turn, and the rest are copied
    half: int
    positions: int
    x: Matrix
    out: Matrix
    cos: Matrix
    sin: Matrix


@emitted_kernel
def _rotate(code: Code, job: Rotary) -> None:
    turned = code.integer(job.turned) * job.half * 2
    for row in claimed_rows(code, job):
        for head in code.range(turned, 2 * job.half):
            for i, count in code.vectors(job.half):
                cos, sin = (get(code, table, row % job.positions, i, count) for table in (job.cos, job.sin))
                low, high = (get(code, job.x, row, head + i + shift, count) for shift in (0, job.half))
                put(code, job.out, row, head + i, count, low * cos - high * sin)
                put(code, job.out, row, head + i + job.half, count, high * cos + low * sin)
        for i, count in code.vectors(code.integer(job.width) - turned):
            put(code, job.out, row, turned + i, count, get(code, job.x, row, turned + i, count))


def rotate(x: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    """Turn the first `heads` of x [..., L, H, head_dim] by angles [L, head_dim / 2], or [..., L, head_dim / 2]."""
    x, cos, sin, out = contiguous(x).flatten(-2), contiguous(cos), contiguous(sin), memory.empty(x.shape, x.dtype)
    positions, half = cos.shape[:-1].numel(), cos.shape[-1]
    matrices = *packed(x), *packed(out.flatten(-2)), *packed(cos), *packed(sin)
    launch(_rotate, x.shape[:-1].numel(), x.shape[-1], heads, half, positions, *matrices)
    return out
