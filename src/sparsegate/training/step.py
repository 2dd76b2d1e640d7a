"""One optimiser step."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sparsegate.data import Batch
from sparsegate.layers import Balancer, MoE
from sparsegate.models import LanguageModel
from sparsegate.models.running import device_of, module_of
from sparsegate.parallel import Sharding, by_layout, total_norm

BalancerFactory = Callable[[nn.Module, torch.optim.Optimizer], Balancer | None]


class Outcome(NamedTuple):
    loss: float
    grad_norm: float


def balance_our_layers(model: nn.Module, optimizer: torch.optim.Optimizer) -> Balancer | None:
    if not any(isinstance(module, MoE) for module in model.modules()):
        return None
    sharding = Sharding.of(model)
    return Balancer(model, optimizer, group=sharding.group if sharding else None)


class TrainStep:
    """Forward, backward, clipping, AdamW and balancing, for any `LanguageModel`.

        step = TrainStep(model)
        loss, grad_norm = step([Batch(ids, targets)], learning_rate=1e-3)

    After `parallel.shard`, each rank gives its own micro-batches: any number of them, or none.

    Args:
        weight_decay: applies to matrices, not to norms and biases.
        precision: the dtype of matmuls, under autocast. The weights keep theirs.
        balance: makes the model's Balancer, or None for a model that has no use for one.
    """

    def __init__(
        self,
        model: LanguageModel,
        *,
        weight_decay: float = 0.1,
        clip_norm: float = 1.0,
        precision: torch.dtype = torch.float32,
        balance: BalancerFactory = balance_our_layers,
    ) -> None:
        self.model, self.precision, self._clip_norm = model, precision, clip_norm
        self._device, self.sharding = device_of(model), Sharding.of(module_of(model))
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [
            {"params": alike, "weight_decay": weight_decay if matrices else 0.0}
            for matrices in (True, False)
            for alike in by_layout(weight for weight in self._parameters if (weight.ndim > 1) == matrices)
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
        self.balancer = balance(module_of(model).train(), self.optimizer)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, self.precision if self._mixed else None, enabled=self._mixed)

    @property
    def _mixed(self) -> bool:
        return self.precision != torch.float32

    def __call__(self, micro_batches: Sequence[Batch], learning_rate: float) -> Outcome:
        """Step on the mean loss of all scored tokens, on all ranks.

        Raises:
            FloatingPointError: the loss or a gradient is not finite. The model is then as it was.
        """
        counts = [batch.scored for batch in micro_batches]
        passes, mean_count = self._agree(len(counts), sum(counts))
        work = [*zip(micro_batches, counts, strict=True)] + [(Batch.idle(), 0)] * (passes - len(counts))
        with self.sharding.no_sync() if self.sharding else nullcontext():
            losses = [self._backward(batch, count / mean_count) for batch, count in work[:-1]]
        losses.append(self._backward(work[-1][0], work[-1][1] / mean_count))
        norm = total_norm(parameter.grad for parameter in self._parameters if parameter.grad is not None)
        figures = torch.stack([torch.stack(losses).sum(), norm])
        if self.sharding:  # the norm too: unlike processors may round it differently, and all must clip alike
            dist.all_reduce(figures.div_(self.sharding.group.size()), group=self.sharding.group)
        outcome, norm = Outcome(*figures.tolist()), figures[1]
        try:
            if not math.isfinite(sum(outcome)):
                raise FloatingPointError(f"The loss is {outcome.loss} and its gradient's norm is {outcome.grad_norm}.")
            for group in self.optimizer.param_groups:
                group["lr"] = learning_rate
            # The fused kernel divides gradients by `grad_scale`, as it does for GradScaler, so clipping needs no pass.
            scale = norm / self._clip_norm if outcome.grad_norm > self._clip_norm else None
            self.optimizer.grad_scale = scale  # type: ignore[attr-defined]
            self.optimizer.step()
        finally:
            self.optimizer.zero_grad()
        return outcome

    def weight_norm(self) -> float:
        return float(total_norm(self._parameters))

    def _agree(self, passes: int, scored: int) -> tuple[int, float]:
        """The most passes of any rank, and the mean of the ranks' scored tokens."""
        if not self.sharding:
            return passes, scored
        table = torch.zeros(2, self.sharding.group.size(), dtype=torch.int64)
        table[:, self.sharding.group.rank()] = torch.tensor([passes, scored])
        dist.all_reduce(table := table.to(self._device), group=self.sharding.group)
        all_passes, all_scored = table.tolist()
        return max(all_passes), sum(all_scored) / len(all_scored)

    def _backward(self, batch: Batch, share: float) -> Tensor:
        with self.autocast():
            loss = self.model.loss(*batch.to(self._device))
        ((self.balancer.attach(loss, scaled_by=1) if self.balancer else loss) * share).backward()
        return loss.detach().float() * share
