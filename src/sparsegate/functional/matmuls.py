"""The experts op, and dense layers on the same kernels."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from sparsegate.functional import operators
from sparsegate.functional.checks import compute_dtype
from sparsegate.functional.elementwise import concatenate
from sparsegate.functional.fusion import can_fuse, is_capturing, kernels
from sparsegate.functional.row_parts import RowParts
from sparsegate.kernels.activations import Activation
from sparsegate.kernels.backends import groups_class, suits_torch_linear
from sparsegate.kernels.flow import Projection
from sparsegate.kernels.groups import Rows
from sparsegate.kernels.quantization import QuantizedTensor, is_quantized


def experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    activation: str | Activation | Callable[[Tensor], Tensor] = "swiglu",
    backend: str = "auto",
    *,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    up_lora: tuple[Tensor, Tensor] | None = None,
    down_lora: tuple[Tensor, Tensor] | None = None,
    post: Callable[[Tensor, Tensor], Tensor] | None = None,
    max_rows: int | None = None,
) -> Tensor:
    """Send each token through its chosen experts and sum their weighted outputs. No token is dropped.

        out[t] = sum over k of weights[t, k] * (down[e] @ activation(up[e] @ x[t] + up_bias[e]) + down_bias[e])

    with e = expert_ids[t, k]. Weights are read in place through their strides, so `stack.mT` serves a transposed one.
    `up` and `down` may be results of `quantize`.

    Args:
        x: [T, D].
        expert_ids: [T, K] integers. The id E means "no expert": that pair adds nothing, whatever its weight.
        weights: [T, K].
        up: [E, 2F, D] with the gate rows first, or [E, F, D] for an activation with no gate.
        down: [E, D, F].
        activation: "swiglu", "geglu", "relu", "gelu", "relu2" or an `Activation`, which are fused with the matmuls;
            or any row-wise function from [T * K, 2F or F] to [T * K, F], which is not.
        backend: "auto", "cpu", "triton" or "torch".
        up_bias: [E, 2F or F].
        down_bias: [E, D].
        up_lora: (A [E, rank, D], B [E, 2F or F, rank]): acts as `up + B @ A`, which is never built. Scale A beforehand.
        down_lora: (A [E, rank, F], B [E, D, rank]), likewise.
        post: a row-wise function of the outputs [T * K, D] and their experts [T * K], applied before the weights.
        max_rows: a bound on the pairs that have an expert. Where most have none, it shrinks the fused op's buffers.

    Returns:
        [T, D], in the dtype that a linear layer would give.
    """
    dtype = compute_dtype(x, up=up, down=down)
    up_extras, down_extras = (up_bias, *(up_lora or (None, None))), (down_bias, *(down_lora or (None, None)))
    if isinstance(activation, str):
        activation = Activation.of(activation)
    if post is not None or not isinstance(activation, Activation) or isinstance(up, RowParts):
        first, second = _parts(Projection(up, *up_extras)), Projection(down, *down_extras)
        for part in first:
            operators.check_experts(x, expert_ids, weights, part, second)
        if post is None and _suits_gate_kernel(x, weights, first, second, activation):
            return _with_gates_apart(x, expert_ids, weights, first, second, backend, dtype)
        return _unfused(x, expert_ids, weights, first, second, activation, post, backend, dtype)
    if max_rows is not None and max_rows < 0:
        raise ValueError(f"max_rows={max_rows} is negative; give a count of pairs, or leave it out.")
    rows = expert_ids.numel() if max_rows is None else min(max_rows, expert_ids.numel())
    (up, up_key), (down, down_key) = _operand(up), _operand(down)
    tensors = (x, weights, up, *up_extras, down, *down_extras)
    arguments = (*tensors, expert_ids, rows, activation.key, up_key, down_key, backend, dtype)
    operators.meet_flop_counter()
    return operators.tracked_experts(*arguments)[0] if _needs_grad(tensors) else operators.experts(*arguments)


def _operand(weight: Tensor) -> tuple[Tensor, str]:
    """A weight as an operator takes it: a plain tensor and, if it is quantised, its key."""
    if not isinstance(weight, QuantizedTensor):
        return weight, ""
    if weight.requires_grad:
        raise ValueError(f"{weight} requires a gradient, but cannot have one; freeze it, and train LoRA on it.")
    return weight.blocks, weight.key


def _needs_grad(tensors: tuple[Tensor | None, ...]) -> bool:
    if torch.compiler.is_exporting():  # the program may be trained later
        return True
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def _parts(layer: Projection) -> list[Projection]:
    """A layer for each part of a `RowParts`, or else the layer itself."""
    weight, bias, lora_a, lora_b = layer
    if not isinstance(weight, RowParts):
        return [layer]
    shares = zip(weight, weight.split(bias, 1), weight.split(lora_b, 1), strict=True)
    return [Projection(part, own_bias, lora_a, own_b) for part, own_bias, own_b in shares]


def _suits_gate_kernel(x: Tensor, weights: Tensor, up: list[Projection], down: Projection, activation: object) -> bool:
    return (
        [part.weight.shape[1] for part in up] == [down.weight.shape[2]] * 2
        and activation == Activation.of("swiglu")
        and can_fuse(x, weights)
        and not _needs_grad((x, weights, *chain(*up, down)))
    )


def _with_gates_apart(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    up: list[Projection],
    down: Projection,
    backend: str,
    dtype: torch.dtype,
) -> Tensor:
    """SwiGLU on a stack of gates and one of values. Unlike `_unfused` it sorts once, and a graph can capture it."""
    rows, num_experts = expert_ids.numel(), down.weight.shape[0]
    groups = groups_class(backend, x.device, dtype, rows / num_experts).sort(expert_ids, num_experts, rows, dtype)
    gates, values = (groups.matmul(part.terms(groups, Rows(x, by_token=True)), part.bias, dtype) for part in up)
    hidden = kernels().arithmetic.gate(values, gates, silu=True)
    outputs = groups.matmul(down.terms(groups, Rows(hidden)), down.bias, groups.addend_dtype)
    return groups.combine(outputs, weights, dtype)


def _project(x: Tensor, layer: Projection, expert_ids: Tensor, backend: str, dtype: torch.dtype) -> Tensor:
    weight, key = _operand(layer.weight)
    return _linear((x, weight, *layer[1:]), expert_ids, key, backend, dtype)


def _linear(tensors: tuple[Tensor | None, ...], *others: Any) -> Tensor:
    operators.meet_flop_counter()
    return (operators.tracked_linear if _needs_grad(tensors) else operators.linear)(*tensors, *others)


def _unfused(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    up: list[Projection],
    down: Projection,
    activation: Callable[[Tensor], Tensor],
    post: Callable[[Tensor, Tensor], Tensor] | None,
    backend: str,
    dtype: torch.dtype,
) -> Tensor:
    """The two grouped matmuls with the caller's functions around them, one row per pair."""
    (tokens, width), choices, num_experts = x.shape, expert_ids.shape[1], down.weight.shape[0]
    ids = expert_ids.reshape(-1, 1)
    rows = x[:, None].expand(-1, choices, -1).flatten(0, 1)
    pre = [_project(rows, part, ids, backend, dtype) for part in up]
    outputs = _project(activation(torch.cat(pre, 1) if len(pre) > 1 else pre[0]), down, ids, backend, dtype)
    live = ids.long() < num_experts
    if post is not None:  # the zeros of a pair with no expert may be outside its domain
        outputs = post(outputs.where(live, 1), ids[:, 0].long().clamp(max=num_experts - 1)).where(live, 0)
    weights = weights.where(live.view(tokens, choices), 0).to(torch.promote_types(dtype, torch.float32))
    return (outputs.reshape(tokens, choices, width) * weights[..., None]).sum(1).to(dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, backend: str = "auto") -> Tensor:
    """`torch.nn.functional.linear` for x [..., D], weight [N, D] and bias [N], as a layer of one expert."""
    if isinstance(weight, RowParts):
        return concatenate([linear(x, *each, backend) for each in zip(weight, weight.split(bias, 0), strict=True)])
    if x.dim() == 0 or weight.dim() != 2:
        raise ValueError(f"x has shape {list(x.shape)} and weight {list(weight.shape)}; give [..., D] and [N, D].")
    if _torch_accepts(x, weight, bias) and (
        backend == "torch" or (backend == "auto" and suits_torch_linear(x, weight) and not is_capturing())
    ):
        return torch.nn.functional.linear(x, weight, bias)
    (stack, key), rows = _operand(weight), x[None] if x.dim() == 1 else x.flatten(0, -2)
    tensors = rows, stack[None], None if bias is None else bias[None], None, None
    out = _linear(tensors, None, key, backend, compute_dtype(x, weight=weight))
    return out if rows is x else out.view(*x.shape[:-1], weight.shape[0])


def _torch_accepts(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if is_quantized(weight):
        return False
    if weight.dtype == x.dtype and (bias is None or bias.dtype == x.dtype):
        return True
    return weight.is_floating_point() and not x.is_meta and torch.is_autocast_enabled(x.device.type)


def grouped_linear(x: Tensor, expert_ids: Tensor, weight: Tensor, backend: str = "auto") -> Tensor:
    """Each row of x [T, D] through the matrix of its own expert [T] in weight [E, N, D]. The id E gives zeros."""
    return _project(x, Projection(weight), expert_ids[..., None], backend, compute_dtype(x, weight=weight))
