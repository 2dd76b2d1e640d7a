"""Values in generated code. Python's operators on them emit instructions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic."""
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _integer(instruction: str, *predicate: str) -> Callable[[Int, Int | int], Int]:
    return lambda self, other: Int(self.builder, getattr(self.builder, instruction)(*predicate, self.ir, word(other)))


def _floating(instruction: str) -> Callable[[Lanes, Lanes | float], Lanes]:
    def emit(self: Lanes, other: Lanes | float) -> Lanes:
        return self.like(getattr(self.builder, instruction)(self.ir, self.splat(other).ir, flags=["contract"]))

    return emit


def word(value: Int | int) -> ir.Value:
    return value.ir if isinstance(value, Int) else I64(value)


@dataclass
class Int:
    """A 64-bit integer or address, or the truth value of a comparison. Division is of non-negative numbers."""

    builder: ir.IRBuilder
    ir: ir.Value

    __add__ = __radd__ = _integer("add")
    __mul__ = __rmul__ = _integer("mul")
    __sub__ = _integer("sub")
    __floordiv__ = _integer("udiv")
    __mod__ = _integer("urem")
    __and__ = _integer("and_")
    __rshift__ = _integer("lshr")
    __lt__ = _integer("icmp_signed", "<")
    __gt__ = _integer("icmp_signed", ">")

    def select(self, then: Int | int, otherwise: Int | int) -> Int:
        return Int(self.builder, self.builder.select(self.ir, word(then), word(otherwise)))

    def at_most(self, limit: Int | int) -> Int:
        return (self < limit).select(self, limit)

    def at_least(self, limit: Int | int) -> Int:
        return (self > limit).select(self, limit)

    def pointer(self, kind: ir.Type) -> ir.Value:
        return self.builder.inttoptr(self.ir, kind.as_pointer())


