"""The `torch` backend: one of torch's products per expert, on any device and in any dtype."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from sparsegate.kernels.activations import Activation
from sparsegate.kernels.groups import Groups, Rows, Term, routing_error


@dataclass
class TorchGroups(Groups):
    dtype: torch.dtype
    pair_of_row: Tensor
    row_of_pair: Tensor
    offsets: list[int]  # each expert's first row, and the count of live rows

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

    def product(self, terms: Sequence[Term], bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        (first, stack), *others = [(self._gather(rows), stack) for rows, stack in terms]
        out = first.new_empty(len(first), stack.shape[1])
        out[self.offsets[-1] :] = 0
        for expert, (start, stop) in enumerate(pairwise(self.offsets)):
            if start < stop:
                part = torch.mm(first[start:stop], stack[expert].to(self.dtype).T, out=out[start:stop])
                for rows, other in others:
                    part.addmm_(rows[start:stop], other[expert].to(self.dtype).T)
                if bias is not None:
                    part += bias[expert]
        return out.to(dtype)

    def activate(
        self, terms: Sequence[Term], bias: Tensor | None, activation: Activation, keep: bool
    ) -> tuple[Tensor, Tensor | None]:
        pre = self.product(terms, bias, self.dtype)
        return activation(pre.to(self.sum_dtype)).to(self.dtype), pre if keep else None

    def activate_backward(
        self, terms: Sequence[Term], pre: Tensor, activation: Activation, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad = self.product(terms, None, self.sum_dtype)
        value, slopes = activation.value_and_slopes(*activation.split(pre.to(self.sum_dtype)))
        d_weights = torch.linalg.vecdot(grad, value)
        grad *= weights[:, None]
        d_pre = torch.empty_like(pre)
        for part, slope in zip(activation.split(d_pre), slopes, strict=True):
            part.copy_(grad * slope)
        return d_pre, (value * weights[:, None]).to(self.dtype), d_weights

    def outer(self, left: Rows, right: Rows, dtype: torch.dtype) -> Tensor:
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
        sums = torch.nn.functional.embedding_bag(
            self.row_of_pair[live],
            rows.to(self.sum_dtype),
            offsets=counts.cumsum(0) - counts,
            mode="sum",
            per_sample_weights=None if weights is None else weights[live].to(self.sum_dtype),
        )
        return sums.to(dtype)

    def _gather(self, rows: Rows) -> Tensor:
        tensor = rows.tensor.to(self.dtype)
        return tensor.index_select(0, self.pair_of_row // self.row_of_pair.shape[1]) if rows.by_token else tensor
