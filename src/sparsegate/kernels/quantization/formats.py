"""The formats of quantised weights. The kernels, the readers and `size` all follow from a row of `FORMATS`.

Each row of a matrix stands alone, as a run of blocks, and is padded with zeros to fill its last one. A block unpacks
into unsigned codes and scales, and a code stands for `(code - zero_point) * scale - minimum`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

WIDTH_STEP = 32
"""The width of a quantised matrix is a multiple of this."""

ROTATED = 128
"""How many numbers the rotation mixes."""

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
    """A block's codes in order, in pieces of 16 bytes or a higher power of two, and the numbers of each scale's run."""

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

    @cached_property
    def span(self) -> int:
        """How many numbers a kernel unpacks at a time, and how many activations share a scale."""
        return max(self.block, ROTATED)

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


_ROWS = (
    # name, block, its bytes, run, code bits, zero point, unpack, pack
    Format("int8", 128, 130, 128, 8, 127.5, _unpack_int8, partial(_pack_evenly, bits=8), rotated=True),
    Format("int4", 128, 66, 128, 4, 7.5, _unpack_int4, partial(_pack_evenly, bits=4), rotated=True),
)
FORMATS = {row.name: row for row in _ROWS}


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"unknown quantisation {name!r}; choose {' or '.join(FORMATS)}.")
    return FORMATS[name]
