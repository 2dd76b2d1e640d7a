"""Drawing tokens from softmaxes that are never stored.

A token is drawn from the whole distribution. If it lies past `top_p` or `min_p`, another is drawn among the likelier
ones. That takes one round with probability `top_p`, where sorting a vocabulary would take as long as a model's step.
"""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsegate.kernels.cpu import isa, memory
from sparsegate.kernels.cpu.emit import Code, Variable
from sparsegate.kernels.cpu.lanes import I32, I64, Int, Lanes
from sparsegate.kernels.cpu.runtime import Kernel, Pointer, Variant, claim, emitted, jit, read, write

_ONE = 2**40
"""Shares and masses are in fixed point. This is the mass of the likeliest token."""


def settings(temperature: float, top_p: float, min_p: float) -> tuple[int, int, int]:
    """A row's words for `draw`, to be followed by a seed."""
    (sharpness,) = struct.unpack("<I", struct.pack("<f", temperature and 1 / temperature))
    return sharpness, round(top_p * _ONE), round(min_p * _ONE)


class Draw(NamedTuple):
    next_task: int
    cpu: Variant
    rows: int
    size: int
    logits: Pointer
    settings: Pointer
    tokens: Pointer


class _Row(NamedTuple):
    logits: int
    best: int
    sharpness: int


@emitted
def _argmax(code: Code, logits: Int, size: Int) -> Int:
    """The first of the largest, or -1 if that is not finite or any is NaN."""
    tops, places, sums = Variable(code.zeros.splat(-math.inf)), Variable(code.zeros), Variable(code.zeros)
    for i, rest in code.vectors(size):
        values = code.first(rest, code.load(logits + i * 4, count=rest), -math.inf)
        places.value = (values - tops.value).if_(">", 0, code.number(i), places.value)
        tops.value, sums.value = values.maximum(tops.value), sums.value + values.abs()
    top = tops.value.max()
    first = (tops.value - top).if_(
        "==", 0, (places.value + code.constant(range(code.lanes))) * -1, -math.inf
    ).max() * -1
    return _integer(code, sums.value.sum().if_(">=", 0, first.if_("<", math.inf, first, -1), -1))


@emitted
def _mass(code: Code, row: _Row, first: Int, count: Int, above: Int) -> Int:
    """Of those among some tokens that are likelier than the token `above`, or of all if that is -1."""
    top = code.broadcast(code.integer(row.best) * 4 + row.logits)
    floor, total = Variable(top.splat(-math.inf)), Variable(code.zeros)
    with code.when(above > -1):
        floor.value = code.broadcast(above * 4 + row.logits)
    for i, rest in code.vectors(count):
        logits = code.first(rest, code.load((first + i) * 4 + row.logits, count=rest), -math.inf)
        total.value += (logits - floor.value).if_(">", 0, ((logits - top) * code.from_bits(row.sharpness)).exp(), 0)
    return _integer(code, total.value.sum() * _ONE)


def _integer(code: Code, value: Lanes) -> Int:
    return Int(code.builder, code.builder.fptosi(code.builder.extract_element(value.ir, I32(0)), I64))


@jit
def _uniform(seed: int) -> float:
    """The output function of SplitMix64."""
    bits = np.uint64(seed) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return float((bits ^ bits >> np.uint64(31)) >> np.uint64(11)) * 2.0**-53


@jit
def _sample(cpu: Variant, row: _Row, size: int, top_p: int, min_p: int, seed: int) -> int:
    total = _mass(cpu, row, 0, size, -1)
    above, nucleus = -1, total * (top_p / _ONE)
    while True:
        token, count, target = 0, size, int(_uniform(seed) * total)
        while count > 1:
            mass = _mass(cpu, row, token, count // 2, above)
            if target < mass:
                count //= 2
            else:
                token, count, target = token + count // 2, count - count // 2, target - mass
        mass = _mass(cpu, row, token, 1, above)
        if mass in (0, _ONE):  # 0 only where the halves' sums have rounded otherwise than the whole's
            return token if mass else row.best
        above, total, seed = token, _mass(cpu, row, 0, size, token), seed + _ONE
        if mass >= min_p and (total < nucleus or top_p == _ONE):
            return token


@Kernel
def _draw(pointer: Sequence[Draw]) -> None:
    args, number = pointer[0], claim(pointer, 0)
    while number < args.rows:
        cpu, logits, words = args.cpu, args.logits + 4 * number * args.size, args.settings + 32 * number
        row = _Row(logits, _argmax(cpu, logits, args.size), read(cpu, words, 0))
        token = row.best
        if token >= 0 and row.sharpness:
            token = _sample(cpu, row, args.size, read(cpu, words, 1), read(cpu, words, 2), read(cpu, words, 3))
        write(cpu, args.tokens, number, token)
        number = claim(pointer, 0)


def draw(logits: Tensor, settings: Tensor) -> Tensor:
    """A token for each row of fp32 logits [S, V], or -1 where they are not finite. Both are contiguous on the CPU."""
    (rows, size), tokens = logits.shape, memory.empty((len(logits),), torch.int64)
    target = isa.widest() if isa.supported() else isa.NEON  # whose vectors LLVM can compile for any processor
    threads = torch.get_num_threads() if rows > 1 else 1
    _draw.launch(target, threads, rows=rows, size=size, logits=logits, settings=settings, tokens=tokens)
    return tokens
