"""A stack of feed-forward experts."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sparsegate import functional
from sparsegate.functional.elementwise import multiply
from sparsegate.functional.row_parts import RowParts
from sparsegate.layers.config import MoEConfig
from sparsegate.layers.initialization import initialize_experts
from sparsegate.layers.shards import local

FACTORS = ("up_a", "up_b", "down_a", "down_b")
LORA_SCALE = 2  # alpha / rank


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
        initialize_experts(self.up, self.config)
        initialize_experts(self.down, self.config)

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, max_rows: int | None = None) -> Tensor:
        """The weighted sum, for each of [T, D] tokens, of the experts that its [T, K] ids name.

        If the experts are sharded, the ids count this rank's own.
        """
        fused = self.config.activation != "linear" and not (self.training and self.config.expert_dropout)
        activation: str | Callable[[Tensor], Tensor] = self.config.activation if fused else self._activate
        up, down = local(self.up), local(self.down)
        return functional.experts(
            x, expert_ids, weights, up, down, activation, self.backend, max_rows=max_rows, **self._updates()
        )

    def _updates(self) -> dict[str, Any]:
        return {}

    def _activate(self, hidden: Tensor) -> Tensor:
        if self.config.activation != "linear":
            hidden = functional.Activation.of(self.config.activation)(hidden)
        return nn.functional.dropout(hidden, self.config.expert_dropout, self.training)

    def extra_repr(self) -> str:
        count, d_model, width = self.down.shape
        return f"{count} x ({d_model} -> {width} -> {d_model}), {self.config.activation}"


class LoraExperts(Experts):
    """Frozen experts with trained low-rank updates (arXiv:2106.09685).

    Args:
        merged: whether the state dict holds their sum, or the factors beside the experts. Quantised experts need the
            latter: rounding their sum to 8 or 4 bits would lose most of a small update.
    """

    def __init__(self, experts: Experts, rank: int, *, merged: bool) -> None:
        super().__init__(experts.config, count=0, width=1, backend=experts.backend)
        if isinstance(experts.up, RowParts):
            RowParts.replace(self, "up", experts.up)
        else:
            self.up = experts.up
        self.down, self.rank, self.merged = experts.down, rank, merged
        self.up_a, self.up_b = _factors(experts.up, rank)
        self.down_a, self.down_b = _factors(experts.down, rank)
        self.register_state_dict_post_hook(_store_merged)

    def _updates(self) -> dict[str, Any]:
        up_a, up_b, down_a, down_b = (local(getattr(self, name)) for name in FACTORS)
        return {"up_lora": (multiply(up_a, LORA_SCALE), up_b), "down_lora": (multiply(down_a, LORA_SCALE), down_b)}


def _store_merged(experts: LoraExperts, state: dict[str, Any], prefix: str, _: Any) -> None:
    if experts.merged:
        state[f"{prefix}up"] = with_update(experts.up, state.pop(f"{prefix}up_a"), state.pop(f"{prefix}up_b"))
        state[f"{prefix}down"] = with_update(experts.down, state.pop(f"{prefix}down_a"), state.pop(f"{prefix}down_b"))


@torch.no_grad()
def with_update(weight: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """A stack of experts [E, N, D] plus the product of its factors, [E, rank, D] and [E, N, rank]."""
    return weight.to(first.dtype).baddbmm(second, first, alpha=LORA_SCALE)


def _factors(weight: Tensor, rank: int) -> tuple[nn.Parameter, nn.Parameter]:
    count, outputs, inputs = weight.shape
    first = torch.empty(count, rank, inputs, dtype=weight.dtype, device=weight.device)
    nn.init.uniform_(first, -1 / math.sqrt(inputs), 1 / math.sqrt(inputs))
    return nn.Parameter(first), nn.Parameter(first.new_zeros(count, outputs, rank))
