"""A small language for the innermost loops, where the choice of registers and instructions must be ours.

A function marked `@emitted` runs once, while Numba compiles its caller. Plain Python loops in it unroll, and
`code.range`, `code.when` and `code.switch` become control flow in the generated code.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager

from llvmlite import ir
from numba.core import cgutils

from sparsegate.kernels.activations import Activation
from sparsegate.kernels.cpu.isa import Isa
from sparsegate.kernels.cpu.lanes import F32, I16, I32, I64, Int, Lanes, call, word

FORMATS = FLOAT32, BFLOAT16, FLOAT16 = range(3)
"""How numbers are stored. A format is a run-time value, so one compiled kernel serves every mix of dtypes."""

CACHE_LINE = 64


class Variable[V: (Int, Lanes)]:
    """A value that changes across a run-time loop or branch. It lives in a register."""

    def __init__(self, initial: V) -> None:
        self.make: Callable[[ir.IRBuilder, ir.Value], V] = type(initial)
        self.builder = initial.builder
        self.slot = cgutils.alloca_once_value(self.builder, initial.ir)

    @property
    def value(self) -> V:
        return self.make(self.builder, self.builder.load(self.slot))

    @value.setter
    def value(self, value: V) -> None:
        self.builder.store(value.ir, self.slot)


Totals = list[list[Variable[Lanes]]]
"""A tile of running sums."""


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's `bfloat`, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()


class Code:
    """The function being generated."""

    arguments: ir.Value  # points to the first of a kernel's, where the function is given that pointer

    def __init__(self, builder: ir.IRBuilder, isa: Isa, activation: Activation) -> None:
        self.builder, self.isa, self.activation = builder, isa, activation
        self.lanes, self.vector_bytes = isa.lanes, 4 * isa.lanes
        self.zeros = Lanes(builder, ir.VectorType(F32, isa.lanes)(None))

    def integer(self, value: Int | int) -> Int:
        return Int(self.builder, word(value))

    def range(self, stop: Int | int, step: Int | int = 1) -> Iterator[Int]:
        """A run-time loop, kept as written: LLVM's own unrolling only adds branches and compile time here."""
        builder, index = self.builder, Variable(self.integer(0))
        body, done = builder.append_basic_block("loop"), builder.append_basic_block("done")
        builder.cbranch((index.value < stop).ir, body, done)
        builder.position_at_end(body)
        yield index.value
        index.value += step
        builder.cbranch((index.value < stop).ir, body, done).set_metadata("llvm.loop", self._keep_rolled(body))
        builder.position_at_end(done)

    def vectors(self, count: Int | int) -> Iterator[tuple[Int, Int | None]]:
        """Walk `count` numbers a vector at a time. Yields each start, and how many remain if that is under a vector."""
        count = self.integer(count)
        tail = count % self.lanes
        for start in self.range(count - tail, self.lanes):
            yield start, None
        with self.when(tail):
            yield count - tail, tail

    def claims(self, stop: Int | int, step: int) -> Iterator[Int]:
        """A loop that the threads of an `emitted_kernel` share: each turn takes the next start that none has had."""
        builder = self.builder
        head, body, done = (builder.append_basic_block(name) for name in ("claim", "claimed", "done"))
        builder.branch(head)
        builder.position_at_end(head)
        start = Int(builder, builder.atomic_rmw("add", self.arguments, I64(step), "monotonic"))
        builder.cbranch((start < stop).ir, body, done)
        builder.position_at_end(body)
        yield start
        builder.branch(head)
        builder.position_at_end(done)

    def when(self, condition: Int | int) -> AbstractContextManager[None]:
        """A run-time branch, taken unless the condition is zero."""
        return self.builder.if_then(cgutils.is_not_null(self.builder, word(condition)))

    def switch(self, value: Int | int, cases: Iterable[int]) -> Iterator[int]:
        """Generate the body once for each case that `value` may be."""
        if isinstance(value, int):
            yield value
            return
        done = self.builder.append_basic_block("merge")
        choice = self.builder.switch(value.ir, done)
        for case in cases:
            block = self.builder.append_basic_block("case")
            choice.add_case(I64(case), block)
            self.builder.position_at_end(block)
            yield case
            self.builder.branch(done)
        self.builder.position_at_end(done)

    def size(self, format: Int | int) -> Int:
        return (self.integer(format) > FLOAT32).select(2, 4)

    def load(self, address: Int, format: Int | int = FLOAT32, count: Int | None = None) -> Lanes:
        """A vector of numbers, widened to fp32. With `count`, only so many are read and the rest are zero."""
        builder, result = self.builder, Variable(self.zeros)
        if count is not None:
            spare = self._spare()
            self.copy(spare, address, count * self.size(format))
            address = spare
        for case in self.switch(format, FORMATS):
            stored = builder.load(address.pointer(ir.VectorType(_ELEMENTS[case], self.lanes)), align=1)
            if case == BFLOAT16:
                bits, constant = self.zeros.bits()
                stored = builder.shl(builder.zext(stored, bits.type), constant(16))
            elif case == FLOAT16:
                stored = builder.fpext(stored, self.zeros.ir.type)
            result.value = self.zeros.like(stored)
        return result.value

    def store(self, address: Int, value: Lanes, format: Int | int = FLOAT32, count: Int | None = None) -> None:
        """Round to the format and store: all lanes, or the first `count`."""
        builder, target = self.builder, address if count is None else self._spare()
        for case in self.switch(format, FORMATS):
            kind, stored = ir.VectorType(_ELEMENTS[case], self.lanes), value.ir
            if case == BFLOAT16:
                stored = self._to_bfloat16(value)
            elif case == FLOAT16:
                stored = builder.fptrunc(stored, kind)
            builder.store(stored, target.pointer(kind), align=1)
        if count is not None:
            self.copy(address, target, count * self.size(format))

    def load_pairs(self, first: Int, second: Int, format: int, interleave: bool) -> Lanes:
        """Words of two bf16 values, from two vectors of numbers: alternating, or one vector after the other."""
        halves = [
            self.builder.load(address.pointer(ir.VectorType(I16, self.lanes)), align=1)
            if format == BFLOAT16
            else self._round_for_pairs(self.load(address, format))
            for address in (first, second)
        ]
        order = [i // 2 + i % 2 * self.lanes if interleave else i for i in range(2 * self.lanes)]
        return self.zeros.like(self.builder.shuffle_vector(*halves, ir.VectorType(I32, len(order))(order)))

    def load_number(self, address: Int, format: Int | int) -> Lanes:
        """One number, widened to fp32, in every lane."""
        result = Variable(self.zeros)
        for case in self.switch(format, FORMATS):
            stored = self.builder.load(address.pointer(_ELEMENTS[case]), align=1)
            if case == BFLOAT16:
                stored = self.builder.bitcast(self.builder.shl(self.builder.zext(stored, I32), I32(16)), F32)
            result.value = self.spread(self.builder.fpext(stored, F32) if case == FLOAT16 else stored)
        return result.value

    def load_integer(self, address: Int) -> Int:
        return Int(self.builder, self.builder.load(address.pointer(I64)))

    def store_integer(self, address: Int, value: Int) -> None:
        self.builder.store(value.ir, address.pointer(I64))

    def store_number(self, address: Int, value: Lanes) -> None:
        """Store the first lane, as fp32."""
        self.builder.store(self.builder.extract_element(value.ir, I32(0)), address.pointer(F32))

    def add_sum(self, address: Int, value: Lanes) -> None:
        """Add the sum of the lanes to one fp32 number in memory."""
        self.store_number(address, self.broadcast(address) + value.sum())

    def broadcast(self, address: Int) -> Lanes:
        """One word, in every lane."""
        return self.spread(self.builder.load(address.pointer(F32)))

    def spread(self, scalar: ir.Value) -> Lanes:
        first = self.zeros.like(self.builder.insert_element(self.zeros.ir, scalar, I32(0)))
        return first.shuffle(first, [0] * self.lanes)

    def constant(self, values: Iterable[float]) -> Lanes:
        return self.zeros.like(self.zeros.ir.type([float(value) for value in values]))

    def number(self, value: Int | int) -> Lanes:
        return self.spread(self.builder.sitofp(word(value), F32))

    def from_bits(self, value: Int | int) -> Lanes:
        """The number of a `Float` argument."""
        return self.spread(self.builder.bitcast(self.builder.trunc(word(value), I32), F32))

    def first(self, count: Int | None, value: Lanes, fill: float) -> Lanes:
        """`value`, with `fill` in the lanes past `count`."""
        return value if count is None else (self._places() - self.number(count)).if_("<", 0, value, fill)

    def one_hot(self, lane: Int) -> Lanes:
        """1 in that lane, if there is one, and 0 in the others."""
        return (self._places() - self.number(lane)).if_("==", 0, 1, 0)

    def add_words(self, total: Lanes, left: Lanes, right: Lanes) -> Lanes:
        """`total` plus the product of packed words."""
        if self.isa.pairs is None:
            return total + left * right
        operands = [self.builder.bitcast(each.ir, ir.VectorType(_BFLOAT, 2 * self.lanes)) for each in (left, right)]
        return total.like(call(self.builder, self.isa.pairs.product, total.ir.type, total.ir, *operands))

    def prefetch(self, address: Int, level: int = 2) -> None:
        """Start a line on its way to that level of cache. Any address is harmless."""
        call(self.builder, "llvm.prefetch.p0", ir.VoidType(), address.pointer(I32), I32(0), I32(4 - level), I32(1))

    def align_spills(self) -> None:
        """LLVM aligns a frame only if it holds an aligned object. Otherwise a spilled vector straddles two lines."""
        slot = cgutils.alloca_once(self.builder, I64)
        slot.align = CACHE_LINE
        self.builder.asm(ir.FunctionType(ir.VoidType(), [slot.type]), "", "r", [slot], side_effect=True)

    def copy(self, target: Int, source: Int, size: Int) -> None:
        cgutils.raw_memcpy(self.builder, target.pointer(I16), source.pointer(I16), size.ir, 1)

    def _places(self) -> Lanes:
        return self.constant(range(self.lanes))

    def _keep_rolled(self, loop: ir.Block) -> ir.MDValue:
        """A loop's metadata must begin with a reference to itself, which llvmlite has no call for."""
        module = self.builder.module
        node = module.add_metadata([loop.function.name + loop.name])
        node.operands = (node, module.add_metadata(["llvm.loop.unroll.disable"]))
        return node

    def _spare(self) -> Int:
        return Int(self.builder, self.builder.ptrtoint(Variable(self.zeros).slot, I64))

    def _round_for_pairs(self, value: Lanes) -> ir.Value:
        assert self.isa.pairs
        rounded = call(self.builder, self.isa.pairs.rounding, ir.VectorType(_BFLOAT, self.lanes), value.ir)
        return self.builder.bitcast(rounded, ir.VectorType(I16, self.lanes))

    def _to_bfloat16(self, value: Lanes) -> ir.Value:
        """Round to nearest, ties to even. NaN is set apart, since the carry could turn it into a number."""
        builder, (bits, constant) = self.builder, value.bits()
        odd = builder.and_(builder.lshr(bits, constant(16)), constant(1))
        rounded = builder.lshr(builder.add(builder.add(bits, constant(0x7FFF)), odd), constant(16))
        rounded = builder.select(builder.fcmp_unordered("uno", value.ir, value.ir), constant(0x7FC0), rounded)
        return builder.trunc(rounded, ir.VectorType(I16, self.lanes))


_ELEMENTS = {FLOAT32: F32, BFLOAT16: I16, FLOAT16: ir.HalfType()}
