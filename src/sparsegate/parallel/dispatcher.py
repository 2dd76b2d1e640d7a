"""The all-to-all of expert parallelism: tokens are dispatched to their experts' ranks, and the outputs combined."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from sparsegate.functional.checks import compute_dtype
from sparsegate.functional.losses import expert_counts
from sparsegate.layers.experts import Experts
from sparsegate.torch_internals import eager


@dataclass
class Traffic:
    """What one rank has done: the (token, expert) pairs that its experts ran, and the bytes that it sent to others."""

    load: int = 0
    bytes_sent: int = 0


class TokenDispatcher:
    """Runs experts that lie in equal runs on the M ranks of `group`. All of them must call it together.

    A token goes once to each rank that holds any of its experts, and comes back as one weighted sum from each.

    Data parallelism takes the mean of the ranks' losses, but an expert's gradient is a sum over the tokens of M ranks.
    So a gradient is divided by M on its way to the experts and multiplied on its way back, which spares a pass over
    their weights.

    Args:
        dtype: that in which FSDP2 gathers the other weights, if it casts them. The experts then multiply in it too.
    """

    def __init__(self, group: dist.ProcessGroup, num_experts: int, traffic: Traffic, dtype: torch.dtype | None) -> None:
        self.group, self.num_experts, self.traffic = group, num_experts, traffic
        self._narrow = dtype if dtype and dtype.itemsize == 2 else None

    @eager
    def __call__(
        self,
        experts: Experts,
        x: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        shared: Callable[[Tensor], Tensor] | None,
    ) -> Tensor:
        """The weighted sum of each token's experts, plus `shared(x)`, which needs nothing from another rank."""
        plan = _AllToAll(self, expert_ids.long(), x.requires_grad or weights.requires_grad)
        # Backward sends too, so it must come through here on every rank or on none.
        anchor = x.new_empty(0, requires_grad=plan.needs_grad)
        in_flight = _StartDispatch.apply(plan, anchor, x, weights)
        shared_output = None if shared is None else shared(x)
        rows, row_weights, ids = _FinishDispatch.apply(plan, *in_flight)
        with torch.autocast(x.device.type, self._narrow) if self._narrow else nullcontext():
            outputs = experts(rows, ids, row_weights, plan.pairs)
        y: Tensor = _Combine.apply(plan, outputs)
        return y if shared_output is None else y + shared_output


class _AllToAll:
    """Where the tokens of one pass go. `dispatch` and `send_back` with `total` are each other's transpose."""

    def __init__(self, dispatcher: TokenDispatcher, expert_ids: Tensor, needs_grad: bool) -> None:
        self.group, self.traffic, self.ranks = dispatcher.group, dispatcher.traffic, dispatcher.group.size()
        self.count, held = len(expert_ids), dispatcher.num_experts // self.ranks
        pairs = expert_counts(expert_ids, dispatcher.num_experts).view(self.ranks, held).sum(1)
        owners = expert_ids // held  # "no expert" is on rank M
        visits = owners.new_zeros(self.ranks + 1, self.count, dtype=torch.bool).scatter_(0, owners.T, True)[:-1]

        outgoing = torch.stack([visits.sum(1), pairs, torch.full_like(pairs, needs_grad)], 1)
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=self.group)
        # The one wait for the device.
        self.sent, self.received, pairs_here, need_grad = torch.cat([outgoing[:, :1], incoming], 1).T.tolist()
        self.pairs, self.needs_grad = sum(pairs_here), any(need_grad)
        self.traffic.load += self.pairs

        destinations, self.tokens = torch.nonzero_static(visits, size=sum(self.sent)).T.contiguous()
        ids = expert_ids[self.tokens] - held * destinations[:, None]
        self.ids = ids.where(owners[self.tokens] == destinations[:, None], held).int()
        self.returned: tuple[Tensor, ...] = ()  # gradients on their way back
        self._works: list[Any] = []

    def dispatch(self, values: Tensor) -> Tensor:
        """Start sending each of [T, N] rows to its ranks. The result is valid after `wait`."""
        return self.send(values.index_select(0, self.tokens), self.sent, self.received)

    def send_back(self, values: Tensor) -> Tensor:
        """Start returning a row for each that was received. The result is valid after `wait`."""
        return self.send(values, self.received, self.sent)

    def total(self, returned: Tensor, dtype: torch.dtype, scale: int = 1) -> Tensor:
        """Add up each token's returned rows, in fp32 or wider. A rank at a time, the order of the sum is fixed."""
        total = returned.new_zeros(self.count, returned.shape[1], dtype=torch.promote_types(dtype, torch.float32))
        for tokens, rows in zip(self.tokens.split(self.sent), returned.split(self.sent), strict=True):
            total.index_add_(0, tokens, rows.to(total.dtype), alpha=scale)
        return total.to(dtype)

    def send(self, rows: Tensor, leaving: list[int], arriving: list[int]) -> Tensor:
        rows, out = rows.contiguous(), rows.new_empty(sum(arriving), rows.shape[1])
        self._works.append(dist.all_to_all_single(out, rows, arriving, leaving, group=self.group, async_op=True))
        self.traffic.bytes_sent += (len(rows) - leaving[self.group.rank()]) * rows.shape[1] * rows.itemsize
        return out

    def wait(self) -> None:
        while self._works:
            self._works.pop(0).wait()


# A dispatch is two nodes, so that what is computed between them overlaps the transfer in both passes.


class _StartDispatch(Function):
    @staticmethod
    def forward(ctx: Any, plan: _AllToAll, anchor: Tensor, x: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        ctx.plan, ctx.dtypes = plan, (x.dtype, weights.dtype)
        rows = plan.dispatch(x.to(compute_dtype(x)))
        return rows, plan.dispatch(weights), plan.send(plan.ids, plan.sent, plan.received)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        plan: _AllToAll = ctx.plan
        plan.wait()
        returned, plan.returned = plan.returned, ()
        return None, None, *(plan.total(*each, plan.ranks) for each in zip(returned, ctx.dtypes, strict=True))


class _FinishDispatch(Function):
    @staticmethod
    def forward(ctx: Any, plan: _AllToAll, *values: Tensor) -> tuple[Tensor, ...]:
        ctx.plan = plan
        plan.wait()
        return values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_rows: Tensor, d_weights: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        plan: _AllToAll = ctx.plan
        plan.returned = plan.send_back(d_rows), plan.send_back(d_weights)
        return None, d_rows, d_weights, None


class _Combine(Function):
    @staticmethod
    def forward(ctx: Any, plan: _AllToAll, outputs: Tensor) -> Tensor:
        ctx.plan = plan
        returned = plan.send_back(outputs)
        plan.wait()
        return plan.total(returned, outputs.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan: _AllToAll = ctx.plan
        d_outputs = plan.dispatch(grad)
        plan.wait()
        return None, d_outputs.div_(plan.ranks)
