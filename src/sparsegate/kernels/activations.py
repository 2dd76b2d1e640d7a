"""What happens between an expert's two matmuls, described once for every backend.

The formulas use only arithmetic and a few of `torch.Tensor`'s methods. Given tensors they compute; given a backend's
own value type they emit its code; given `Dual` numbers of either they also yield the derivative.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any

from torch import Tensor

Value = Any  # a Tensor, or anything with the same methods

# Each function is a value x times a switch that reads s. Ordinarily both are the gate.
_FUNCTIONS: dict[str, Callable[[Value, Value], Value]] = {
    "silu": lambda x, s: x * s.sigmoid(),
    "gelu": lambda x, s: x * ((s * math.sqrt(0.5)).erf() * 0.5 + 0.5),
    "gelu_tanh": lambda x, s: x * (s * (s * s * 0.044715 + 1.0) * math.sqrt(8 / math.pi)).sigmoid(),
    "relu": lambda x, s: x.relu(),
    "relu2": lambda x, s: x.relu() * s.relu(),
}


@dataclass(frozen=True)
class Activation:
    """`function(gate) * up` if gated, or else `function(gate)`, with the bounds that published models add.

    Attributes:
        function: "silu", "gelu", "gelu_tanh", "relu" or "relu2" (squared ReLU).
        gated: whether the first matmul gives 2F columns, gate and up, or F.
        interleaved: whether gate and up columns alternate. By default all gate columns come first.
        sharpness: scales what the function's switch reads: SiLU becomes `gate * sigmoid(sharpness * gate)`.
        gate_limit: caps the gate before the function.
        gate_soft_limit: squashes the gate to `limit * tanh(gate / limit)`, except where the switch reads it.
        function_limit: caps the function's result.
        up_limit: clamps up to [-limit, limit].
        up_soft_limit: squashes up to `limit * tanh(up / limit)`.
        up_offset: is added to up, last.
    """

    function: str = "silu"
    gated: bool = True
    interleaved: bool = False
    sharpness: float = 1.0
    gate_limit: float | None = None
    gate_soft_limit: float | None = None
    function_limit: float | None = None
    up_limit: float | None = None
    up_soft_limit: float | None = None
    up_offset: float = 0.0
    key: str = field(init=False, repr=False, compare=False)  # the fields as text, which an operator's schema can carry

    def __post_init__(self) -> None:
        if self.function not in _FUNCTIONS:
            raise ValueError(f"unknown function {self.function!r}; choose one of {', '.join(_FUNCTIONS)}.")
        if self.interleaved and not self.gated:
            raise ValueError("interleaved=True needs gate and up columns; set gated=True or drop it.")
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.init}
        for name, value in values.items():
            if (name == "sharpness" or name.endswith("limit")) and value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name}={value} must be positive and finite.")
        object.__setattr__(self, "key", repr(tuple(map(_literal, values.values()))))

    @staticmethod
    def of(activation: str | Activation) -> Activation:
        """The description behind a name such as "swiglu"."""
        if isinstance(activation, Activation):
            return activation
        if activation not in NAMED:
            raise ValueError(f"unknown activation {activation!r}; choose one of {', '.join(NAMED)}.")
        return NAMED[activation]

    @staticmethod
    @cache
    def from_key(key: str) -> Activation:
        return Activation(*ast.literal_eval(key))

    @property
    def inputs(self) -> int:
        """How many columns of the first matmul make one column of the result."""
        return 2 if self.gated else 1

    def __call__(self, pre: Tensor) -> Tensor:
        """[..., 2F] or [..., F] -> [..., F]."""
        return self.value(*self.split(pre))

    def split(self, pre: Tensor) -> tuple[Tensor, ...]:
        """Views of the gate columns and, if gated, the up columns."""
        if self.interleaved:
            return pre[..., 0::2], pre[..., 1::2]
        return pre.tensor_split(self.inputs, -1)

    def value(self, gate: Value, up: Value = None) -> Value:
        return self._gate(gate) * self._up(up) if self.gated else self._gate(gate)

    def value_and_slopes(self, gate: Value, up: Value = None) -> tuple[Value, list[Value]]:
        """The result, and its derivative by each input."""
        left = self._gate(Dual(gate, 1.0))
        if not self.gated:
            return left.value, [left.slope]
        right = self._up(Dual(up, 1.0))
        return left.value * right.value, [left.slope * right.value, left.value * right.slope]

    def _gate(self, x: Value) -> Value:
        if self.gate_limit is not None:
            x = x.clamp(max=self.gate_limit)
        switch = x if self.sharpness == 1 else x * self.sharpness
        x = _FUNCTIONS[self.function](_squash(x, self.gate_soft_limit), switch)
        return x if self.function_limit is None else x.clamp(max=self.function_limit)

    def _up(self, x: Value) -> Value:
        if self.up_limit is not None:
            x = x.clamp(min=-self.up_limit, max=self.up_limit)
        x = _squash(x, self.up_soft_limit)
        return x + self.up_offset if self.up_offset else x


def _literal(value: Any) -> Any:
    """NumPy's numbers, and their like, as Python's own."""
    return value if value is None or isinstance(value, str | bool) else float(value)


def _squash(x: Value, limit: float | None) -> Value:
    return x if limit is None else (x * (1 / limit)).tanh() * limit


NAMED = {
    "swiglu": Activation("silu"),
    "geglu": Activation("gelu"),
    "relu": Activation("relu", gated=False),
    "gelu": Activation("gelu", gated=False),
    "relu2": Activation("relu2", gated=False),
}


@dataclass(frozen=True)
class Dual:
    """A value with its derivative. At a kink the derivative is the one that torch's autograd gives."""

    value: Value
    slope: Value

    def __add__(self, constant: float) -> Dual:
        return Dual(self.value + constant, self.slope)

    def __mul__(self, other: Dual | float) -> Dual:
        if isinstance(other, Dual):
            return Dual(self.value * other.value, self.slope * other.value + self.value * other.slope)
        return Dual(self.value * other, self.slope * other)

    def sigmoid(self) -> Dual:
        y = self.value.sigmoid()
        return Dual(y, (y - y * y) * self.slope)

    def tanh(self) -> Dual:
        y = self.value.tanh()
        return Dual(y, (1.0 - y * y) * self.slope)

    def erf(self) -> Dual:
        return Dual(self.value.erf(), (self.value * self.value * -1.0).exp() * (2 / math.sqrt(math.pi) * self.slope))

    def relu(self) -> Dual:
        y = self.value.relu()
        return Dual(y, y.sign() * self.slope)

    def clamp(self, min: float | None = None, max: float | None = None) -> Dual:
        y = self.value.clamp(min=min, max=max)
        slope = self.slope if min is None else (y + -min).sign() * self.slope
        return Dual(y, slope if max is None else (max - y).sign() * slope)
