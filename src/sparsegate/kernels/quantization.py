"""Weights in 8 or 4 bits, as plain integer tensors in which each row stands alone.

A row of D numbers is padded with zeros to groups of 128. Each group is rotated by a fixed orthogonal matrix, which
spreads outliers, so that one scale serves it and needs no calibration. Products rotate their activations likewise.

    group     the codes, then a bf16 scale. A code c stands for (c - the middle of its range) * scale.
    8 bits    torch.int8: 128 bytes, read as unsigned.
    4 bits    torch.uint8: 64 bytes; byte i holds code i in its low half and code 64 + i in its high half.
    row       its groups, then a spare byte for every 32 numbers of padding, so that the shape tells D.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sparsegate.machine.threads import share_cores

GROUP = 128
STEP = 32
"""The width of a quantised matrix is a multiple of this."""

DTYPES = {"int8": torch.int8, "int4": torch.uint8}
BITS = {torch.int8: 8, torch.uint8: 4}

_CHUNK = 1 << 18  # numbers converted at a time, so that each pass stays in cache
_GAUSSIAN_STEP = 0.3352  # of the 16 even levels that fit a unit normal best (Max, 1960)


def group_bytes(bits: int) -> int:
    return GROUP * bits // 8 + 2


def sign(index: int) -> int:
    """The rotation flips signs by the Rudin-Shapiro sequence, so that a constant group spreads too."""
    return -1 if (index & index >> 1).bit_count() % 2 else 1


# [128, 128]: the signs, then a Hadamard matrix. It is no tensor, so that no tracing mode can leave a fake one here.
_PLACES = np.arange(GROUP)
_HADAMARD = (-1.0) ** np.bitwise_count(_PLACES[:, None] & _PLACES)
_ROTATION = (np.array([[sign(i)] for i in range(GROUP)]) * _HADAMARD * GROUP**-0.5).astype(np.float32)


def _rotation(device: torch.device) -> Tensor:
    return torch.from_numpy(_ROTATION).to(device)


def is_quantized(weight: Tensor) -> bool:
    return weight.dtype in BITS


def quantized_shape(shape: Sequence[int], kind: str) -> tuple[int, ...]:
    """The shape of `quantize`'s result."""
    if kind not in DTYPES:
        raise ValueError(f"unknown quantisation {kind!r}; choose {' or '.join(DTYPES)}.")
    if not shape or shape[-1] % STEP or not shape[-1]:
        raise ValueError(
            f"a weight of shape {list(shape)} cannot be quantised; its width must be a multiple of {STEP}."
        )
    return *shape[:-1], -(-shape[-1] // GROUP) * group_bytes(BITS[DTYPES[kind]]) + -shape[-1] % GROUP // STEP


def shape_of(weight: Tensor) -> torch.Size:
    """The shape of the numbers that a weight holds, quantised or not."""
    if not is_quantized(weight) or not weight.dim():
        return weight.shape
    size = group_bytes(BITS[weight.dtype])
    groups, spare = weight.shape[-1] // size, weight.shape[-1] % size
    if not groups or spare >= GROUP // STEP:
        raise ValueError(f"a {weight.dtype} weight of shape {list(weight.shape)} is not a result of quantize().")
    return torch.Size((*weight.shape[:-1], groups * GROUP - spare * STEP))


@torch.no_grad()
def quantize(weight: Tensor, kind: str) -> Tensor:
    """[..., N, D] -> [..., N, bytes], in "int8" or "int4". D must be a multiple of 32."""
    if not weight.is_floating_point():
        raise TypeError(f"the weight is {weight.dtype}, so it is quantised already or is not a weight; give floats.")
    out = weight.new_zeros(quantized_shape(weight.shape, kind), dtype=torch.uint8)
    width, bits = weight.shape[-1], BITS[DTYPES[kind]]
    count = max(_CHUNK // width, 1)
    with torch.autocast(weight.device.type, enabled=False):
        for rows, target in zip(weight.flatten(0, -2).split(count), out.flatten(0, -2).split(count), strict=True):
            share_cores()
            groups = torch.nn.functional.pad(rows.float(), (0, -width % GROUP)).unflatten(1, (-1, GROUP))
            encoded = _encode(groups @ _rotation(weight.device), bits).flatten(1)
            target[:, : encoded.shape[1]] = encoded
    return out.view(DTYPES[kind])


def _encode(groups: Tensor, bits: int) -> Tensor:
    top = 2**bits - 1

    def codes_for(scales: Tensor) -> Tensor:
        return (groups * scales.clamp(min=1e-30).reciprocal()).add_((top + 1) / 2).clamp_(0, top).floor_()

    if bits == 8:
        scales = groups.abs().amax(-1, keepdim=True) / (top / 2)
    else:  # clipping the tails costs less than coarse steps, so fit the scale by least squares
        scales = torch.linalg.vector_norm(groups, dim=-1, keepdim=True) * (_GAUSSIAN_STEP * GROUP**-0.5)
        for _ in range(2):
            levels = codes_for(scales).sub_(top / 2)
            scales = (torch.linalg.vecdot(levels, groups) / torch.linalg.vecdot(levels, levels))[..., None]
    if not scales.isfinite().all():
        raise ValueError("the weight holds NaN or infinity, which cannot be quantised; check the checkpoint.")
    scales = scales.bfloat16()
    codes = codes_for(scales.float()).to(torch.uint8)
    if bits == 4:
        codes = codes[..., : GROUP // 2] | codes[..., GROUP // 2 :] << 4
    return torch.cat([codes, scales.view(torch.uint8)], -1)


def dequantize(weight: Tensor) -> Tensor:
    """The fp32 numbers [..., D] that a result of `quantize`, or some of its rows, stands for."""
    if not is_quantized(weight):
        raise TypeError(f"the weight is {weight.dtype}; give a result of quantize().")
    width, bits = shape_of(weight)[-1], BITS[weight.dtype]
    count, size = -(-width // GROUP), group_bytes(bits)
    groups = weight.view(torch.uint8)[..., : count * size].unflatten(-1, (count, size))
    codes, scales = groups[..., :-2], groups[..., -2:].clone(memory_format=torch.contiguous_format).view(torch.bfloat16)
    if bits == 4:
        codes = torch.cat([codes & 15, codes >> 4], -1)
    with torch.autocast(weight.device.type, enabled=False):
        rotated = (codes.float() - (2**bits - 1) / 2) * scales
        return (rotated @ _rotation(weight.device).T).flatten(-2)[..., :width]
