"""The best K experts and their weights, for passes that need no gradient."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from llvmlite import ir
from torch import Tensor

from sparsegate.kernels.cpu import isa, memory
from sparsegate.kernels.cpu.emit import Code, Variable
from sparsegate.kernels.cpu.lanes import I64, Int, Lanes, call
from sparsegate.kernels.cpu.matrix import ABSENT, Matrix
from sparsegate.kernels.cpu.rowwise.rows import claimed_rows, launch
from sparsegate.kernels.cpu.runtime import Pointer, Variant, emitted_kernel
from sparsegate.kernels.cpu.tensors import contiguous, packed

_LARGEST = torch.finfo(torch.float32).max


class Choose(NamedTuple):
    next_task: int
    cpu: Variant
    rows: int
    width: int
    choices: int
    renormalize: int
    ids: Pointer  # int64 [T, K]
    logits: Matrix
    weights: Matrix
    ranks: Matrix  # scratch for three rows of whole vectors, and one to spare in each
    probs: Matrix  # with it, scores are sigmoids rather than a softmax, and the remaining arguments apply
    bias: Pointer  # fp32 [E]
    groups: int
    top_groups: int


def _find(code: Code, start: Int, count: Int | int, wanted: Lanes) -> Int:
    """The first of `count` numbers that equals `wanted`. It reads whole vectors."""
    builder, found = code.builder, Variable(code.integer(count))
    for i in code.range(count, code.lanes):
        equal = builder.fcmp_ordered("==", code.load(start + i * 4).ir, wanted.ir)
        mask = Int(builder, builder.zext(builder.bitcast(equal, ir.IntType(code.lanes)), I64))
        lane = Int(builder, call(builder, "llvm.cttz.i64", I64, mask.ir, ir.IntType(1)(0)))
        found.value = (mask > 0).select(found.value.at_most(i + lane), found.value)
    return found.value


def _ranked(code: Code, values: Lanes, count: Int | None = None) -> Lanes:
    """NaN ranks first, and only what is taken or past the end is -inf."""
    return code.first(count, values.if_("<", math.inf, values.clamp(min=-_LARGEST), math.inf), -math.inf)


def _best(code: Code, start: Int, count: Int | int) -> Lanes:
    best = Variable(code.zeros.splat(-math.inf))
    for i, rest in code.vectors(count):
        best.value = best.value.maximum(code.first(rest, code.load(start + i * 4), -math.inf))
    return best.value.max()


def _take(code: Code, start: Int, count: Int | int) -> Int:
    """The place of the first of the largest numbers, which is struck out."""
    place = _find(code, start, count, _best(code, start, count))
    code.store_number(start + place * 4, code.zeros.splat(-math.inf))
    return place


def _within_best_groups(code: Code, args: Choose, ranks: Int) -> None:
    """Strike out the other groups. A group's merit is its best rank or, under a bias, the sum of its best two."""
    size, width = code.integer(args.width) // args.groups, args.ranks.stride // 3
    saved, merits = ranks + width, ranks + 2 * width
    code.copy(saved, ranks, code.integer(args.width) * 4)
    for group in code.range(args.groups):
        members = ranks + group * size * 4
        merit = Variable(_best(code, members, size))
        with code.when((size > 1).select(args.bias, 0)):
            _take(code, members, size)
            merit.value += _best(code, members, size)
        code.store_number(merits + group * 4, _ranked(code, merit.value))
    for i in code.range(args.width, code.lanes):
        code.store(ranks + i * 4, code.zeros.splat(-math.inf))
    for _ in code.range(args.top_groups):
        offset = _take(code, merits, args.groups) * size * 4
        code.copy(ranks + offset, saved + offset, size * 4)


def _sum(code: Code, start: Int, count: Int | int, function: Callable[[Lanes], Lanes]) -> Lanes:
    total = Variable(code.zeros)
    for i, rest in code.vectors(count):
        total.value += code.first(rest, function(code.load(start + i * 4, count=rest)), 0)
    return total.value.sum()


def _scale(code: Code, target: Int, source: Int, count: int, function: Callable[[Lanes], Lanes], total: Lanes) -> None:
    for i, rest in code.vectors(count):
        code.store(target + i * 4, function(code.load(source + i * 4, count=rest)) / total, count=rest)


@emitted_kernel
def _choose(code: Code, args: Choose) -> None:
    """Ties go to the lower id. Whatever the logits hold, NaN included, the ids are distinct experts."""
    renormalize, limited = code.integer(args.renormalize) > 0, code.integer(args.groups) > args.top_groups
    for row in claimed_rows(code, args):
        matrices = args.logits, args.weights, args.ranks, args.probs
        logits, weights, ranks, probs = (row * each.stride + each.address for each in matrices)
        for i, count in code.vectors(args.width):
            values = Variable(code.load(logits + i * 4, count=count))
            with code.when(limited.select(1, args.bias)):
                values.value = values.value.sigmoid()
            with code.when(args.bias):
                values.value += code.load(i * 4 + args.bias, count=count)
            code.store(ranks + i * 4, _ranked(code, values.value, count))
        with code.when(limited):
            _within_best_groups(code, args, ranks)
        for choice in code.range(args.choices):
            expert = _take(code, ranks, args.width)
            code.store_integer((row * args.choices + choice) * 8 + args.ids, expert)
            code.store_number(weights + choice * 4, code.broadcast(logits + expert * 4))
        with code.when(args.probs.address):
            _scale(
                code, probs, logits, args.width, Lanes.sigmoid, _sum(code, logits, args.width, Lanes.sigmoid) + 1e-20
            )
            total = _sum(code, weights, args.choices, Lanes.sigmoid) + 1e-20
            _scale(
                code, weights, weights, args.choices, Lanes.sigmoid, code.number(args.renormalize).if_(">", 0, total, 1)
            )
        with code.when(code.integer(args.probs.address) < 1):
            exp = partial(_exp_below, code.broadcast(weights))
            total = _sum(code, renormalize.select(weights, logits), renormalize.select(args.choices, args.width), exp)
            _scale(code, weights, weights, args.choices, exp, total)


def _exp_below(top: Lanes, values: Lanes) -> Lanes:
    return (values - top).exp()


def choose(
    logits: Tensor,
    choices: int,
    renormalize: bool,
    probs: Tensor | None = None,
    bias: Tensor | None = None,
    groups: tuple[int, int] = (1, 1),
) -> tuple[Tensor, Tensor]:
    """The ids and the weights [T, K] for fp32 logits [T, E]. Given `probs` [T, E] to fill, the scores are sigmoids."""
    logits, (rows, width), lanes = contiguous(logits), logits.shape, isa.widest().lanes
    ids, weights = memory.empty((rows, choices), torch.int64), memory.empty((rows, choices), torch.float32)
    ranks = memory.empty((rows, 3 * (width // lanes + 2) * lanes), torch.float32)
    launch(
        _choose,
        logits,
        choices=choices,
        renormalize=renormalize,
        ids=ids,
        logits=packed(logits),
        weights=packed(weights),
        ranks=packed(ranks),
        probs=ABSENT if probs is None else packed(probs),
        bias=None if bias is None else contiguous(bias, torch.float32),
        groups=groups[0],
        top_groups=groups[1],
    )
    return ids, weights


def choose_by_sigmoid(
    logits: Tensor, choices: int, renormalize: bool, bias: Tensor | None, groups: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor]:
    """Also gives all the scores [T, E], scaled to sum to 1."""
    probs = memory.empty(logits.shape, torch.float32)
    return *choose(logits, choices, renormalize, probs, bias, groups), probs
