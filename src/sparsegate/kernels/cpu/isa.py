"""The instruction sets that the kernels are generated for."""

from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding
import numba
import torch
from numba.core.codegen import get_host_cpu_features

from sparsegate.kernels.quantization import Format


@dataclass(frozen=True)
class Quads:
    """An LLVM intrinsic that multiplies four codes by four signed bytes, and adds the products to a 32-bit sum."""

    intrinsic: str
    halved: bool = False  # whether it gives two 16-bit sums of two products instead
    signed: bool = False  # whether it reads the codes as signed


@dataclass(frozen=True)
class Pairs:
    """LLVM intrinsics for words of two bf16 values."""

    product: str  # adds the dot product of two words to an fp32 sum
    rounding: str  # makes bf16 of fp32. Like the product, it takes a denormal for zero.


@dataclass(frozen=True, eq=False)
class Isa:
    """The register tile of one instruction set: `rows` x `vectors` sums, with registers to spare for the operands.

    Operands travel as 32-bit words. A word holds one fp32 value, two bf16 values where there are `pairs`, or four
    bytes where there are `quads`. A kernel for quantised weights is compiled for the one format of its `weights`.
    """

    name: str
    features: tuple[str, ...]
    lanes: int
    rows: int
    vectors: int
    pairs: Pairs | None = None
    quads: Quads | None = None
    weights: Format | None = None

    @property
    def format(self) -> Format:
        assert self.weights
        return self.weights

    @property
    def per_word(self) -> int:
        """The floats in a word."""
        return 2 if self.pairs else 1

    @property
    def chunk(self) -> int:
        """How many numbers of a line are packed at a time."""
        return self.format.span if self.quads else self.lanes * self.per_word


_AVX512_PAIRS = Pairs("llvm.x86.avx512bf16.dpbf16ps.512", "llvm.x86.avx512bf16.cvtneps2bf16.512")

AVX512_BF16 = Isa("avx512-bf16", ("avx512bf16", "avx512bw"), 16, 12, 2, _AVX512_PAIRS)
AVX512 = Isa("avx512", ("avx512f", "avx512bw"), 16, 12, 2)
AVX2 = Isa("avx2", ("avx2", "fma", "f16c"), 8, 6, 2)
NEON = Isa("neon", ("neon",), 4, 9, 2)  # LLVM spills from 24 sums

BY_PREFERENCE = (AVX512_BF16, AVX512, AVX2, NEON)

FOR_INTEGERS = (
    Isa("avx512-vnni", ("avx512vnni", "avx512bw"), 16, 12, 2, quads=Quads("llvm.x86.avx512.vpdpbusd.512")),
    Isa("avx-vnni", ("avxvnni", *AVX2.features), 8, 6, 2, quads=Quads("llvm.x86.avx512.vpdpbusd.256")),
    Isa("avx2-bytes", AVX2.features, 8, 6, 2, quads=Quads("llvm.x86.avx2.pmadd.ub.sw", halved=True)),
    Isa("neon-dot", ("dotprod",), 4, 9, 2, quads=Quads("llvm.aarch64.neon.sdot.v4i32.v16i8", signed=True)),
)

BYTE_SHUFFLES = {16: "llvm.x86.avx512.pshuf.b.512", 8: "llvm.x86.avx2.pshuf.b", 4: "llvm.aarch64.neon.tbl1.v16i8"}
"""By lanes: an intrinsic that looks each byte of a vector up in a table of 16."""

_ARM_FEATURES = {"dotprod": "dot", "bf16": "bf16"}  # LLVM's names, and torch's


@cache
def features() -> frozenset[str]:
    """The features of the processor that Numba compiles for, which `NUMBA_CPU_FEATURES` can narrow."""
    stated = numba.config.CPU_FEATURES
    listed = get_host_cpu_features() if stated is None else stated  # without AVX, if Numba has switched it off
    found = {each[1:] for each in listed.split(",") if each.startswith("+")}
    if llvmlite.binding.get_process_triple().startswith(("aarch64", "arm64")):
        found.add("neon")  # part of the architecture, so not every system lists it
        if stated is None:  # LLVM's probe reports neither of these, so ask the system
            found |= {name for name, key in _ARM_FEATURES.items() if torch.cpu.get_capabilities().get(key)}
    return frozenset(found)


@cache
def supported() -> tuple[Isa, ...]:
    return tuple(isa for isa in BY_PREFERENCE if features().issuperset(isa.features))


@cache
def widest() -> Isa:
    """The best set for fp32 arithmetic."""
    return next(isa for isa in supported() if not isa.pairs)


@cache
def for_integers() -> Isa | None:
    """The best set for quantised weights, if any serves."""
    return next((isa for isa in FOR_INTEGERS if features().issuperset(isa.features)), None)


@cache
def with_weights(isa: Isa, format: Format) -> Isa:
    return replace(isa, name=f"{isa.name}-{format.name}", weights=format)


def for_matmul(dtype: torch.dtype) -> Isa:
    """Pairs round their operands, so they serve only a matmul whose weights or inputs are bf16."""
    return supported()[0] if dtype == torch.bfloat16 else widest()
