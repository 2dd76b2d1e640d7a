"""The short convolution and the gated delta rule, in fp32. A task takes one part of one sequence's state.

Both walk the tokens in order, in prefill as in decoding, so it changes no bit where a prompt is cut. The chunked form
of the delta rule would save no arithmetic: it is for hardware that is fast only in matmuls.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsegate.kernels.cpu import isa, memory
from sparsegate.kernels.cpu.emit import CACHE_LINE, Code, Variable
from sparsegate.kernels.cpu.lanes import Int
from sparsegate.kernels.cpu.matrix import Matrix
from sparsegate.kernels.cpu.runtime import Float, Kernel, Pointer, Variant, emitted_kernel
from sparsegate.kernels.cpu.tensors import by_row, contiguous, packed, threads_for
from sparsegate.kernels.paging import CHANNEL_BLOCK, PAGE, RecurrentState, history_size, matrices_size

_VECTORS = 4  # in a row of a strip. With a sum for the key and one for the query, that hides a multiply-add's latency.
_FACTORS = 5


class States(NamedTuple):
    """Where the sequences' states lie. Each has so many `parts`, of `part_bytes` each."""

    sequences: int
    spans: Pointer  # `PagedState.table`
    offset: int  # in a page, in bytes
    parts: int
    part_bytes: int


class Task(NamedTuple):
    part: Int
    first_token: Int
    tokens: Int
    state: Int  # the address of the part, which is to be moved past the tokens in place


