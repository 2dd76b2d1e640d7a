"""The `torch` backend: one of torch's matmuls per expert on any device, or `grouped_mm` where that is one kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from sparsegate.kernels.activations import Activation
from sparsegate.kernels.flow import is_transposed
from sparsegate.kernels.groups import Groups, Rows, Term, routing_error
from sparsegate.kernels.quantization import dequantize, is_quantized
from sparsegate.torch_internals import assert_async

_MAX_GROUPS = 1024  # `grouped_mm` takes fewer


@dataclass
class _Unfused(Groups):
    """The steps that are torch's element-wise operations around a matmul."""

    dtype: torch.dtype
    pair_of_row: Tensor
    row_of_pair: Tensor

    def activate(
        self, terms: Sequence[Term], bias: Tensor | None, activation: Activation, keep: bool
    ) -> tuple[Tensor, Tensor | None]:
        pre = self.matmul(terms, bias, self.dtype)
        return activation(pre.to(self.sum_dtype)).to(self.dtype), pre if keep else None

    def activate_backward(
        self, terms: Sequence[Term], pre: Tensor, activation: Activation, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad = self.matmul(terms, None, self.sum_dtype)
        value, slopes = activation.value_and_slopes(*activation.split(pre.to(self.sum_dtype)))
        d_weights = (grad * value).sum(1)  # vecdot would follow autocast
        grad *= weights[:, None]
        d_pre = torch.empty_like(pre)
        for part, slope in zip(activation.split(d_pre), slopes, strict=True):
            part.copy_(grad * slope)
        return d_pre, (value * weights[:, None]).to(self.dtype), d_weights

    def _gather(self, rows: Rows) -> Tensor:
        tensor = rows.tensor.to(self.dtype)
        return tensor.index_select(0, self.pair_of_row // self.row_of_pair.shape[1]) if rows.by_token else tensor


@dataclass
class TorchGroups(_Unfused):
    offsets: list[int]  # each expert's first row, and the count of live rows
    reads_quantized = True

    @classmethod
    def sort(cls, expert_ids: Tensor, num_experts: int, max_rows: int, dtype: torch.dtype) -> Groups:
        ids, order = expert_ids.reshape(-1).long().sort(stable=True)
        *offsets, valid = torch.searchsorted(ids, torch.arange(num_experts + 2, device=ids.device)).tolist()
        live = offsets[-1]
        if offsets[0] > 0 or valid < len(ids) or live > max_rows:
            raise routing_error(expert_ids, num_experts, max_rows)
        row_of_pair = torch.full_like(order, max_rows)
        row_of_pair[order[:live]] = torch.arange(live, device=ids.device)
        order[live:] = 0
        return cls(dtype, order[:max_rows], row_of_pair.view(expert_ids.shape), offsets)

    @classmethod
    def dense(cls, like: Tensor, dtype: torch.dtype) -> Groups:
        rows = torch.arange(len(like), device=like.device)
        return cls(dtype, rows, rows[:, None], [0, len(like)])

    def matmul(self, terms: Sequence[Term], bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        (first, stack), *others = [(self._gather(rows), stack) for rows, stack in terms]
        out = first.new_empty(len(first), stack.shape[1])
        out[self.offsets[-1] :] = 0
        for expert, (start, stop) in enumerate(pairwise(self.offsets)):
            if start < stop:
                part = torch.mm(first[start:stop], self._matrix(stack, expert).T, out=out[start:stop])
                for rows, other in others:
                    part.addmm_(rows[start:stop], other[expert].to(self.dtype).T)
                if bias is not None:
                    part += bias[expert]
        return out.to(dtype)

    def _matrix(self, stack: Tensor, expert: int) -> Tensor:
        matrix = dequantize(stack.with_blocks(stack.blocks[expert])) if is_quantized(stack) else stack[expert]
        return matrix.to(self.dtype)

    def weight_gradient(self, left: Rows, right: Rows, dtype: torch.dtype) -> Tensor:
        lefts, rights = self._gather(left), self._gather(right)
        out = lefts.new_empty(len(self.offsets) - 1, lefts.shape[1], rights.shape[1])
        for expert, (start, stop) in enumerate(pairwise(self.offsets)):
            torch.mm(lefts[start:stop].T, rights[start:stop], out=out[expert])
        return out.to(dtype)

    def combine(self, rows: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
        if not rows.numel():
            return rows.new_zeros(len(self.row_of_pair), rows.shape[1], dtype=dtype)
        live = self.row_of_pair < len(rows)
        counts = live.sum(1)
        sums = F.embedding_bag(
            self.row_of_pair[live],
            rows.to(self.sum_dtype),
            offsets=counts.cumsum(0) - counts,
            mode="sum",
            per_sample_weights=None if weights is None else weights[live].to(self.sum_dtype),
        )
        return sums.to(dtype)


@dataclass
class GroupedMmGroups(_Unfused):
    """The counts stay on the device, so nothing waits for it."""

    ends: Tensor  # [E], the row after each expert's last
    expert_of_row: Tensor  # [R]; any expert for an unused row

    @classmethod
    def sort(cls, expert_ids: Tensor, num_experts: int, max_rows: int, dtype: torch.dtype) -> Groups:
        if num_experts >= _MAX_GROUPS:
            return TorchGroups.sort(expert_ids, num_experts, max_rows, dtype)
        ids, order = expert_ids.reshape(-1).long().sort(stable=True)
        ends = torch.searchsorted(ids, torch.arange(num_experts, device=ids.device), right=True, out_int32=True)
        assert_async(
            ((ids >= 0) & (ids <= num_experts)).all() & (ends[-1] <= max_rows),
            "sparsegate: an expert id is out of range, or more pairs have an expert than max_rows",
        )
        row, live = torch.arange(len(ids), device=ids.device), ids < num_experts
        row_of_pair = torch.empty_like(order).scatter_(0, order, row.where(live, max_rows).clamp_(max=max_rows))
        pair_of_row, expert_of_row = (order * live)[:max_rows], ids[:max_rows].clamp(0, num_experts - 1)
        return cls(dtype, pair_of_row, row_of_pair.view(expert_ids.shape), ends.clamp_(max=max_rows), expert_of_row)

    @classmethod
    def dense(cls, like: Tensor, dtype: torch.dtype) -> Groups:
        return TorchGroups.dense(like, dtype)

    @property
    def addend_dtype(self) -> torch.dtype:
        return self.dtype

    def matmul(self, terms: Sequence[Term], bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        out, *others = (self._times(self._gather(rows), stack.to(self.dtype)) for rows, stack in terms)
        for other in others:
            out += other
        if bias is not None:
            out += bias.index_select(0, self.expert_of_row)
        return out.to(dtype).contiguous()

    def weight_gradient(self, left: Rows, right: Rows, dtype: torch.dtype) -> Tensor:
        lefts, rights = self._gather(left), self._gather(right)
        height, width = lefts.shape[1], rights.shape[1]
        if not (lefts.numel() and rights.numel()):
            return lefts.new_zeros(len(self.ends), height, width, dtype=dtype)
        # Only with the first operand by columns and the second by rows may a group have any size, even none.
        out = F.grouped_mm(_aligned(lefts).T, _aligned(rights), offs=self.ends)[:, :height, :width]
        idle = self.ends.diff(prepend=self.ends.new_zeros(1)) == 0
        return out.masked_fill_(idle[:, None, None], 0).to(dtype).contiguous()

    def combine(self, rows: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
        if not rows.numel():
            return rows.new_zeros(len(self.row_of_pair), rows.shape[1], dtype=dtype)
        table = rows.new_empty(len(rows) + 1, rows.shape[1], dtype=self.sum_dtype)  # the last row is skipped
        table[:-1] = rows
        shares = None if weights is None else weights.to(self.sum_dtype)
        return F.embedding_bag(self.row_of_pair, table, mode="sum", per_sample_weights=shares, padding_idx=-1).to(dtype)

    def _times(self, rows: Tensor, stack: Tensor) -> Tensor:
        if not (rows.numel() and stack.numel()):
            return rows.new_zeros(len(rows), stack.shape[1])
        matrices = _aligned(stack.mT) if is_transposed(stack) else _aligned(stack).mT
        return F.grouped_mm(_aligned(rows), matrices, offs=self.ends)[:, : stack.shape[1]]


def _aligned(tensor: Tensor) -> Tensor:
    """Rows [R, N] or a stack as `grouped_mm` takes them: by rows, with addresses and widths in multiples of 16 bytes.

    Anything else is copied, with zeros to fill. Eight elements are such a multiple in every dtype.
    """
    widths, (*strides, last) = tensor.shape[1:], tensor.stride()
    by_rows = last == 1 and strides[-1] >= widths[-1]
    if by_rows and tensor.data_ptr() % 16 == 0 and all(size and size % 8 == 0 for size in (*widths, *strides)):
        return tensor
    padded = tensor.new_zeros(len(tensor), *(size + -size % 8 for size in widths))
    padded[:, *map(slice, widths)] = tensor
    return padded
