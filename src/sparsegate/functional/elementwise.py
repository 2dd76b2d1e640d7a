"""The small steps between a decoder's kernels. Each is torch's own, except in a graph, which holds only launches."""

import torch
from torch import Tensor

from sparsegate.functional.fusion import can_fuse, is_capturing, kernels


def _in_graph(*tensors: Tensor) -> bool:
    kinds = {(each.dtype, each.shape[:-1]) for each in tensors} if is_capturing() else ()
    return len(kinds) == 1 and tensors[0].dim() > 1 and can_fuse(*tensors)


def add(x: Tensor, other: Tensor, scale: float = 1) -> Tensor:
    """`x + scale * other`."""
    if _in_graph(x, other) and x.shape == other.shape:
        return kernels().arithmetic.affine(other, scale, x)
    return x.add(other, alpha=scale)


def multiply(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return kernels().arithmetic.affine(x, factor) if _in_graph(x) else x * factor


def sigmoid(x: Tensor) -> Tensor:
    return kernels().arithmetic.affine(x, sigmoid=True) if _in_graph(x) else x.sigmoid()


def gate(x: Tensor, gates: Tensor, *, silu: bool = False) -> Tensor:
    """`x` times the sigmoid of `gates`, or times their SiLU."""
    if _in_graph(x, gates) and x.shape == gates.shape:
        return kernels().arithmetic.gate(x, gates, silu)
    return x * (torch.nn.functional.silu(gates) if silu else gates.sigmoid())


def concatenate(parts: list[Tensor]) -> Tensor:
    """Along the last axis."""
    return kernels().arithmetic.concatenate(parts) if _in_graph(*parts) else torch.cat(parts, -1)
