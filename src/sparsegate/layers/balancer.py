"""What a training loop calls to balance its MoE layers."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsegate.layers.accumulation import Accumulation, MicroBatch
from sparsegate.layers.ledger import Ledger, StepState
from sparsegate.layers.moe import MoE
from sparsegate.layers.shards import is_sharded, local
from sparsegate.layers.totals import Totals
from sparsegate.torch_internals import after_backward, current_backward, eager


class Balanced(Protocol):
    """A layer that a `Balancer` can serve: `MoE`, or an adapter around another library's router."""

    ledger: Ledger

    def settle(self, totals: Totals) -> None:
        """Move routing state, such as a bias, by the totals of one optimiser step on all ranks."""


class Balancer:
    """Applies the auxiliary losses of a model's MoE layers, moves their routing biases, and reports on their load.

        balancer = Balancer(model, optimizer)
        balancer.attach(loss).backward()
        optimizer.step()

    It holds nothing that a checkpoint needs. A later Balancer on the same layers replaces this one.

    Args:
        model: Any module that is, or contains, `MoE` layers.
        optimizer: The optimiser whose steps end a batch, or a list of them, wrapped by a framework or not.
        group: The ranks that share a batch. The default is all of them, if torch.distributed is initialised.
        layers: The layers to serve, in place of the model's `MoE` layers.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        group: dist.ProcessGroup | None = None,
        layers: Iterable[Balanced] | None = None,
    ) -> None:
        self.layers = list([m for m in model.modules() if isinstance(m, MoE)] if layers is None else layers)
        if not self.layers:
            raise ValueError(
                f"{type(model).__name__} holds no sparsegate.MoE layer, so a Balancer would do nothing; "
                "pass the model that holds them, or train without one."
            )
        self._step = StepState(group)
        self._settings = [layer.ledger.settings for layer in self.layers]
        for layer in self.layers:
            layer.ledger.step = self._step
            layer.ledger.forget(torch.tensor(True))
        optimizers = list(map(_unwrapped, optimizer if isinstance(optimizer, Sequence) else [optimizer]))
        weights = (weight for each in optimizers for part in each.param_groups for weight in part["params"])
        self._parameters = sorted(weights, key=Tensor.numel)
        self._accumulation = Accumulation()
        self._stepped: Optimizer | None = None  # the optimiser that ended the batch, until the next one begins
        self._probe: Callable[[], Tensor] | None = None  # whether the last backward pass's gradients are gone
        self._last: list[Totals] = []
        self._backward_id: int | None = None
        # After the step rather than before it, because an optimiser that takes a closure runs backward inside.
        self._hooks = [each.register_step_post_hook(self._end_step) for each in optimizers]

    @eager
    def attach(self, loss: Tensor, *, scaled_by: float | Tensor | None = None) -> Tensor:
        """Give back the same value, whose backward pass also applies the auxiliary losses.

        Whatever multiplies the result multiplies them too, so scale after attaching: `attach(loss) / micro_batches`.
        A step of several backward passes stops with an error if its losses may have been divided beforehand.

        Args:
            scaled_by: The factor that the loss already holds, such as 1 / micro_batches, for them to take as well.
        """
        if loss.numel() != 1:
            raise ValueError(f"loss has shape {list(loss.shape)}; attach one number, such as loss.mean().")
        if isinstance(scaled_by, int | float) and not 0 <= scaled_by < math.inf:
            raise ValueError(f"scaled_by={scaled_by} is no share of a step; give a factor such as 1 / micro_batches.")
        if self._is_closed():
            raise RuntimeError("This Balancer was closed, or replaced by a later one; attach the loss to that one.")
        if not loss.requires_grad:
            return loss
        is_known = scaled_by is not None or not any(map(_may_have_loss, self.layers))
        micro_batch = MicroBatch(loss, is_known, is_first_step=not self._last)
        attached = loss.clone()
        followed = micro_batch.follow(attached)
        attached.register_hook(partial(self._begin_backward, micro_batch, 1 if scaled_by is None else scaled_by))
        return followed

    def metrics(self) -> list[dict[str, Any]]:
        """One dict of plain numbers per layer, for the last optimiser step on all ranks. Empty before the first.

        - `tokens`: the real tokens; `load`: how many of them picked each expert, before drops.
        - `max_vio`: (largest load - mean load) / mean load; `entropy`: that of the load's shares, in nats.
        - `dead_experts`: how many experts had no load.
        - `dropped`: the share of picks that found their expert full; `unrouted`: of tokens that no expert ran.
        - `logit_rms`: the root mean square of the router's logits.
        - `balance_loss`, `z_loss` and each other configured loss, without its coefficient.
        """
        return list(map(Totals.metrics, self._last, self._settings))

    def close(self) -> None:
        """Let go of the optimiser and the layers."""
        for hook in self._hooks:
            hook.remove()
        for layer in self.layers:
            if layer.ledger.step is self._step:
                layer.ledger.step = None

    def _is_closed(self) -> bool:
        return any(layer.ledger.step is not self._step for layer in self.layers)

    def _begin_backward(self, micro_batch: MicroBatch, scaled_by: float | Tensor, grad: Tensor) -> None:
        scale = (grad * scaled_by).detach().reshape(())
        earlier, self._backward_id = self._backward_id, current_backward()
        if earlier == self._backward_id and self._step.scale != scale:
            raise RuntimeError(
                "One backward pass reached two attached losses with different factors, and the auxiliary losses can "
                "take only one. Attach their sum: balancer.attach(a * first + b * second).backward()."
            )
        cleared = self._probe() if self._probe else None
        if cleared is not None:  # without a step, as when AMP skips one
            for layer in self.layers:
                layer.ledger.forget(cleared)
        self._accumulation.add(micro_batch, earlier == self._backward_id or cleared is None or cleared)
        self._step.scale, self._step.reached, self._stepped = scale, set() if micro_batch.is_average else None, None
        after_backward(partial(after_backward, self._end_backward))  # after FSDP2's callback, which sets gradients

    def _end_backward(self) -> None:
        self._step.scale = None
        self._probe = _watch_gradients(self._parameters)

    @torch.no_grad()
    def _end_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_closed() or self._stepped not in (None, optimizer):  # or another optimiser has ended this batch
            return
        self._probe = self._step.scale = None
        ended, self._accumulation, self._stepped = self._accumulation, Accumulation(), optimizer
        own = [layer.ledger.take(self._parameters[0].device) for layer in self.layers]
        if getattr(optimizer, "found_inf", False):  # how GradScaler tells a fused optimiser to skip the step
            return
        ended.end()
        counts = self._sum_over_ranks([totals.counts for totals in own])
        sums = self._sum_over_ranks([totals.sums for totals in own])
        self._last = list(map(Totals, counts, sums))
        for layer, totals in zip(self.layers, self._last, strict=True):
            layer.settle(totals)

    def _sum_over_ranks(self, parts: list[Tensor]) -> tuple[Tensor, ...]:
        return self._step.sum_over_ranks(torch.cat(parts)).split([part.shape[0] for part in parts])


def _unwrapped(optimizer: Any) -> Optimizer:
    """The wrappers of Accelerate, Lightning and DeepSpeed run no step hooks, but the optimiser inside them does."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}; pass a torch.optim.Optimizer, or a list of them.")
    return optimizer


def _may_have_loss(layer: Balanced) -> bool:
    """A router that is not one of ours may bring a loss of its own."""
    return bool(layer.ledger.settings.coefficients) or not isinstance(layer, MoE) or layer.config.router == "custom"


def _watch_gradients(parameters: list[Tensor]) -> Callable[[], Tensor] | None:
    """Give a function that tells, as a boolean on the device, whether the present gradients were since cleared."""
    for weight in parameters:
        if weight.grad is not None:
            return partial(_is_cleared, weight, local(weight.grad).any())
    # FSDP2 holds gradients back for as long as it does not sync them.
    return partial(torch.tensor, False) if any(map(is_sharded, parameters)) else None


def _is_cleared(weight: Tensor, had_gradient: Tensor) -> Tensor:
    return torch.tensor(True) if weight.grad is None else had_gradient & ~local(weight.grad).any()
