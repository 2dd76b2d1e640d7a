"""What a layer counts over an optimiser step, and the bias update and the metrics that follow from it."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from sparsegate.layers.config import LOSSES, Balancing

LOGGED = (*LOSSES, "router_loss", "logit_square")


@dataclass(frozen=True)
class Totals:
    """A layer's sums over some passes, packed so that ranks can add them up."""

    counts: Tensor
    """int64: each expert's load, then the dropped picks, the tokens that no expert ran, and the real tokens."""
    sums: Tensor
    """float32, weighted by tokens: the logged values, then what the router observed of each expert."""

    @classmethod
    def zeros(cls, num_experts: int, device: torch.device) -> Self:
        counts = torch.zeros(num_experts + 3, dtype=torch.int64, device=device)
        return cls(counts, counts.new_zeros(len(LOGGED) + num_experts, dtype=torch.float32))

    @property
    def load(self) -> Tensor:
        """[E] picks of each expert, before drops."""
        return self.counts[:-3]

    @property
    def tokens(self) -> Tensor:
        return self.counts[-1]

    @property
    def observed(self) -> Tensor:
        """[E], the mean of `Routing.observed`."""
        return self.sums[len(LOGGED) :] / self.tokens.clamp(min=1)

    def move_bias(self, bias: Tensor, rate: float) -> None:
        """Raise the bias of underused experts by `rate`, and lower that of overused ones (arXiv:2408.15664, alg. 1)."""
        if bias.itemsize < 4:
            raise TypeError(f"The routing bias has dtype {bias.dtype}, which loses steps of {rate}; keep it float32.")
        direction = (self.load.sum() - self.load * self.load.shape[0]).sign()
        bias.detach().add_(direction.to(bias).view_as(bias), alpha=rate)

    def metrics(self, settings: Balancing) -> dict[str, Any]:
        """Plain numbers, as `Balancer.metrics` describes them."""
        *load, dropped, unrouted, tokens = self.counts.tolist()
        picks = max(sum(load), 1)
        means = dict(zip(LOGGED, (self.sums[: len(LOGGED)] / max(tokens, 1)).tolist(), strict=True))
        return {
            "tokens": tokens,
            "load": load,
            "max_vio": max(max(load) * len(load) / picks - 1, 0.0),
            "dropped": dropped / picks,
            "unrouted": unrouted / max(tokens, 1),
            "entropy": torch.special.entr(torch.tensor(load, dtype=torch.float64) / picks).sum().item(),
            "dead_experts": load.count(0),
            "logit_rms": means["logit_square"] ** 0.5,
            **{name: means[name] for name in settings.coefficients},
            **({"router_loss": means["router_loss"]} if means["router_loss"] else {}),
        }
