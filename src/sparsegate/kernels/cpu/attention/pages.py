"""Keys and values in pages, and the arguments that attention's forward kernels share.

One key-value head's part of a page holds its values [PAGE, D], its keys [D, PAGE], and then an fp32 scale for each
value and each key. In fp16 that is the power of two that brings the vector into range, so that the pages of a bf16
model can have fp16's precision without its overflow. In the other formats it is 1.
"""

from collections.abc import Sequence
from typing import NamedTuple

from sparsegate.kernels.cpu.emit import FLOAT16, FLOAT32, FORMATS, Code, Variable
from sparsegate.kernels.cpu.lanes import Int, Lanes
from sparsegate.kernels.cpu.matrix import Matrix
from sparsegate.kernels.cpu.rowwise.rows import get
from sparsegate.kernels.cpu.runtime import Float, Kernel, Pointer, Variant, ceil_div, claim, emitted, jit, read
from sparsegate.kernels.paging import PAGE

_EXPONENT = 0x7F800000


class Attend(NamedTuple):
    next_task: int
    next_thread: int
    cpu: Variant
    workspaces: Pointer
    sequences: int
    spans: Pointer  # `PagedState.table`
    layer: int
    format: int  # of the pages
    kv_heads: int
    group: int
    width: int  # D
    window: int
    scale: Float
    queries: Matrix  # a row per token
    keys: Matrix
    values: Matrix
    out: Matrix  # a row per (token, query head)
    softmaxes: Pointer  # for each row of `out`, or of `parts`: the largest score and the sum of exp(score - largest)
    splits: Pointer  # only in decoding: into how many parts each sequence's keys were cut
    parts: Matrix  # a row per (token, query head, split)


class Head(NamedTuple):
    """One key-value head of one sequence."""

    number: int
    first_token: int  # the sequence's first row of `queries`, `keys` and `values`
    start: int
    tokens: int
    table: int


@jit
def head_of(args: Attend, sequence: int, first_token: int, number: int) -> Head:
    span = args.spans + 24 * sequence
    return Head(number, first_token, read(args.cpu, span, 0), read(args.cpu, span, 1), read(args.cpu, span, 2))


class Page:
    """The addresses of a head's parts of the page that a position belongs to."""

    def __init__(self, code: Code, args: Attend, head: Head, position: Int) -> None:
        size = code.size(args.format) * args.width * PAGE
        offset = (size + 4 * PAGE) * 2 * (head.number + args.layer * args.kv_heads)
        self.values = code.load_integer(position // PAGE * 8 + head.table) + offset
        self.keys = self.values + size
        self.value_scales = self.keys + size
        self.key_scales = self.value_scales + 4 * PAGE


def _scale(code: Code, args: Attend, head: Head, matrix: Matrix, token: Int) -> Lanes:
    largest = Variable(code.zeros)
    for i, rest in code.vectors(args.width):
        largest.value = largest.value.maximum(get(code, matrix, token, i + head.number * args.width, rest).abs())
    bits, constant = largest.value.max().bits()
    power = code.zeros.like(code.builder.and_(bits, constant(_EXPONENT)))
    return power.if_(">", 2.0**-100, power * 2.0**-14, 1)


@emitted
def append(code: Code, args: Attend, head: Head, first: Int, count: Int) -> None:
    """Store `count` of the new tokens. A key is rounded in its value's place, and goes to its column from there."""
    for format in code.switch(args.format, FORMATS):
        size = 4 if format == FLOAT32 else 2
        for token in code.range(count):
            position, source = first + token + head.start, first + token + head.first_token
            page, slot = Page(code, args, head, position), position % PAGE
            line = page.values + slot * args.width * size
            for matrix, scales in (args.keys, page.key_scales), (args.values, page.value_scales):
                scale = _scale(code, args, head, matrix, source) if format == FLOAT16 else code.zeros.splat(1)
                inverse = scale.splat(1) / scale
                code.store_number(scales + slot * 4, scale)
                for i, rest in code.vectors(args.width):
                    numbers = get(code, matrix, source, i + head.number * args.width, rest)
                    code.store(line + i * size, numbers * inverse, format, rest)
                if matrix is args.keys:
                    for i in code.range(args.width):
                        code.copy(page.keys + (i * PAGE + slot) * size, line + i * size, code.integer(size))


@Kernel
def append_all(pointer: Sequence[Attend]) -> None:
    args, task, first_token = pointer[0], claim(pointer, 0), 0
    earlier = 0  # the tasks of the sequences before this one
    for sequence in range(args.sequences):
        tokens = head_of(args, sequence, first_token, 0).tokens
        blocks = ceil_div(tokens, PAGE)
        while task < earlier + args.kv_heads * blocks:
            number, block = divmod(task - earlier, blocks)
            head = head_of(args, sequence, first_token, number)
            append(args.cpu, args, head, block * PAGE, min(PAGE, tokens - block * PAGE))
            task = claim(pointer, 0)
        earlier, first_token = earlier + args.kv_heads * blocks, first_token + tokens
