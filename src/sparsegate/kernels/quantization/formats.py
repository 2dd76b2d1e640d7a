"""The formats of quantised weights. The kernels, the readers and `size` all follow from a row of `FORMATS`.

Each row of a matrix stands alone, as a run of blocks, and is padded with zeros to fill its last one. A block unpacks
into unsigned codes and scales, and a code stands for `(code - zero_point) * scale - minimum`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

WIDTH_STEP = 32
"""The width of a quantised matrix is a multiple of this."""

ROTATED = 128
"""How many numbers the rotation mixes."""

_VECTOR_BYTES = 64 if torch.cpu.get_capabilities().get("avx512_f") else 32  # a span's codes fill whole vectors
_GAUSSIAN_STEP = 0.3352  # of the 16 even levels that fit a unit normal best (Max, 1960)


class Block(Protocol):
    """What an unpacking reads. It runs on tensors, and on the vectors of generated code, so it is written once."""

    def bytes(self, start: int, count: int) -> Any:
        """Unsigned bytes, which take `&`, `|`, `^`, `<<` and `>>`."""

    def number(self, start: int, dtype: torch.dtype) -> Any:
        """A float of 16 or 32 bits, which takes arithmetic."""

    def look_up(self, byte: Any, table: Sequence[float]) -> Any:
        """The number that a single byte indexes: an integer scale, say, or one in 8-bit floating point."""


class Unpacked(NamedTuple):
    """A block's codes in order, in equal pieces of 16 bytes or more, and the numbers of each scale's run."""

    codes: Sequence[Any]
    scales: Sequence[Any]
    minimums: Sequence[Any] = ()


@dataclass(frozen=True, eq=False)
class Format:
    """A way to store weights.

    Attributes:
        block, block_bytes: the numbers in a block, which is a power of two from 16 to 256, and its size.
        run: how many consecutive numbers share a scale; a power of two from 16 on.
        code_bits: those of the largest code that a kernel multiplies, after `levels`.
        pack: makes blocks [..., bytes] of fp32 numbers [..., block]. A format that is only read has none.
        levels: up to 16 uneven codes, which the unpacked ones index.
        rotated: whether each 128 numbers were multiplied by a fixed orthogonal matrix first. That spreads outliers, so
            that one scale serves them all with no calibration. Matmuls rotate their activations likewise.
        least_span: short where the weights are so fine that rounding long runs of activations would cost more.
    """

    name: str
    block: int
    block_bytes: int
    run: int
    code_bits: int
    zero_point: float
    unpack: Callable[[Block], Unpacked] = field(repr=False)
    pack: Callable[[Tensor], Tensor] | None = field(default=None, repr=False)
    levels: tuple[int, ...] = ()
    has_minimums: bool = False
    rotated: bool = False
    least_span: int = ROTATED

    @cached_property
    def span(self) -> int:
        """How many numbers a kernel unpacks at a time, and how many activations share a scale."""
        return max(self.block, self.least_span)

    @cached_property
    def runs(self) -> int:
        """Those of a span."""
        return self.span // self.run

    def row_bytes(self, width: int) -> int:
        unit = self.span if self.rotated else self.block
        return -(-width // unit) * (unit // self.block) * self.block_bytes


def rotation_sign(index: int) -> int:
    """Before its Hadamard matrix, the rotation flips signs by the Rudin-Shapiro sequence, so that constants spread."""
    return -1 if (index & index >> 1).bit_count() % 2 else 1


def _unpack_int8(block: Block) -> Unpacked:
    return Unpacked([block.bytes(0, 128)], [block.number(128, torch.bfloat16)])


def _unpack_int4(block: Block) -> Unpacked:
    pairs = block.bytes(0, 64)
    return Unpacked([pairs & 15, pairs >> 4], [block.number(64, torch.bfloat16)])


def _pack_evenly(numbers: Tensor, bits: int) -> Tensor:
    top = 2**bits - 1

    def codes_for(scales: Tensor) -> Tensor:
        return (numbers * scales.clamp(min=1e-30).reciprocal()).add_((top + 1) / 2).clamp_(0, top).floor_()

    if bits == 8:
        scales = numbers.abs().amax(-1, keepdim=True) / (top / 2)
    else:  # clipping the tails costs less than coarse steps, so fit the scale by least squares
        scales = torch.linalg.vector_norm(numbers, dim=-1, keepdim=True) * (_GAUSSIAN_STEP * 128**-0.5)
        for _ in range(2):
            levels = codes_for(scales).sub_(top / 2)
            scales = (torch.linalg.vecdot(levels, numbers) / torch.linalg.vecdot(levels, levels))[..., None]
    if not scales.isfinite().all():
        raise ValueError("the weight holds NaN or infinity, which cannot be quantised; check the checkpoint.")
    scales = scales.bfloat16()
    codes = codes_for(scales.float()).to(torch.uint8)
    if bits == 4:
        codes = codes[..., :64] | codes[..., 64:] << 4
    return torch.cat([codes, scales.view(torch.uint8)], -1)


# The rest are ggml's, as GGUF files hold them. Uneven levels are raised by the zero point, so that none is negative.
_IQ4_LEVELS = tuple(128 + each for each in (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
_FP4_LEVELS = tuple(12 + sign * each for sign in (1, -1) for each in (0, 1, 2, 3, 4, 6, 8, 12))  # E2M1, doubled
_HALVED_POWERS = [2.0 ** (exponent - 128) for exponent in range(256)]  # E8M0
_SIGNED_BYTES = [*range(128), *range(-128, 0)]


def _nibbles(block: Block, start: int, count: int, *, times: int = 1) -> list[Any]:
    """The low halves of `count` bytes and then their high halves, so many `times` over."""
    pieces = [block.bytes(start + i * count, count) for i in range(times)]
    return [half for pairs in pieces for half in (pairs & 15, pairs >> 4)]


def _unpack_q8_0(block: Block) -> Unpacked:
    return Unpacked([block.bytes(2, 32) ^ 128], [block.number(0, torch.float16)])


def _unpack_q4_0(block: Block) -> Unpacked:
    return Unpacked(_nibbles(block, 2, 16), [block.number(0, torch.float16)])


def _unpack_mxfp4(block: Block) -> Unpacked:
    return Unpacked(_nibbles(block, 1, 16), [block.look_up(block.bytes(0, 1), _HALVED_POWERS)])


def _with_k_factors(block: Block, codes: list[Any]) -> Unpacked:
    """A block of Q4_K or Q5_K opens with a scale and a minimum, and then a 6-bit factor of each for every run."""

    def factored(number: Any, start: int, shift: int) -> list[Any]:
        first = [block.bytes(start + i, 1) for i in range(4)]
        last = [block.bytes(12 + i, 1) >> shift & 15 | first[i] >> 6 << 4 for i in range(4)]
        return [number * block.look_up(each & 63, range(64)) for each in first + last]

    scale, minimum = block.number(0, torch.float16), block.number(2, torch.float16)
    return Unpacked(codes, factored(scale, 4, 0), factored(minimum, 8, 4))


def _unpack_q4_k(block: Block) -> Unpacked:
    return _with_k_factors(block, _nibbles(block, 16, 32, times=4))


def _unpack_q5_k(block: Block) -> Unpacked:
    high, lows = block.bytes(16, 32), _nibbles(block, 48, 32, times=4)
    return _with_k_factors(block, [low | (high >> i & 1) << 4 for i, low in enumerate(lows)])


def _unpack_q6_k(block: Block) -> Unpacked:
    codes, scale = [], block.number(208, torch.float16)
    for half, quarter in product(range(2), range(4)):
        low = block.bytes(64 * half + 32 * (quarter % 2), 32) >> 4 * (quarter // 2) & 15
        codes.append(low | (block.bytes(128 + 32 * half, 32) >> 2 * quarter & 3) << 4)
    return Unpacked(codes, [scale * block.look_up(block.bytes(192 + i, 1), _SIGNED_BYTES) for i in range(16)])


def _unpack_iq4_xs(block: Block) -> Unpacked:
    scales, scale = [], block.number(0, torch.float16)
    for run in range(8):
        low = block.bytes(4 + run // 2, 1) >> 4 * (run % 2) & 15
        high = block.bytes(2 + run // 4, 1) >> 2 * (run % 4) & 3
        scales.append(scale * block.look_up(low | high << 4, range(-32, 32)))
    return Unpacked(_nibbles(block, 8, 16, times=8), scales)


_ROWS = (
    # name, block, its bytes, run, code bits, zero point, unpack, pack
    Format("int8", 128, 130, 128, 8, 127.5, _unpack_int8, partial(_pack_evenly, bits=8), rotated=True),
    Format("int4", 128, 66, 128, 4, 7.5, _unpack_int4, partial(_pack_evenly, bits=4), rotated=True),
    Format("q8_0", 32, 34, 32, 8, 128, _unpack_q8_0, least_span=_VECTOR_BYTES),
    Format("q4_0", 32, 18, 32, 4, 8, _unpack_q4_0),
    Format("q4_k", 256, 144, 32, 4, 0, _unpack_q4_k, has_minimums=True),
    Format("q5_k", 256, 176, 32, 5, 0, _unpack_q5_k, has_minimums=True),
    Format("q6_k", 256, 210, 16, 6, 32, _unpack_q6_k),
    Format("iq4_nl", 32, 18, 32, 8, 128, _unpack_q4_0, levels=_IQ4_LEVELS),
    Format("iq4_xs", 256, 136, 32, 8, 128, _unpack_iq4_xs, levels=_IQ4_LEVELS),
    Format("mxfp4", 32, 17, 32, 5, 12, _unpack_mxfp4, levels=_FP4_LEVELS),
)
FORMATS = {row.name: row for row in _ROWS}


def writable_formats() -> list[str]:
    """The names of those that floats can be rounded to. The others are only read."""
    return [name for name, row in FORMATS.items() if row.pack]


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"unknown quantisation {name!r}; choose {' or '.join(writable_formats())}.")
    return FORMATS[name]
