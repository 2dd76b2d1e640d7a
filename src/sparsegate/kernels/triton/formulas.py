"""An `Activation` as Triton functions. Triton compiles source text, so the formula runs on values that write theirs."""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Callable
from functools import cache
from typing import Any

import triton
import triton.language as tl

from sparsegate.kernels.activations import Activation


@triton.jit
def _tanh(x):
    """Near zero, where the sigmoid's form cancels, the series."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.04, series, 2 * tl.sigmoid(2 * x) - 1)


class _Traced:
    """A variable of the function being written. `lines` maps each expression so far to the variable that holds it."""

    def __init__(self, name: str, lines: dict[str, str]) -> None:
        self.name, self.lines = name, lines

    def __str__(self) -> str:
        return self.name

    def _let(self, expression: str) -> _Traced:
        return _Traced(self.lines.setdefault(expression, f"v{len(self.lines)}"), self.lines)

    def __add__(self, other: _Traced | float) -> _Traced:
        return self._let(f"{self} + {other}")

    def __sub__(self, other: _Traced | float) -> _Traced:
        return self._let(f"{self} - {other}")

    def __rsub__(self, other: float) -> _Traced:
        return self._let(f"{other} - {self}")

    def __mul__(self, other: _Traced | float) -> _Traced:
        return self._let(f"{self} * {other}")

    __radd__, __rmul__ = __add__, __mul__

    def sigmoid(self) -> _Traced:
        return self._let(f"tl.sigmoid({self})")

    def tanh(self) -> _Traced:
        return self._let(f"_tanh({self})")

    def erf(self) -> _Traced:
        return self._let(f"tl.erf({self})")

    def exp(self) -> _Traced:
        return self._let(f"tl.exp({self})")

    def sign(self) -> _Traced:
        return self._let(f"tl.where({self} > 0, 1.0, tl.where({self} < 0, -1.0, 0.0))")

    def relu(self) -> _Traced:
        return self.clamp(min=0.0)

    def clamp(self, min: float | None = None, max: float | None = None) -> _Traced:
        """By comparisons, which let NaN through as torch does. A GPU's minimum and maximum drop it."""
        x = self if min is None else self._let(f"tl.where({self} < {float(min)}, {float(min)}, {self})")
        return x if max is None else x._let(f"tl.where({x} > {float(max)}, {float(max)}, {x})")


def _trace(formula: Callable[[_Traced, _Traced], list[_Traced]]) -> Any:
    lines: dict[str, str] = {}
    results = formula(_Traced("gate", lines), _Traced("up", lines))
    body = "".join(f"    {name} = {expression}\n" for expression, name in lines.items())
    body += f"    return {', '.join(map(str, results))}\n"
    name = f"formula_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    source, file = f"def {name}(gate, up):\n{body}", f"<sparsegate {name}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # where `inspect` looks
    scope = {"__name__": __name__, "tl": tl, "_tanh": _tanh}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name])


@cache
def value(activation: Activation) -> Any:
    """(gate, up) -> the activation. Without a gate, `up` is ignored."""
    return _trace(lambda gate, up: [activation.value(gate, up)])


@cache
def value_and_slopes(activation: Activation) -> Any:
    """(gate, up) -> the activation, its slope by the first input and its slope by the last."""

    def formula(gate: _Traced, up: _Traced) -> list[_Traced]:
        result, slopes = activation.value_and_slopes(gate, up)
        return [result, slopes[0], slopes[-1]]

    return _trace(formula)
