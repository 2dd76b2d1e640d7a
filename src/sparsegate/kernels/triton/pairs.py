"""Sorting pairs by expert, finding a program's rows, and summing rows by token.

The sort is a counting sort. Rows are then cut into tiles, none of which spans two experts, and each tile gets a *slot*
in a table. The host knows only a bound on the slots, so programs past the filled ones exit.

Up to `FEW` pairs need no sort: a program reads every id and counts for itself what the tables would have said.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsegate.kernels.triton.operands import launch
from sparsegate.kernels.triton.tiles import power_of_two

FEW = tl.constexpr(512)
_CHUNK = tl.constexpr(128)  # the pairs that a program sorts
_ASSERTING = {"debug": True, "sanitize_overflow": False}  # without `debug`, Triton drops assertions


class Tables(NamedTuple):
    row_of_pair: Tensor  # [T, K]
    pair_of_row: Tensor  # [R]
    token_of_row: Tensor  # [R]
    offsets: Tensor  # [E + 1]: each expert's first row, and the count of live rows
    slots: Tensor  # how many are filled, then each one's expert, first row, and the row after the expert's last


@triton.jit
def _experts_of(ids, pair, pairs, experts):
    """Each pair's expert. A bad id, like a pair past the last, becomes "no expert", and so is never an address."""
    expert = tl.load(ids + pair, pair < pairs, other=0).to(tl.int64)
    given = (expert >= 0) & (expert <= experts)
    tl.device_assert(given, "sparsegate: an expert id is out of range; use 0 to E - 1, or E for no expert")
    return tl.where(given & (pair < pairs), expert, experts).to(tl.int32)


@triton.jit(do_not_specialize=["pairs", "experts"])
def _count(ids, counts, pairs, experts):
    """counts[expert, chunk], with "no expert" last."""
    chunk = tl.program_id(0)
    pair = chunk * _CHUNK + tl.arange(0, _CHUNK)
    expert = tl.where(pair < pairs, _experts_of(ids, pair, pairs, experts), -1)
    for first in range(0, experts + 1, 32):
        each = first + tl.arange(0, 32)
        count = tl.sum((each[:, None] == expert[None, :]).to(tl.int32), 1)
        tl.store(counts + each.to(tl.int64) * tl.num_programs(0) + chunk, count, each <= experts)


