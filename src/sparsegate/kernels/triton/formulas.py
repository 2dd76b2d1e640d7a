"""An `Activation` as Triton functions."""

from collections.abc import Callable
from functools import cache
from typing import Any, Self

import triton
import triton.language as tl

from sparsegate.kernels.activations import Activation
from sparsegate.kernels.triton.tracing import Traced, jit


@triton.jit
def _tanh(x):
    """Near zero, where the sigmoid's form cancels, the series."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.04, series, 2 * tl.sigmoid(2 * x) - 1)


class _Float(Traced):
    def sigmoid(self) -> Self:
        return self.let(f"tl.sigmoid({self})")

    def tanh(self) -> Self:
        return self.let(f"_tanh({self})")

    def erf(self) -> Self:
        return self.let(f"tl.erf({self})")

    def exp(self) -> Self:
        return self.let(f"tl.exp({self})")

    def sign(self) -> Self:
        return self.let(f"tl.where({self} > 0, 1.0, tl.where({self} < 0, -1.0, 0.0))")

    def relu(self) -> Self:
        return self.clamp(min=0.0)

    def clamp(self, min: float | None = None, max: float | None = None) -> Self:
        """By comparisons, which let NaN through as torch does. A GPU's minimum and maximum drop it."""
        x = self if min is None else self.let(f"tl.where({self} < {float(min)}, {float(min)}, {self})")
        return x if max is None else x.let(f"tl.where({x} > {float(max)}, {float(max)}, {x})")


def _trace(formula: Callable[[Any, Any], object]) -> Any:
    lines: dict[str, str] = {}
    return jit("gate, up", lines, formula(_Float("gate", lines), _Float("up", lines)), _tanh)


@cache
def value(activation: Activation) -> Any:
    """(gate, up) -> the activation. Without a gate, `up` is ignored."""
    return _trace(activation.value)


@cache
def value_and_slopes(activation: Activation) -> Any:
    """(gate, up) -> the activation, its slope by the first input and its slope by the last."""

    def formula(gate: Any, up: Any) -> object:
        result, slopes = activation.value_and_slopes(gate, up)
        return result, slopes[0], slopes[-1]

    return _trace(formula)
