"""A transformers model's experts in 8 or 4 bits."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn

from sparsegate import functional
from sparsegate.hf.backend import use_backend
from sparsegate.hf.introspection import find_blocks, is_experts, pretrained
from sparsegate.kernels.quantization import STEP, shape_of

log = logging.getLogger(__name__)

_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")


def quantize_experts(model: nn.Module, kind: str) -> None:
    """Freeze the routed experts in "int8" or "int4", in place and a layer at a time, and put them on the backend.

    Adapters may be added before or after. The model can then save those alone.
    """
    check_quantizable(model, kind)
    use_backend(model)
    pretrained(model).save_pretrained = _refuse_saving
    for block in find_blocks(model):
        experts = block.experts
        stacks = dict(_stacks(experts))
        for name, stack in stacks.items():
            if stack.shape[-1] % STEP:
                log.warning("An expert's %s is %d wide, so it stays unquantised.", name, stack.shape[-1])
            else:
                stacks[name] = torch.stack([functional.quantize(expert, kind) for expert in stack])
        for name, stack in stacks.items():
            setattr(experts, name, nn.Parameter(stack, requires_grad=False))
        experts.is_transposed = False


def check_quantizable(model: nn.Module, kind: str) -> None:
    """Refuse a model on which `quantize_experts` would do nothing or harm. It may be on the meta device."""
    functional.quantized_shape((STEP,), kind)
    if not any(map(is_experts, model.modules())):
        raise ValueError(
            f"In transformers only experts are quantised, and {type(model).__name__} has none behind the experts "
            "interface; load it without quantize."
        )
    stacks = [stack for block in find_blocks(model) for _, stack in _stacks(block.experts)]
    if any(stack.itemsize == 1 for stack in stacks):
        raise ValueError("The model's experts are quantised already; use them as they are.")
    if all(stack.shape[-1] % STEP for stack in stacks):
        raise ValueError(f"No expert of this model is a multiple of {STEP} wide, so none can be quantised.")


def has_quantized_experts(model: nn.Module) -> bool:
    return any(True for _ in _quantized(model))


@contextmanager
def unquantized_shapes(model: nn.Module) -> Iterator[None]:
    """Show PEFT, which sizes an adapter by its weight, stand-ins of the experts' true shapes that take no memory."""
    hidden = list(_quantized(model))
    for experts, name, stack in hidden:
        stand_in = torch.zeros((), device=stack.device).expand(shape_of(stack))
        setattr(experts, name, nn.Parameter(stand_in, requires_grad=False))
    try:
        yield
    finally:
        for experts, name, stack in hidden:
            setattr(experts, name, stack)


def _stacks(experts: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Each projection as [E, outputs, inputs]."""
    for name, stack in experts.named_parameters(recurse=False):
        if name in _PROJECTIONS:
            yield name, stack.mT if experts.is_transposed else stack


def _quantized(model: nn.Module) -> Iterator[tuple[Any, str, torch.Tensor]]:
    for experts in filter(is_experts, model.modules()):
        yield from ((experts, name, stack) for name, stack in _stacks(experts) if functional.is_quantized(stack))


def _refuse_saving(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        "transformers could not read quantised experts back; save the adapters alone, or store the model with "
        "`sparsegate quantize`."
    )
