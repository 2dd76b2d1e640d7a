"""One optimiser step."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sparsegate.layers import Balancer, MoE
from sparsegate.models import LanguageModel
from sparsegate.models.running import device_of, module_of
from sparsegate.training.tokens import Batch

BalancerFactory = Callable[[nn.Module, torch.optim.Optimizer], Balancer | None]


class Outcome(NamedTuple):
    loss: float
    grad_norm: float


def balance_our_layers(model: nn.Module, optimizer: torch.optim.Optimizer) -> Balancer | None:
    return Balancer(model, optimizer) if any(isinstance(module, MoE) for module in model.modules()) else None


class TrainStep:
    """Forward, backward, clipping, AdamW and balancing, for any `LanguageModel`.

        step = TrainStep(model)
        loss, grad_norm = step([Batch(ids, targets)], learning_rate=1e-3)

    Args:
        weight_decay: applies to matrices, not to norms and biases.
        precision: the dtype of products, under autocast. The weights keep theirs.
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
        self._device = device_of(model)
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in self._parameters if p.ndim > 1], "weight_decay": weight_decay},
            {"params": [p for p in self._parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
        self.balancer = balance(module_of(model).train(), self.optimizer)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, self.precision if self._mixed else None, enabled=self._mixed)

    @property
    def _mixed(self) -> bool:
        return self.precision != torch.float32

    def __call__(self, micro_batches: Sequence[Batch], learning_rate: float) -> Outcome:
        """Step on the mean loss of all scored tokens.

        Raises:
            FloatingPointError: the loss or a gradient is not finite. The model is then as it was.
        """
        counts = [batch.scored for batch in micro_batches]
        losses = [self._backward(batch, n / sum(counts)) for batch, n in zip(micro_batches, counts, strict=True)]
        norm = _norm([parameter.grad for parameter in self._parameters if parameter.grad is not None])
        outcome = Outcome(*torch.stack([torch.stack(losses).sum(), norm]).tolist())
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

    @torch.no_grad()
    def weight_norm(self) -> float:
        return float(_norm(self._parameters))

    def _backward(self, batch: Batch, share: float) -> Tensor:
        with self.autocast():
            loss = self.model.loss(*batch.to(self._device))
        ((self.balancer.attach(loss) if self.balancer else loss) * share).backward()
        return loss.detach().float() * share


def _norm(tensors: Sequence[Tensor]) -> Tensor:
    if tensors[0].device.type != "cpu":
        return nn.utils.get_total_norm(tensors)
    # On a CPU a dot product is faster than torch's norm.
    return torch.stack([torch.dot(flat, flat) for flat in map(torch.flatten, tensors)]).sum().sqrt()