def _tasks(code: Code, states: States) -> Iterator[Task]:
    """A part that begins a sequence is zeroed first, and one that moves to another page is copied there."""
    for task in code.claims(states.sequences * states.parts, 1):
        sequence, part, first_token = task // states.parts, task % states.parts, Variable(code.integer(0))
        for earlier in code.range(sequence):
            first_token.value += code.load_integer(earlier * 24 + 8 + states.spans)
        start, tokens, table = (code.load_integer(sequence * 24 + 8 * i + states.spans) for i in range(3))
        last_page, offset = (start + tokens - 1) // PAGE, part * states.part_bytes + states.offset
        state = code.load_integer(table + last_page * 8) + offset
        with code.when(start < 1):
            for place in code.range(states.part_bytes, code.vector_bytes):
                code.store(state + place, code.zeros)
        with code.when(start):
            before = code.load_integer(table + (start - 1) // PAGE * 8) + offset
            with code.when(before - state):
                code.copy(state, before, code.integer(states.part_bytes))
        yield Task(part, first_token.value, tokens, state)


def _at(matrix: Matrix, row: Int, column: Int) -> Int:
    return row * matrix.stride + column * 4 + matrix.address


class Convolve(NamedTuple):
    next_task: int
    cpu: Variant
    states: States  # a part is the latest inputs of a block of channels, oldest first
    taps: int
    channels: int
    x: Matrix
    weight: Matrix
    out: Matrix


@emitted_kernel
def _convolve(code: Code, args: Convolve) -> None:
    for task in _tasks(code, args.states):
        first, kept = task.part * CHANNEL_BLOCK, code.integer(args.taps - 1)
        width = (code.integer(args.channels) - first).at_most(CHANNEL_BLOCK)

        def seen(row: Int, task: Task = task, first: Int = first, kept: Int = kept) -> Int:
            """Among the kept inputs and then the new ones."""
            new = _at(args.x, task.first_token + row - kept, first)
            return (row < kept).select(task.state + row * (4 * CHANNEL_BLOCK), new)

        for token in code.range(task.tokens):
            for i, rest in code.vectors(width):
                total = Variable(code.zeros)
                for tap in code.range(args.taps):
                    weights = code.load(_at(args.weight, tap, first + i), count=rest)
                    total.value += code.load(seen(token + tap) + i * 4, count=rest) * weights
                target = _at(args.out, task.first_token + token, first + i)
                code.store(target, total.value * total.value.sigmoid(), count=rest)
        for row in code.range(kept):
            code.copy(seen(row), seen(row + task.tokens), width * 4)


class DeltaRule(NamedTuple):
    next_task: int
    cpu: Variant
    states: States  # a part is a head's matrix, as strips of columns that each fit in the first-level cache
    group: int  # of heads that share their queries and keys
    key_dim: int
    value_dim: int
    eps: Float
    queries: Matrix
    keys: Matrix
    values: Matrix
    beta_dt: Matrix
    a_log: Pointer
    dt_bias: Pointer
    factors: Pointer  # space for `_FACTORS` numbers for each token and head
    out: Matrix


class _Token:
    """The addresses of what one head reads of one token."""

    def __init__(self, args: DeltaRule, task: Task, token: Int) -> None:
        self.row, column = task.first_token + token, task.part // args.group * args.key_dim
        self.query, self.key = _at(args.queries, self.row, column), _at(args.keys, self.row, column)
        first = (task.first_token * args.states.parts + task.part * task.tokens + token) * (4 * _FACTORS)
        self.factors = [first + 4 * i + args.factors for i in range(_FACTORS)]


def _store_factors(code: Code, args: DeltaRule, head: Int, token: _Token) -> None:
    """The numbers that all strips share."""
    sums = [Variable(code.zeros) for _ in range(3)]
    for i, rest in code.vectors(args.key_dim):
        q, k = (code.load(each + i * 4, count=rest) for each in (token.query, token.key))
        for total, product in zip(sums, (q * q, k * k, q * k), strict=True):
            total.value += product
    qq, kk, qk = (total.value.sum() for total in sums)
    beta, dt = (code.broadcast(_at(args.beta_dt, token.row, each)) for each in (head, head + args.states.parts))
    a_log, dt_bias = (code.broadcast(head * 4 + each) for each in (args.a_log, args.dt_bias))
    decay, eps = (a_log.exp() * (dt + dt_bias).softplus() * -1).exp(), code.from_bits(args.eps)
    factors = decay, beta.sigmoid(), ((qq + eps) * code.number(args.key_dim)).rsqrt(), (kk + eps).rsqrt(), qk
    for address, factor in zip(token.factors, factors, strict=True):
        code.store_number(address, factor)


def _advance(code: Code, args: DeltaRule, task: Task, token: _Token, column: Int) -> None:
    """Move one strip past one token. The query meets the old matrix too, so that one pass reads and one writes."""
    strip, line = task.state + column * args.key_dim * 4, _VECTORS * code.vector_bytes
    by_key, by_query = ([Variable(code.zeros) for _ in range(_VECTORS)] for _ in range(2))
    for i in code.range(args.key_dim):
        k, q = code.broadcast(token.key + i * 4), code.broadcast(token.query + i * 4)
        for j in range(_VECTORS):
            old = code.load(strip + i * line + j * code.vector_bytes)
            by_key[j].value += k * old
            by_query[j].value += q * old
    decay, beta, query_scale, key_scale, qk = map(code.broadcast, token.factors)
    deltas = [Variable(code.zeros) for _ in range(_VECTORS)]
    for j, delta in enumerate(deltas):
        left, place = code.integer(args.value_dim) - column - j * code.lanes, task.part * args.value_dim + column
        source, target = (_at(each, token.row, place + j * code.lanes) for each in (args.values, args.out))
        for is_whole in code.switch((left < code.lanes).select(0, 1), (0, 1)):
            rest = None if is_whole else left.at_least(0)
            delta.value = (code.load(source, count=rest) - by_key[j].value * (decay * key_scale)) * (beta * key_scale)
            code.store(target, (by_query[j].value * decay + delta.value * qk) * query_scale, count=rest)
    for i in code.range(args.key_dim):
        k = code.broadcast(token.key + i * 4)
        for j, delta in enumerate(deltas):
            address = strip + i * line + j * code.vector_bytes
            code.store(address, code.load(address) * decay + k * delta.value)


@emitted_kernel
def _delta_rule(code: Code, args: DeltaRule) -> None:
    for task in _tasks(code, args.states):
        for token in code.range(task.tokens):
            _store_factors(code, args, task.part, _Token(args, task, token))
        for column in code.range(args.value_dim, _VECTORS * code.lanes):
            for token in code.range(task.tokens):
                coming = _Token(args, task, token + 1)
                for place in code.range(args.key_dim * 4, CACHE_LINE):
                    code.prefetch(coming.query + place)
                    code.prefetch(coming.key + place)
                _advance(code, args, task, _Token(args, task, token), column)


def convolve(x: Tensor, weight: Tensor, state: RecurrentState | None) -> Tensor:
    """The arguments are those of `short_convolution`, checked."""
    (taps, channels), x, weight = weight.shape, x.float(), contiguous(weight, torch.float32)
    out, parts = memory.empty(x.shape, torch.float32), -(-channels // CHANNEL_BLOCK)
    arguments = {"taps": taps, "channels": channels, "x": by_row(x, channels), "weight": packed(weight)}
    _launch(_convolve, out, state, parts, history_size(taps, channels), out=packed(out), **arguments)
    return out


def delta_rule(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    beta_dt: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    eps: float,
    state: RecurrentState | None,
) -> Tensor:
    """The arguments are those of `gated_delta_rule`, checked."""
    (*_, key_heads, key_dim), (*_, heads, value_dim) = keys.shape, values.shape
    out = memory.empty(values.shape, torch.float32)
    rows = {"queries": queries, "keys": keys, "values": values, "beta_dt": beta_dt, "out": out}
    _launch(
        _delta_rule,
        out,
        state,
        heads,
        matrices_size(heads, key_dim, value_dim),
        group=heads // key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        eps=eps,
        a_log=contiguous(a_log, torch.float32),
        dt_bias=contiguous(dt_bias, torch.float32),
        factors=memory.empty((*values.shape[:3], _FACTORS), torch.float32),
        **{name: by_row(each.float(), each.shape[2:].numel()) for name, each in rows.items()},
    )
    return out


def _launch(kernel: Kernel, like: Tensor, state: RecurrentState | None, parts: int, size: int, /, **rest: Any) -> None:
    """For tokens `like` [B, L, ...], and states of `size` numbers. Whole sequences get pages that last for the call."""
    if state is None:
        sequences, length = like.shape[:2]
        pages = memory.empty((sequences, size), torch.float32)
        tables = (torch.arange(sequences, device="cpu") * 4 * size + pages.data_ptr()).repeat(-(-length // PAGE), 1)
        tables = tables.T.contiguous()
        spans, offset = torch.tensor([(0, length, table.data_ptr()) for table in tables], device="cpu"), 0
    else:
        spans, span = state.paged.table, state.paged.spans[0]
        page = state.paged.page(span, span.start + span.count - 1)
        offset = state.paged.layer * page.nbytes + 4 * state.offset
    states = States(len(spans), spans, offset, parts, 4 * size // parts)
    kernel.launch(isa.widest(), threads_for(4 * like.shape[:2].numel() * size), states=states, **rest)
