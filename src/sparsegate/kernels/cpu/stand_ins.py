"""The few operations of torch that lie between a decoder's kernels, as jobs, so that a recording can hold them.

Each takes the arguments of its operator, and gives None for those that it cannot serve.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsegate.kernels.cpu import memory
from sparsegate.kernels.cpu.groups import CpuGroups
from sparsegate.kernels.cpu.rowwise.arithmetic import affine
from sparsegate.kernels.cpu.tensors import FORMAT_OF
from sparsegate.kernels.groups import Rows

_FLOATS = {dtype for dtype in FORMAT_OF if dtype.is_floating_point}


def _are_floats(*tensors: Any) -> bool:
    return all(isinstance(each, Tensor) and each.is_cpu and each.dtype in _FLOATS and each.numel() for each in tensors)


def _run_length(tensor: Tensor) -> int:
    """How many numbers lie in a row from the first on."""
    length = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if size > 1 and stride != length:
            break
        length *= size
    return length


def _write(out: Tensor, *operands: Tensor, **formula: Any) -> Tensor | None:
    """Fill `out` from operands of its shape, if all of them can be seen as matrices."""
    tensors = out, *operands
    if not _are_floats(*tensors) or any(each.shape != out.shape for each in operands):
        return None
    if all(each.is_contiguous() for each in tensors):
        width = math.prod(out.shape[-1:])  # rows, which threads can share
    else:
        width = min(map(_run_length, tensors))
    try:
        matrices = [each.view(-1, width) for each in tensors]
    except RuntimeError:
        return None
    affine(matrices[0], matrices[1], *matrices[2:], **formula)
    return out


def _map(x: Tensor, *base: Tensor, **formula: Any) -> Tensor | None:
    return _write(memory.empty(x.shape, x.dtype), x, *base, **formula) if _are_floats(x, *base) else None


def _add(x: Tensor, other: Any, alpha: float = 1) -> Tensor | None:
    return _map(other, x, scale=alpha) if _are_floats(x, other) and x.dtype == other.dtype else None


def _by_number(name: str) -> Callable[[Tensor, Any], Tensor | None]:
    return lambda x, number: _map(x, **{name: number}) if isinstance(number, int | float) else None


def _cast(x: Tensor, dtype: torch.dtype | None = None, **changes: Any) -> Tensor | None:
    return None if changes or dtype is None else _write(memory.empty(x.shape, dtype), x)


def _cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    if not _are_floats(*parts) or len({(each.dtype, each.dim()) for each in parts}) > 1:
        return None
    shape, sizes = list(parts[0].shape), [each.shape[dim] for each in parts]
    shape[dim] = sum(sizes)
    out = memory.empty(tuple(shape), parts[0].dtype)
    written = [_write(target, part) for target, part in zip(out.split(sizes, dim), parts, strict=True)]
    return None if any(each is None for each in written) else out


def _embedding(weight: Tensor, ids: Tensor, *_: Any) -> Tensor | None:
    """The ids of a replay are for its caller to check."""
    if not (_are_floats(weight) and weight.dim() == 2 and weight.stride(1) == 1):
        return None
    if (
        ids.dtype != torch.int64
        or not ids.is_contiguous()
        or not all(0 <= i < len(weight) for i in ids.view(-1).tolist())
    ):
        return None
    out = memory.empty((*ids.shape, weight.shape[1]), weight.dtype)
    affine(out.view(-1, weight.shape[1]), weight, index=ids.data_ptr())
    return out


def _addmm(bias: Tensor | None, x: Tensor, weight: Tensor, **factors: Any) -> Tensor | None:
    if factors or not (_are_floats(x, weight) and x.dtype == weight.dtype and x.shape[1] == weight.shape[0]):
        return None
    if bias is not None and not (_are_floats(bias) and bias.shape == weight.shape[1:]):
        return None
    biases = None if bias is None else bias[None]
    return CpuGroups.dense(x, x.dtype).product([(Rows(x), weight.T[None])], biases, x.dtype)


_aten = torch.ops.aten
STAND_INS: dict[Any, Callable[..., Tensor | None]] = {
    _aten.add.Tensor: _add,
    _aten.mul.Tensor: _by_number("scale"),
    _aten.div.Tensor: _by_number("divisor"),
    _aten.sigmoid.default: lambda x: _map(x, sigmoid=True),
    _aten.clone.default: lambda x, memory_format=None: _map(x) if memory_format == torch.contiguous_format else None,
    _aten._to_copy.default: _cast,
    _aten.cat.default: _cat,
    _aten.embedding.default: _embedding,
    _aten.mm.default: lambda x, weight: _addmm(None, x, weight),
    _aten.addmm.default: _addmm,
}
