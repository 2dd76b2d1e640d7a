"""The norm of gradients that are sharded over ranks in different ways."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sparsegate.functional.losses import widen
from sparsegate.layers.shards import is_sharded, local, sharded_dims
from sparsegate.torch_internals import foreach_mul_, foreach_norm


def by_layout(tensors: Iterable[Any]) -> list[list[Any]]:
    """Sort tensors into lists that are sharded alike. torch's fused and foreach operations take one at a time."""
    kinds = defaultdict(list)
    for tensor in tensors:
        layout = (tensor.device_mesh, *sharded_dims(tensor)) if is_sharded(tensor) else ()
        kinds[layout].append(tensor)
    return list(kinds.values())


@torch.no_grad()
def total_norm(tensors: Iterable[Tensor]) -> Tensor:
    """The 2-norm of whole tensors, the same on every rank. An ordinary tensor is taken to be equal on all of them."""
    squares = []
    for alike in by_layout(tensors):
        square = _sum_of_squares([local(tensor) for tensor in alike])
        for mesh_dim in sharded_dims(alike[0]):
            dist.all_reduce(square, group=alike[0].device_mesh.get_group(mesh_dim))
        squares.append(square)
    return torch.stack(squares).sum().sqrt() if squares else torch.zeros(())


@torch.no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """As torch's function of this name, for a sharded model. An inf on any rank gives the norm inf on all."""
    weights = [parameters] if isinstance(parameters, Tensor) else parameters
    grads = [weight.grad for weight in weights if weight.grad is not None]
    norm = total_norm(grads)
    if grads:
        foreach_mul_([local(grad) for grad in grads], (max_norm / (norm + 1e-6)).clamp(max=1))
    return norm


def _sum_of_squares(tensors: list[Tensor]) -> Tensor:
    if not tensors[0].is_cpu:
        wide = torch.promote_types(tensors[0].dtype, torch.float32)
        return torch.stack(foreach_norm(tensors, dtype=wide)).square().sum()
    # On a CPU a dot product is faster than torch's norm.
    return torch.stack([torch.dot(flat, flat) for flat in (widen(each.flatten()) for each in tensors)]).sum()
