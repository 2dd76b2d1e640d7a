"""Sums, scalings, gates and copies of rows: kernels that take the place of torch's in a graph."""

from typing import NamedTuple

from torch import Tensor

from sparsegate.kernels.cpu import memory
from sparsegate.kernels.cpu.emit import Code, Variable
from sparsegate.kernels.cpu.matrix import ABSENT, Matrix
from sparsegate.kernels.cpu.rowwise.rows import claimed_rows, get, launch, put
from sparsegate.kernels.cpu.runtime import Float, Variant, emitted_kernel
from sparsegate.kernels.cpu.tensors import by_row


class Affine(NamedTuple):
    next_task: int
    cpu: Variant
    rows: int
    width: int
    scale: Float
    sigmoid: int
    x: Matrix
    base: Matrix
    out: Matrix


@emitted_kernel
def _affine(code: Code, args: Affine) -> None:
    for row in claimed_rows(code, args):
        for place in code.vectors(args.width):
            base = Variable(code.zeros)
            with code.when(args.base.address):
                base.value = get(code, args.base, row, *place)
            value = Variable(get(code, args.x, row, *place) * code.from_bits(args.scale) + base.value)
            with code.when(args.sigmoid):
                value.value = value.value.sigmoid()
            put(code, args.out, row, *place, value.value)


def affine(
    x: Tensor, scale: float = 1, base: Tensor | None = None, *, sigmoid: bool = False, out: Tensor | None = None
) -> Tensor:
    """`x * scale + base`, or its sigmoid, for tensors of one shape."""
    out = memory.empty(x.shape, x.dtype) if out is None else out
    width = x.shape[-1]
    added = ABSENT if base is None else by_row(base, width)
    launch(_affine, x, scale=scale, sigmoid=sigmoid, x=by_row(x, width), base=added, out=by_row(out, width))
    return out


class Gate(NamedTuple):
    next_task: int
    cpu: Variant
    rows: int
    width: int
    silu: int
    x: Matrix
    gates: Matrix
    out: Matrix


@emitted_kernel
def _gate(code: Code, args: Gate) -> None:
    for row in claimed_rows(code, args):
        for place in code.vectors(args.width):
            gates = get(code, args.gates, row, *place)
            value = Variable(get(code, args.x, row, *place) * gates.sigmoid())
            with code.when(args.silu):
                value.value *= gates
            put(code, args.out, row, *place, value.value)


def gate(x: Tensor, gates: Tensor, silu: bool) -> Tensor:
    """`x` times the sigmoid or the SiLU of `gates`, which has its shape."""
    out, width = memory.empty(x.shape, x.dtype), x.shape[-1]
    launch(_gate, x, silu=silu, x=by_row(x, width), gates=by_row(gates, width), out=by_row(out, width))
    return out


def concatenate(parts: list[Tensor]) -> Tensor:
    """Along the last axis."""
    widths = [part.shape[-1] for part in parts]
    out = memory.empty((*parts[0].shape[:-1], sum(widths)), parts[0].dtype)
    for part, target in zip(parts, out.split(widths, -1), strict=True):
        affine(part, out=target)
    return out
