"""Finding the parts of a transformers model, with or without PEFT's wrappers around them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


class Block(NamedTuple):
    """One MoE layer."""

    name: str
    module: nn.Module
    """The parent of the router and the experts."""
    router: nn.Module | None
    experts: Any
    """The module behind the experts interface, inside any wrappers."""
    wrapped_experts: nn.Module


def is_experts(module: Any) -> bool:
    """Whether the module is decorated with `use_experts_implementation`."""
    return "is_concatenated" in vars(module) and "has_gate" in vars(module)


def find_blocks(model: nn.Module) -> list[Block]:
    """The model's MoE layers, in order. There is at least one."""
    blocks = []
    for name, experts in model.named_modules():
        if is_experts(experts):
            name = name.partition(".base_layer")[0]
            parent = model.get_submodule(name.rpartition(".")[0])
            children = dict(parent.named_children())
            router = children.get("router", children.get("gate"))
            blocks.append(Block(name, parent, router, experts, model.get_submodule(name)))
    if not blocks:
        raise outside_error(model)
    return blocks


def outside_error(model: nn.Module) -> ValueError:
    return ValueError(
        f"{type(model).__name__} has no experts behind transformers' experts interface: it is dense, or its family "
        "(such as Llama 4, DBRX, JetMoE, NLLB-MoE or Switch) has MoE code of its own. sparsegate cannot reach it; "
        "use it as it is, without experts_implementation='sparsegate'."
    )


def pretrained(model: nn.Module) -> Any:
    """The transformers model itself, inside any wrappers."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(f"{type(model).__name__} is not a transformers model and holds none; pass the model itself.")


def freeze(model: nn.Module, *parts: Literal["router", "experts"]) -> None:
    """Stop training the routers, with their routing biases, or the routed experts, with their adapters.

    Call it before making the optimiser and the `Balancer`.
    """
    if not parts or not set(parts) <= {"router", "experts"}:
        raise ValueError(f"Cannot freeze {list(parts)}; name 'router', 'experts' or both.")
    modules = []
    for block in find_blocks(model):
        if "router" in parts:
            if block.router is None:
                raise ValueError(f"{block.name} has no `router` or `gate` beside it; freeze its router by hand.")
            modules.append(block.router)
        if "experts" in parts:
            modules.append(block.wrapped_experts)
    for module in modules:
        module.requires_grad_(False)


@contextmanager
def probing(model: Any) -> Iterator[Tensor]:
    """Give a few token ids to try the model on, in eval mode and without gradients."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield torch.arange(4, device=model.device)[None]
    finally:
        for module, mode in modes.items():
            module.training = mode
