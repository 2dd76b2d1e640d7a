"""Tensors of which a rank may hold only a part. DTensor takes half a second to import, so it is not named here."""

from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor. Gradients flow through it."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def sharded_dims(tensor: Any) -> dict[int, int]:
    """Which dimension of a tensor is sharded over each dimension of its mesh. A replicated tensor has none."""
    placements = tensor.placements if is_sharded(tensor) else ()
    return {mesh_dim: each.dim for mesh_dim, each in enumerate(placements) if hasattr(each, "dim")}


def own_part(whole: Tensor, like: Any) -> Tensor:
    """The view of `whole` that this rank would hold if it were sharded as `like` is."""
    for mesh_dim, dim in sharded_dims(like).items():
        whole = chunk(whole, dim, like.device_mesh.get_local_rank(mesh_dim), like.device_mesh.size(mesh_dim))
    return whole


def chunk(whole: Tensor, dim: int, index: int, count: int) -> Tensor:
    """One of `torch.chunk`'s parts, which is empty where that would give too few."""
    size = -(-whole.shape[dim] // count)
    return whole[(slice(None),) * dim + (slice(index * size, (index + 1) * size),)]
