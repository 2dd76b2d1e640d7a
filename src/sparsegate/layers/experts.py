"""A stack of feed-forward experts."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sparsegate import functional
from sparsegate.layers.config import MoEConfig
from sparsegate.layers.initialization import initialize


class Experts(nn.Module):
    """`up` [E, 2F or F, D], gate rows first, and `down` [E, D, F]: the layout of transformers."""

    def __init__(self, config: MoEConfig, count: int, width: int, backend: str = "auto") -> None:
        super().__init__()
        self.config = config
        self.backend = backend
        self.up = nn.Parameter(torch.empty(count, 2 * width if config.gated else width, config.d_model))
        self.down = nn.Parameter(torch.empty(count, config.d_model, width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialize(self.up, self.config)
        initialize(self.down, self.config)

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, max_rows: int | None = None) -> Tensor:
        """The weighted sum, for each of [T, D] tokens, of the experts that its [T, K] ids name."""
        fused = self.config.activation != "linear" and not (self.training and self.config.expert_dropout)
        activation: str | Callable[[Tensor], Tensor] = self.config.activation if fused else self._activate
        return functional.experts(
            x, expert_ids, weights, self.up, self.down, activation, self.backend, max_rows=max_rows
        )

    def _activate(self, hidden: Tensor) -> Tensor:
        if self.config.activation != "linear":
            hidden = functional.Activation.of(self.config.activation)(hidden)
        return nn.functional.dropout(hidden, self.config.expert_dropout, self.training)

    def extra_repr(self) -> str:
        count, d_model, width = self.down.shape
        return f"{count} x ({d_model} -> {width} -> {d_model}), {self.config.activation}"
