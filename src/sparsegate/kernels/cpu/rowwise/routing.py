"""A router's logits, for passes that need no gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsegate.kernels.cpu import isa, memory
from sparsegate.kernels.cpu.emit import FORMATS, Code, Variable
from sparsegate.kernels.cpu.matrix import Matrix
from sparsegate.kernels.cpu.runtime import Pointer, Variant, emitted_kernel
from sparsegate.kernels.cpu.tensors import contiguous, packed, threads_for

_EXPERTS_AT_ONCE = 4
_TASK_TOKENS = 24


class Project(NamedTuple):
    next_task: int
    cpu: Variant
    rows: int
    width: int
    experts: int
    x: Pointer  # fp32 [T, D]
    out: Pointer  # fp32 [T, E]
    weight: Matrix


@emitted_kernel
def _project(code: Code, args: Project) -> None:
    """Dot products of a few tokens by a few experts. At an edge, the last of either is computed again."""
    rows, experts, height = code.integer(args.rows), code.integer(args.experts), code.isa.rows // 3
    slices = (experts + (_EXPERTS_AT_ONCE - 1)) // _EXPERTS_AT_ONCE
    for task in code.claims((rows + (_TASK_TOKENS - 1)) // _TASK_TOKENS * slices, 1):
        first = task // slices * _TASK_TOKENS
        columns = [(task % slices * _EXPERTS_AT_ONCE + j).at_most(experts - 1) for j in range(_EXPERTS_AT_ONCE)]
        for row in code.range((rows - first).at_most(_TASK_TOKENS), height):
            tokens = [(first + row + i).at_most(rows - 1) for i in range(height)]
            totals = [[Variable(code.zeros) for _ in tokens] for _ in columns]
            for format in code.switch(args.weight.format, FORMATS):
                for k, count in code.vectors(args.width):
                    values = [code.load((token * args.width + k) * 4 + args.x, count=count) for token in tokens]
                    for column, sums in zip(columns, totals, strict=True):
                        place = column * args.weight.stride + k * code.size(format) + args.weight.address
                        code.prefetch(place + _EXPERTS_AT_ONCE * args.weight.stride)
                        weights = code.load(place, format, count)
                        for total, value in zip(sums, values, strict=True):
                            total.value += value * weights
            for column, sums in zip(columns, totals, strict=True):
                for token, total in zip(tokens, sums, strict=True):
                    code.store_number((token * experts + column) * 4 + args.out, total.value.sum())


def project(x: Tensor, weight: Tensor) -> Tensor:
    """fp32 [T, D] by [E, D] of any format. Unlike the matmuls' tiles, it never rounds x."""
    x, weight, (rows, width), experts = contiguous(x), contiguous(weight), x.shape, weight.shape[0]
    out, threads = memory.empty((rows, experts), torch.float32), threads_for(rows * weight.numel())
    _project.launch(isa.widest(), threads, rows=rows, width=width, experts=experts, x=x, out=out, weight=packed(weight))
    return out
