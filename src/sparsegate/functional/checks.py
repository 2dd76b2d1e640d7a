"""The checks that stand between a caller's tensors and a kernel's raw pointers."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from sparsegate.kernels.flow import Projection
from sparsegate.kernels.quantization import is_quantized
from sparsegate.torch_internals import is_transformed

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def compute_dtype(x: Tensor, **weights: Tensor) -> torch.dtype:
    """The dtype that torch's linear would compute and answer in, autocast included.

    Unlike it, fp32 activations may meet narrower weights: what lies between the matmuls then stays in fp32.
    """
    if is_transformed():  # torch would silently give a registered operator no gradient
        raise NotImplementedError(
            "sparsegate's operators differentiate in reverse mode only, and not under torch.func; "
            "use backward() or torch.autograd.grad."
        )
    device = "cpu" if x.is_cpu else x.device.type  # which is slow to make
    lowered = torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None
    dtype = lowered if lowered and x.dtype != torch.float64 else x.dtype
    for name, weight in weights.items():
        if (
            weight.dtype != x.dtype
            and not is_quantized(weight)
            and (torch.float64 in (x.dtype, weight.dtype) or not (lowered or x.dtype == torch.float32))
        ):
            raise TypeError(f"x is {x.dtype} but {name} is {weight.dtype}; cast one of them, or use autocast.")
    return dtype


def check(
    name: str,
    tensor: Tensor,
    legend: str,
    shape: tuple[int | None, ...],
    x: Tensor,
    allowed: tuple[torch.dtype, ...] = _FLOATS,
) -> None:
    """Require a dense tensor on x's device, of a shape in which None stands for any size."""
    actual = tensor.shape
    if actual != shape and (
        len(actual) != len(shape) or any(size is not None and size != got for size, got in zip(shape, actual))  # noqa: B905
    ):
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} has shape {list(actual)}, but must be {legend} = [{sizes}].")
    if tensor.dtype not in allowed:
        raise TypeError(f"{name} is {tensor.dtype}; cast it to one of {', '.join(map(str, allowed))}.")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} has layout {tensor.layout}; make it dense with to_dense().")
    if tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device} but x is on {x.device}; move them to one device.")


def check_routes(x: Tensor, expert_ids: Tensor, weights: Tensor) -> None:
    check("x", x, "[T, D]", (None, None), x)
    check("expert_ids", expert_ids, "[T, K]", (x.shape[0], None), x, INTEGERS)
    check("weights", weights, "[T, K]", expert_ids.shape, x)


def check_projection(name: str, layer: Projection, legend: str, shape: tuple[int | None, ...], x: Tensor) -> None:
    check(name, layer.weight, legend, shape, x)
    experts, outputs, inputs = layer.weight.shape
    if experts == 0:
        raise ValueError(f"{name} holds no experts; its first dimension must be at least 1.")
    if layer.bias is not None:
        check(f"{name}'s bias", layer.bias, "[E, outputs]", (experts, outputs), x)
    if x.dtype != torch.float64 and any(each is not None and each.dtype == torch.float64 for each in layer):
        raise TypeError(f"{name}'s bias or LoRA is torch.float64 but x is {x.dtype}; cast one of them.")
    if (layer.lora_a is None) != (layer.lora_b is None):
        raise ValueError(f"{name}'s LoRA needs both A and B; give a pair of tensors.")
    if layer.lora_a is not None and layer.lora_b is not None:
        check(f"{name}'s LoRA A", layer.lora_a, "[E, rank, inputs]", (experts, None, inputs), x)
        check(f"{name}'s LoRA B", layer.lora_b, "[E, outputs, rank]", (experts, outputs, layer.lora_a.shape[1]), x)
