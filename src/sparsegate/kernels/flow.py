"""The data flow of the experts, forward and backward, in terms of any backend's steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sparsegate.kernels.activations import Activation
from sparsegate.kernels.groups import Groups, Rows, Term
from sparsegate.kernels.quantization import QuantizedTensor, is_quantized


class Projection(NamedTuple):
    """One linear layer per expert: x W' + (x A') B' + bias. The low-rank pair is never multiplied out."""

    weight: Tensor  # [E, N, M]
    bias: Tensor | None = None  # [E, N]
    lora_a: Tensor | None = None  # [E, rank, M]
    lora_b: Tensor | None = None  # [E, N, rank]

    @classmethod
    def of_operands(cls, tensors: Sequence[Any], key: str) -> "Projection":
        """From an operator's arguments, in which a quantised weight is its blocks and its key."""
        return cls(QuantizedTensor.from_key(tensors[0], key), *tensors[1:]) if key else cls(*tensors)

    def terms(self, groups: Groups, rows: Rows) -> list[Term]:
        """The terms whose sum is the layer's output, less the bias."""
        weight = self.weight
        if is_quantized(weight) and not groups.reads_quantized:
            weight = groups.dequantize(weight)
        if self.lora_a is None or self.lora_b is None:
            return [(rows, weight)]
        return [(rows, weight), (_thin(groups, rows, self.lora_a), self.lora_b)]

    def transposed(self, groups: Groups) -> "Projection":
        """The map from the output's gradient to the input's. Quantised weights serve a sum along rows only."""
        weight = groups.dequantize(self.weight) if is_quantized(self.weight) else self.weight
        if self.lora_a is None or self.lora_b is None:
            return Projection(weight.mT)
        return Projection(weight.mT, None, self.lora_b.mT, self.lora_a.mT)

    def gradients(
        self, groups: Groups, back: Sequence[Term], inputs: Rows, bias_input: Tensor, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """The gradient of each wanted field.

        Args:
            back: the terms of `transposed`, whose rows are the gradients of the output and of x A'.
            inputs: the layer's input.
            bias_input: [R], what multiplied the bias.
        """
        weight = bias = lora_a = lora_b = None
        grad = back[0][0]
        if wanted[0]:
            weight = _gradient_like(self.weight, groups, grad, inputs)
        if wanted[1] and self.bias is not None:
            bias = groups.weight_gradient(Rows(bias_input[:, None]), grad, self.bias.dtype)[:, 0]
        if self.lora_a is not None and self.lora_b is not None:
            if wanted[2]:
                lora_a = _gradient_like(self.lora_a, groups, back[1][0], inputs)
            if wanted[3]:
                lora_b = _gradient_like(self.lora_b, groups, grad, _thin(groups, inputs, self.lora_a))
        return [weight, bias, lora_a, lora_b]


def is_transposed(stack: Tensor) -> bool:
    """Whether the matrices are stored by columns. Their gradient then is too, which spares autograd a copy."""
    return stack.dim() == 3 and stack.stride(1) == 1 and stack.stride(2) != 1


def _gradient_like(stack: Tensor, groups: Groups, left: Rows, right: Rows) -> Tensor:
    if is_transposed(stack):
        return groups.weight_gradient(right, left, stack.dtype).mT
    return groups.weight_gradient(left, right, stack.dtype)


def _thin(groups: Groups, rows: Rows, stack: Tensor) -> Rows:
    return Rows(groups.matmul([(rows, stack)], None, groups.dtype))


def forward(
    groups: Groups, x: Tensor, weights: Tensor, up: Projection, down: Projection, activation: Activation, keep: bool
) -> tuple[Tensor, Tensor | None]:
    """The output [T, D] and, if `keep`, the pre-activations: all that `backward` needs beyond the inputs."""
    hidden, pre = groups.activate(up.terms(groups, Rows(x, by_token=True)), up.bias, activation, keep)
    outputs = groups.matmul(down.terms(groups, Rows(hidden)), down.bias, groups.addend_dtype)
    return groups.combine(outputs, weights, groups.dtype), pre


def backward(
    groups: Groups,
    grad: Tensor,
    pre: Tensor,
    x: Tensor,
    weights: Tensor,
    up: Projection,
    down: Projection,
    activation: Activation,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The gradients of x, of the routing weights, and of the fields of `up` and then `down`, where wanted.

    A routing weight's gradient is grad . output = (grad W_down) . activation + grad . bias, so the experts' outputs
    are neither saved nor computed again.
    """
    (want_x, want_weights), want_up, want_down = wanted[:2], wanted[2 : 2 + len(up)], wanted[2 + len(up) :]
    grad_rows = Rows(grad, by_token=True)
    row_weights = groups.to_rows(weights).to(groups.sum_dtype)
    back = down.transposed(groups).terms(groups, grad_rows)
    d_pre, weighted, d_row_weights = groups.activate_backward(back, pre, activation, row_weights)
    d_down = down.gradients(groups, back, Rows(weighted), row_weights, want_down)
    del weighted

    d_x = d_weights = None
    if want_weights:
        if down.bias is not None:
            d_row_weights += groups.matmul([(grad_rows, down.bias[:, None])], None, groups.sum_dtype)[:, 0]
        d_weights = groups.to_pairs(d_row_weights).to(weights.dtype)
    if not (want_x or any(want_up)):
        return [d_x, d_weights, *(None for _ in up), *d_down]
    back = up.transposed(groups).terms(groups, Rows(d_pre))
    if want_x:
        d_x = groups.combine(groups.matmul(back, None, groups.addend_dtype), None, x.dtype)
    d_up = up.gradients(groups, back, Rows(x, by_token=True), row_weights.new_ones(len(row_weights)), want_up)
    return [d_x, d_weights, *d_up, *d_down]
