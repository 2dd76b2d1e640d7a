"""Rotary positions (arXiv:2104.09864), pairing channel i of a head with channel i + half."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsegate.kernels.cpu import memory
from sparsegate.kernels.cpu.emit import Code
from sparsegate.kernels.cpu.lanes import Int, call
from sparsegate.kernels.cpu.matrix import Matrix
from sparsegate.kernels.cpu.rowwise.rows import claimed_rows, get, launch, put
from sparsegate.kernels.cpu.runtime import Float, Pointer, Variant, emitted_kernel
from sparsegate.kernels.cpu.tensors import by_row, contiguous, packed


class Rotary(NamedTuple):
    next_task: int
    cpu: Variant
    rows: int
    width: int
    turned: int  # the first so many heads turn, and the rest are copied
    head_dim: int
    half: int  # of the channels that turn, which are a head's first
    positions: int
    x: Matrix
    out: Matrix
    cos: Matrix
    sin: Matrix


def _copy(code: Code, args: Rotary, row: Int, start: Int, stop: Int) -> None:
    for i, count in code.vectors(stop - start):
        put(code, args.out, row, start + i, count, get(code, args.x, row, start + i, count))


@emitted_kernel
def _rotate(code: Code, args: Rotary) -> None:
    turned = code.integer(args.turned) * args.head_dim
    for row in claimed_rows(code, args):
        for head in code.range(turned, args.head_dim):
            for i, count in code.vectors(args.half):
                cos, sin = (get(code, table, row % args.positions, i, count) for table in (args.cos, args.sin))
                low, high = (get(code, args.x, row, head + i + shift, count) for shift in (0, args.half))
                put(code, args.out, row, head + i, count, low * cos - high * sin)
                put(code, args.out, row, head + i + args.half, count, high * cos + low * sin)
            _copy(code, args, row, head + 2 * args.half, head + args.head_dim)
        _copy(code, args, row, turned, code.integer(args.width))


def rotate(x: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    """Turn the first `heads` of x [..., L, H, head_dim] by angles [L, half], or [..., L, half]."""
    out, rows, half = memory.empty(x.shape, x.dtype), x.flatten(-2), cos.shape[-1]
    matrices = {"x": by_row(x, rows.shape[-1]), "out": by_row(out, rows.shape[-1])}
    matrices |= {"cos": by_row(cos, half), "sin": by_row(sin, half)}
    launch(_rotate, rows, turned=heads, head_dim=x.shape[-1], half=half, positions=cos.numel() // half, **matrices)
    return out


class Angles(NamedTuple):
    next_task: int
    cpu: Variant
    rows: int
    width: int
    positions: Pointer  # int64 [rows]
    frequencies: Pointer  # fp32 [width]
    scale: Float
    cos: Matrix
    sin: Matrix


@emitted_kernel
def _angles(code: Code, args: Angles) -> None:
    for row in claimed_rows(code, args):
        position = code.number(code.load_integer(args.positions + row * 8))
        for i, count in code.vectors(args.width):
            angles = code.load(args.frequencies + i * 4, count=count) * position
            for name, out in ("cos", args.cos), ("sin", args.sin):
                value = angles.like(call(code.builder, f"llvm.{name}.v{code.lanes}f32", angles.ir.type, angles.ir))
                put(code, out, row, i, count, value * code.from_bits(args.scale))


def angles(positions: Tensor, frequencies: Sequence[float], scale: float) -> tuple[Tensor, Tensor]:
    """The scaled cosines and sines [..., N] of positions [...] times N frequencies."""
    cos, sin = (memory.empty((*positions.shape, len(frequencies)), torch.float32) for _ in range(2))
    given = {"positions": contiguous(positions, torch.int64), "frequencies": array("f", frequencies), "scale": scale}
    launch(_angles, cos, cos=packed(cos), sin=packed(sin), **given)
    return cos, sin
