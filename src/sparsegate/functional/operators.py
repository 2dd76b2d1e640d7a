"""The operators registered with torch, each with its backward, fake and autograd rules.

They are opaque to `torch.compile`, and check their arguments themselves: a backward pass sees tensors that may have
been swapped since the forward pass. Only the `tracked_` forms have autograd rules, whose wrapper in Python would
cost a call that needs no gradient a tenth of its time when decoding.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsegate.functional.checks import INTEGERS, check, check_projection, check_routes
from sparsegate.functional.derivatives import Gradients, refuse_second_derivative
from sparsegate.kernels import flow
from sparsegate.kernels.activations import Activation
from sparsegate.kernels.backends import graph_runner, groups_class
from sparsegate.kernels.flow import Projection
from sparsegate.kernels.groups import Groups, Rows
from sparsegate.kernels.quantization import is_quantized

_LIBRARY = torch.library.Library("sparsegate", "DEF")
_FEW_TOKENS = 16


def _register(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Define an operator. `torch.library.custom_op` would do the same, at twice the cost a call."""
    _LIBRARY.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sparsegate::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.sparsegate, name).default


def _graphed(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For an operator whose arguments begin with x, and end with the backend and the dtype."""

    def call(*arguments: Any) -> Tensor:
        x, *_, backend, dtype = arguments
        if x.dim() == 2 and x.shape[0] <= _FEW_TOKENS and (run := graph_runner(backend, x.device, dtype)):
            return run(function, arguments)
        return function(*arguments)

    return call


def _sort(expert_ids: Tensor, stack: Tensor, rows: int, backend: str, dtype: torch.dtype) -> Groups:
    num_experts = stack.shape[0]
    groups = groups_class(backend, expert_ids.device, dtype, rows / num_experts, is_quantized(stack))
    return groups.sort(expert_ids, num_experts, rows, dtype)


def _gradients_like(tensors: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Tensor]:
    return [
        each.new_empty(each.mT.shape).mT if flow.is_transposed(each) else each.new_empty(each.shape)
        for each, want in zip(tensors, wanted, strict=True)
        if want and each is not None
    ]


def _spread(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> Gradients:
    remaining = iter(gradients)
    return tuple(next(remaining) if want else None for want in wanted)


# The experts. Both directions take the same arguments, which `_Experts` unpacks and checks.

_DIFFERENTIABLE = 2 + 2 * len(Projection._fields)  # x, the routing weights and both projections come first
_PROJECTION = "Tensor {0}, Tensor? {0}_bias, Tensor? {0}_lora_a, Tensor? {0}_lora_b"
_EXPERTS = (
    f"Tensor x, Tensor weights, {_PROJECTION.format('up')}, {_PROJECTION.format('down')}, Tensor expert_ids, "
    "SymInt rows, str activation, str up_key, str down_key, str backend, ScalarType dtype"
)


def check_experts(x: Tensor, expert_ids: Tensor, weights: Tensor, up: Projection, down: Projection) -> None:
    check_routes(x, expert_ids, weights)
    check_projection("down", down, "[E, D, F]", (None, x.shape[1], None), x)
    check_projection("up", up, "[E, 2F or F, D]", (down.weight.shape[0], None, x.shape[1]), x)


class _Experts:
    def __init__(self, *arguments: Any) -> None:
        x, weights, *layers, self.expert_ids, self.rows, key, up_key, down_key, self.backend, self.dtype = arguments
        up = Projection.of_operands(layers[: len(layers) // 2], up_key)
        down = Projection.of_operands(layers[len(layers) // 2 :], down_key)
        activation = Activation.from_key(key)
        check_experts(x, self.expert_ids, weights, up, down)
        self.stack, self.width = up.weight, up.weight.shape[1]
        if self.width != activation.inputs * (hidden := down.weight.shape[2]):
            raise ValueError(
                f"up has shape {list(up.weight.shape)} and down {list(down.weight.shape)}, so F = "
                f"{hidden}; with {'a' if activation.gated else 'no'} gate in the activation, "
                f"up must be [E, {'2F' if activation.gated else 'F'}, D]."
            )
        self.inputs = x, weights, up, down, activation

    def groups(self) -> Groups:
        return _sort(self.expert_ids, self.stack, self.rows, self.backend, self.dtype)


def _experts(*arguments: Any, keep: bool = False) -> Any:
    call = _Experts(*arguments)
    out, pre = flow.forward(call.groups(), *call.inputs, keep)
    return (out, pre) if keep else out


def _fake_experts(x: Tensor, *arguments: Any, keep: bool = False) -> Any:
    call = _Experts(x, *arguments)
    out = x.new_empty(x.shape, dtype=call.dtype)
    return (out, out.new_empty(call.rows, call.width)) if keep else out


def _experts_backward(wanted: list[bool], grad: Tensor, pre: Tensor, x: Tensor, *arguments: Any) -> list[Tensor]:
    call = _Experts(x, *arguments)
    check("grad", grad, "[T, D]", x.shape, x)
    check("pre", pre, "[R, 2F or F]", (call.rows, call.width), x)
    return [each for each in flow.backward(call.groups(), grad, pre, *call.inputs, wanted) if each is not None]


experts = _register("experts", f"({_EXPERTS}) -> Tensor", _graphed(_experts), _fake_experts)
tracked_experts = _register(
    "tracked_experts",
    f"({_EXPERTS}) -> (Tensor, Tensor)",
    partial(_experts, keep=True),
    partial(_fake_experts, keep=True),
)
experts_backward = _register(
    "experts_backward",
    f"(bool[] wanted, Tensor grad, Tensor pre, {_EXPERTS}) -> Tensor[]",
    _experts_backward,
    lambda wanted, grad, pre, *arguments: _gradients_like(arguments[:_DIFFERENTIABLE], wanted),
)


def _save_experts(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[: _DIFFERENTIABLE + 1])
    ctx.settings = inputs[_DIFFERENTIABLE + 1 :]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate_experts(ctx: Any, grad: Tensor | None, _: None) -> Gradients:
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    gradients = experts_backward(ctx.needs_input_grad[:_DIFFERENTIABLE], grad, *ctx.saved_tensors, *ctx.settings)
    return _spread(gradients, ctx.needs_input_grad)


# One linear layer per expert, each row to one expert. With no ids, one expert takes every row.

_LINEAR_DIFFERENTIABLE = 1 + len(Projection._fields)
_LINEAR = f"Tensor x, {_PROJECTION.format('weight')}, Tensor? expert_ids, str key, str backend, ScalarType dtype"


class _Linear:
    def __init__(self, x: Tensor, *arguments: Any) -> None:
        *layer, self.expert_ids, key, self.backend, self.dtype = arguments
        self.x, self.layer = x, Projection.of_operands(layer, key)
        self.routed = self.expert_ids is not None
        check("x", x, "[T, D]", (None, None), x)
        check_projection("weight", self.layer, "[E, N, D]", (None if self.routed else 1, None, x.shape[1]), x)
        if self.routed:
            check("expert_ids", self.expert_ids, "[T, 1]", (x.shape[0], 1), x, INTEGERS)
        self.shape = x.shape[0], self.layer.weight.shape[1]

    def groups(self) -> Groups:
        if self.routed:
            return _sort(self.expert_ids, self.layer.weight, len(self.x), self.backend, self.dtype)
        groups = groups_class(self.backend, self.x.device, self.dtype, self.shape[0], is_quantized(self.layer.weight))
        return groups.dense(self.x, self.dtype)

    def to_tokens(self, groups: Groups, rows: Tensor) -> Tensor:
        return groups.combine(rows, None, rows.dtype) if self.routed else rows


def _linear(x: Tensor, *arguments: Any) -> Tensor:
    call = _Linear(x, *arguments)
    groups = call.groups()
    terms = call.layer.terms(groups, Rows(x, call.routed))
    return call.to_tokens(groups, groups.matmul(terms, call.layer.bias, call.dtype))


def _fake_linear(x: Tensor, *arguments: Any) -> Tensor:
    call = _Linear(x, *arguments)
    return x.new_empty(call.shape, dtype=call.dtype)


def _linear_backward(wanted: list[bool], grad: Tensor, x: Tensor, *arguments: Any) -> list[Tensor]:
    call = _Linear(x, *arguments)
    check("grad", grad, "[T, N]", call.shape, x)
    groups = call.groups()
    back = call.layer.transposed(groups).terms(groups, Rows(grad, call.routed))
    d_x = call.to_tokens(groups, groups.matmul(back, None, x.dtype)) if wanted[0] else None
    d_layer = call.layer.gradients(groups, back, Rows(x, call.routed), x.new_ones(len(x)), wanted[1:])
    return [each for each in (d_x, *d_layer) if each is not None]


linear = _register("linear", f"({_LINEAR}) -> Tensor", _graphed(_linear), _fake_linear)
tracked_linear = _register("tracked_linear", f"({_LINEAR}) -> Tensor", _linear, _fake_linear)
linear_backward = _register(
    "linear_backward",
    f"(bool[] wanted, Tensor grad, {_LINEAR}) -> Tensor[]",
    _linear_backward,
    lambda wanted, grad, *arguments: _gradients_like(arguments[:_LINEAR_DIFFERENTIABLE], wanted),
)


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[: _LINEAR_DIFFERENTIABLE + 1])
    ctx.settings = inputs[_LINEAR_DIFFERENTIABLE + 1 :]


def _differentiate_linear(ctx: Any, grad: Tensor) -> Gradients:
    gradients = linear_backward(ctx.needs_input_grad[:_LINEAR_DIFFERENTIABLE], grad, *ctx.saved_tensors, *ctx.settings)
    return _spread(gradients, ctx.needs_input_grad)


torch.library.register_autograd(tracked_experts, _differentiate_experts, setup_context=_save_experts, lib=_LIBRARY)
torch.library.register_autograd(tracked_linear, _differentiate_linear, setup_context=_save_linear, lib=_LIBRARY)
torch.library.register_autograd(experts_backward, refuse_second_derivative, lib=_LIBRARY)
torch.library.register_autograd(linear_backward, refuse_second_derivative, lib=_LIBRARY)


def meet_flop_counter() -> None:
    """Register the operators' FLOPs once torch's counter is loaded. Loading it here would load Triton too."""
    if not torch.compiler.is_dynamo_compiling() and "torch.utils.flop_counter" in sys.modules:
        from sparsegate.functional import flops  # noqa: F401
