"""Giving a model its memory a module at a time, so that the whole of it need never be in one place."""

from itertools import chain

import torch
from torch import Tensor, nn

from sparsegate.layers import MoE
from sparsegate.torch_internals import convert_tensors, initializer


def materialize(model: nn.Module, device: torch.device | str = "cpu", dtype: torch.dtype | None = None) -> None:
    """Put a model on one device. Weights on the meta device are drawn just as `shard` would draw them."""
    check_initializable(model)
    for module in in_order_of_building(model):
        place(module, torch.device(device), dtype)


def in_order_of_building(model: nn.Module) -> list[nn.Module]:
    """Children before their parent, as constructors draw their weights. An `MoE` stands for all that it holds."""
    children = () if isinstance(model, MoE) else model.children()
    return list(dict.fromkeys([*chain.from_iterable(map(in_order_of_building, children)), model]))


def own_tensors(module: nn.Module) -> list[Tensor]:
    """The parameters and buffers of one of the modules of `in_order_of_building`."""
    deep = isinstance(module, MoE)
    return list(chain(module.parameters(deep), module.buffers(deep)))


def check_initializable(model: nn.Module) -> None:
    for module in in_order_of_building(model):
        empty = [tensor.is_meta for tensor in own_tensors(module)]
        if any(empty) and not (all(empty) and initializer(module)):
            raise ValueError(
                f"{type(module).__name__} has tensors on the meta device that cannot be drawn; give it a "
                "reset_parameters() and build all of it there, or build that module on the CPU."
            )


def place(module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
    """Move a module's own tensors to `device`. Those on the meta device are first drawn, on the CPU."""
    if empty := [tensor for tensor in own_tensors(module) if tensor.is_meta]:
        for tensor in empty:
            fresh = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            # A swap keeps tied weights tied.
            is_weight = isinstance(tensor, nn.Parameter)
            torch.utils.swap_tensors(tensor, nn.Parameter(fresh, tensor.requires_grad) if is_weight else fresh)
        if initialize := initializer(module):
            initialize()

    def move(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    convert_tensors(module, move, recurse=isinstance(module, MoE))