@dataclass
class Lanes:
    """A vector of fp32 values, or of words that only move. The methods are those of tensors that activations use."""

    builder: ir.IRBuilder
    ir: ir.Value

    __add__ = __radd__ = _floating("fadd")
    __mul__ = __rmul__ = _floating("fmul")
    __sub__ = _floating("fsub")
    __truediv__ = _floating("fdiv")

    def __rsub__(self, other: float) -> Lanes:
        return self.splat(other) - self

    def __len__(self) -> int:
        return self.ir.type.count

    def like(self, value: ir.Value) -> Lanes:
        """`value`'s bits, as lanes."""
        return Lanes(self.builder, self.builder.bitcast(value, self.ir.type))

    def splat(self, value: Lanes | float) -> Lanes:
        return value if isinstance(value, Lanes) else Lanes(self.builder, self.ir.type([float(value)] * len(self)))

    def bits(self) -> tuple[ir.Value, Callable[[int], ir.Value]]:
        """The lanes as integers, and a maker of constants of that type."""
        kind = ir.VectorType(I32, len(self))
        return self.builder.bitcast(self.ir, kind), lambda value: kind([value] * len(self))

    def if_(self, predicate: str, bound: float, then: Lanes | float, otherwise: Lanes | float) -> Lanes:
        """Compare each lane with `bound` and choose. NaN compares false."""
        holds = self.builder.fcmp_ordered(predicate, self.ir, self.splat(bound).ir)
        return self.like(self.builder.select(holds, self.splat(then).ir, self.splat(otherwise).ir))

    def shuffle(self, other: Lanes, places: Iterable[int]) -> Lanes:
        """Pick from this vector's lanes followed by `other`'s."""
        return self.like(self.builder.shuffle_vector(self.ir, other.ir, ir.VectorType(I32, len(self))(list(places))))

    def swap(self, span: int) -> Lanes:
        """Exchange neighbouring runs of `span` lanes."""
        return self.shuffle(self, [lane ^ span for lane in range(len(self))])

    def fenced(self) -> Lanes:
        """The same lanes, which LLVM may not fold into the arithmetic around them."""
        return self.like(call(self.builder, f"llvm.arithmetic.fence.v{len(self)}f32", self.ir.type, self.ir))

    def abs(self) -> Lanes:
        return self.like(call(self.builder, f"llvm.fabs.v{len(self)}f32", self.ir.type, self.ir))

    def maximum(self, other: Lanes) -> Lanes:
        return self.like(self.builder.select(self.builder.fcmp_ordered(">", self.ir, other.ir), self.ir, other.ir))

    def sum(self) -> Lanes:
        return self._fold(Lanes.__add__)

    def max(self) -> Lanes:
        return self._fold(Lanes.maximum)

    def _fold(self, combine: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
        """Reduce by halves, in an order that never varies. Every lane gets the result."""
        half = len(self) // 2
        while half:
            self = combine(self, self.swap(half))
            half //= 2
        return self

    def rsqrt(self) -> Lanes:
        return self.splat(1) / self.like(call(self.builder, f"llvm.sqrt.v{len(self)}f32", self.ir.type, self.ir))

    def clamp(self, min: float | None = None, max: float | None = None) -> Lanes:
        x = self if min is None else self.if_("<", min, min, self)
        return x if max is None else x.if_(">", max, max, x)

    def relu(self) -> Lanes:
        return self.clamp(min=0.0)

    def sign(self) -> Lanes:
        return self.if_(">", 0, 1, self.if_("<", 0, -1, 0))

    def polynomial(self, coefficients: Sequence[float]) -> Lanes:
        """Lowest power first."""
        total = self.splat(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total * self + coefficient
        return total

    def exp(self) -> Lanes:
        """2^n e^r with |r| <= ln(2) / 2. It saturates at e^+-60, which keeps later products clear of slow denormals."""
        x = self.clamp(-60.0, 60.0)
        shifted = x * (1 / math.log(2)) + ROUNDING
        n = shifted - ROUNDING
        r = x - n * _LN2_HIGH - n * (math.log(2) - _LN2_HIGH)
        bits, constant = shifted.bits()
        power = self.like(self.builder.shl(self.builder.add(bits, constant(127)), constant(23)))
        return r.polynomial([1 / math.factorial(degree) for degree in range(7)]) * power

    def sigmoid(self) -> Lanes:
        return self.splat(1) / ((self * -1).exp() + 1)

    def softplus(self) -> Lanes:
        """ln(1 + e^x), by ln(1 + y) = 2 artanh(y / (2 + y)) for y = e^-|x|."""
        small = (self.abs() * -1).exp()
        ratio = small / (small + 2)
        return self.relu() + ratio * (ratio * ratio).polynomial([2 / odd for odd in range(1, 16, 2)])

    def tanh(self) -> Lanes:
        square = self * self
        series = self * square.polynomial([1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])  # the other form cancels near 0
        return square.if_("<", 1 / 16, series, (self * 2).sigmoid() * 2 - 1)

    def erf(self) -> Lanes:
        """Abramowitz and Stegun 7.1.26: within 1.5e-7."""
        sign = self.sign()
        t = self.splat(1) / (self * sign * 0.3275911 + 1)
        tail = t.polynomial([0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
        return sign * (1 - tail * (self * self * -1.0).exp())


ROUNDING = 1.5 * 2**23  # added to a number, this rounds it and leaves the integer in the low bits
_LN2_HIGH = 355 / 512  # few enough bits that n times it is exact


def transpose(vectors: Sequence[Lanes]) -> list[Lanes]:
    """Transpose a square, by shuffles that every instruction set has: zips within 128 bits, then swaps of blocks."""
    size, rows = len(vectors), list[Any](vectors)
    zips = [[i // 4 * 4 + half + i % 4 // 2 + i % 2 * size for i in range(size)] for half in (0, 2)]
    for _ in range(2):
        rows = [rows[(i & ~3) + i % 4 // 2].shuffle(rows[(i & ~3) + i % 4 // 2 + 2], zips[i % 2]) for i in range(size)]
    block = 4
    while block < size:
        swaps = [[(i & ~block) + high + (size if i & block else 0) for i in range(size)] for high in (0, block)]
        rows = [rows[i & ~block].shuffle(rows[i | block], swaps[bool(i & block)]) for i in range(size)]
        block *= 2
    return rows