@triton.jit(do_not_specialize=["pairs", "choices", "experts", "rows"])
def _place(ids, ends, row_of_pair, pair_of_row, token_of_row, pairs, choices, experts, rows):
    """`ends` is the running sum of the counts: the row after a chunk's last pair of an expert."""
    chunk = tl.program_id(0)
    pair = chunk * _CHUNK + tl.arange(0, _CHUNK)
    expert = _experts_of(ids, pair, pairs, experts)
    from_here = (expert[:, None] == expert[None, :]) & (pair[:, None] <= pair[None, :]) & (pair < pairs)[None, :]
    row = tl.load(ends + expert.to(tl.int64) * tl.num_programs(0) + chunk) - tl.sum(from_here.to(tl.int32), 1)
    live, fits = expert < experts, row < rows
    tl.device_assert(fits | ~live, "sparsegate: more pairs have an expert than max_rows; raise it or leave it out")
    tl.store(row_of_pair + pair, tl.where(live & fits, row, rows), pair < pairs)
    # The pairs with no expert sort last, which leaves them to clear the unused rows.
    tl.store(pair_of_row + row, tl.where(live, pair, 0), (pair < pairs) & fits)
    tl.store(token_of_row + row, tl.where(live, pair // choices, 0), (pair < pairs) & fits)


@triton.jit
def _first_row(ends, expert, chunks, rows):
    return tl.minimum(tl.load(ends + expert.to(tl.int64) * chunks - 1, expert > 0, other=0), rows)


@triton.jit(do_not_specialize=["chunks", "experts", "rows"])
def _cut(ends, offsets, slots, chunks, experts, rows, ROWS: tl.constexpr):
    """Each expert's slots follow those of the one before. "No expert" has none, and writes how many there are."""
    expert = tl.program_id(0)
    start, stop = _first_row(ends, expert, chunks, rows), _first_row(ends, expert + 1, chunks, rows)
    tl.store(offsets + expert, start)
    before = tl.zeros((256,), tl.int32)
    for first in range(0, expert, 256):
        each = first + tl.arange(0, 256)
        last = _first_row(ends, tl.minimum(each + 1, expert), chunks, rows)
        before += tl.cdiv(last - _first_row(ends, tl.minimum(each, expert), chunks, rows), ROWS)
    filled = tl.sum(before)
    if expert == experts:
        tl.store(slots, filled)
    else:
        count = tl.cdiv(stop - start, ROWS)
        for first in range(0, count, 128):
            tile = first + tl.arange(0, 128)
            slot = slots + 1 + 3 * (filled + tile)
            tl.store(slot, expert, tile < count)
            tl.store(slot + 1, start + tile * ROWS, tile < count)
            tl.store(slot + 2, stop, tile < count)


def sort(ids: Tensor, experts: int, rows: int, tile_rows: int) -> Tables:
    """The tables of contiguous `ids` [T, K]. A bad id, or more live pairs than `rows`, trips an assertion."""
    pairs, device = ids.numel(), ids.device
    chunks = max(1, -(-pairs // _CHUNK.value))
    counts = ids.new_empty((experts + 1) * chunks, dtype=torch.int32)
    launch(_count, chunks, device, ids, counts, pairs, experts)
    ends = counts.cumsum(0, dtype=torch.int32)
    places = ids.new_empty(ids.shape, dtype=torch.int64), ends.new_empty(rows), ends.new_empty(rows)
    launch(_place, chunks, device, ids, ends, *places, pairs, max(ids.shape[1], 1), experts, rows, **_ASSERTING)
    offsets, slots = ends.new_empty(experts + 1), ends.new_empty(1 + 3 * (rows // tile_rows + min(experts, rows)))
    launch(_cut, experts + 1, device, ends, offsets, slots, chunks, experts, rows, tile_rows)
    return Tables(*places, offsets, slots)


@triton.jit
def filled_slots(slots):
    return tl.load(slots)


@triton.jit
def sorted_tile(slots, slot):
    """A slot's expert, first row, and the row after the expert's last."""
    return tl.load(slots + 3 * slot + 1), tl.load(slots + 3 * slot + 2), tl.load(slots + 3 * slot + 3)


@triton.jit
def unsorted_tile(ids, pair, pairs, experts, ROWS: tl.constexpr):
    """`sorted_tile` for few pairs. Each pair is a slot, which is empty unless the pair's row opens a tile."""
    every = tl.arange(0, FEW)
    all_experts, expert = _experts_of(ids, every, pairs, experts), _experts_of(ids, pair, pairs, experts)
    same = (all_experts == expert).to(tl.int32)
    start, rank = tl.sum((all_experts < expert).to(tl.int32)), tl.sum(tl.where(every < pair, same, 0))
    return expert, start + rank, tl.where((expert < experts) & (rank % ROWS == 0), start + tl.sum(same), 0)


@triton.jit
def unsorted_pairs(ids, pair, pairs, experts, expert, ROWS: tl.constexpr):
    """The pairs of the tile that `pair` opens. The n-th comes after as many pairs as have seen at most n of them."""
    every = tl.arange(0, FEW)
    seen = tl.cumsum(((_experts_of(ids, every, pairs, experts) == expert) & (every >= pair)).to(tl.int32), 0)
    return tl.sum((seen[None, :] <= tl.arange(0, ROWS)[:, None]).to(tl.int32), 1)


@triton.jit
def _unsorted_rows(ids, pair, pairs, experts, rows):
    """`row_of_pair` for few pairs: how many come before each, in order of expert and then of pair."""
    every = tl.arange(0, FEW)
    expert = _experts_of(ids, pair, pairs, experts)
    keys = _experts_of(ids, every, pairs, experts).to(tl.int64) * FEW + every
    row = tl.sum((keys[None, :] < (expert.to(tl.int64) * FEW + pair)[:, None]).to(tl.int32), 1)
    return tl.where(expert < experts, row, rows).to(tl.int64)


@triton.jit(do_not_specialize=["tokens", "choices", "experts", "rows"])
def _combine(
    addends,
    weights,
    out,
    row_of_pair,
    ids,
    tokens,
    choices,
    experts,
    rows,
    columns,
    TOKENS: tl.constexpr,
    CHOICES: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Each token gathers its own rows, so the order of the sum is fixed."""
    across = tl.cdiv(columns, COLUMNS)
    first = tl.program_id(0) // across * TOKENS
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    inside, lane = (column < columns)[None, :], tl.arange(0, TOKENS * CHOICES)
    pairs = tokens * choices
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for done in range(0, choices, CHOICES):
        token, choice = first + lane // CHOICES, done + lane % CHOICES
        pair = tl.where((token < tokens) & (choice < choices), token * choices + choice, pairs)
        if ids is None:
            row = tl.load(row_of_pair + pair, pair < pairs, other=rows)
        else:
            row = _unsorted_rows(ids, pair, pairs, experts, rows)
        live = row < rows
        part = tl.load(addends + row[:, None] * columns + column[None, :], live[:, None] & inside, other=0.0)
        part = part.to(tl.float32)
        if weights is not None:
            part *= tl.load(weights + pair, live, other=0.0).to(tl.float32)[:, None]
        total += tl.sum(tl.reshape(part, (TOKENS, CHOICES, COLUMNS)), 1)
    owner = (first + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    tl.store(out + owner * columns + column[None, :], total, (owner < tokens) & inside)


def combine(
    addends: Tensor, weights: Tensor | None, ids: Tensor, experts: int, tables: Tables | None, dtype: torch.dtype
) -> Tensor:
    """`Groups.combine`. With no tables this is the kernel that asserts the ids, which costs the matmuls nothing."""
    (tokens, choices), (rows, columns) = ids.shape, addends.shape
    out = addends.new_empty(tokens, columns, dtype=dtype)
    wide, deep = min(1024, max(128, power_of_two(columns))), min(8, power_of_two(choices))
    high = (8192 // wide if tables else 8) // deep  # with no tables, each pair is compared with all the others
    launch(
        _combine,
        -(-tokens // high) * -(-columns // wide),
        out.device,
        *(addends.contiguous(), None if weights is None else weights.contiguous(), out),
        *((tables.row_of_pair, None) if tables else (None, ids)),
        *(tokens, choices, experts, rows, columns, high, deep, wide),
        **({} if tables else _ASSERTING),
    )
    return out
