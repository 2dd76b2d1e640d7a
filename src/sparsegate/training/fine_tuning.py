"""Choosing what trains in a decoder of ours. `sparsegate.hf` does the same for transformers' models."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sparsegate import functional
from sparsegate.layers import Balancing, Experts, MoE
from sparsegate.models import Decoder, DecoderConfig
from sparsegate.models.storage import validate
from sparsegate.training.settings import Settings

_LORA_SCALE = 2.0  # alpha / rank


class LoraExperts(Experts):
    """Frozen experts with trained low-rank updates (arXiv:2106.09685). Its state dict holds the two merged."""

    def __init__(self, experts: Experts, rank: int) -> None:
        super().__init__(experts.config, count=0, width=1)
        self.up, self.down = experts.up, experts.down
        self.up_a, self.up_b = _factors(experts.up, rank)
        self.down_a, self.down_b = _factors(experts.down, rank)

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, max_rows: int | None = None) -> Tensor:
        plain = self.config.activation != "linear" and not self.config.expert_dropout
        activation: str | Callable[[Tensor], Tensor] = self.config.activation if plain else self._activate
        up_lora, down_lora = (self.up_a * _LORA_SCALE, self.up_b), (self.down_a * _LORA_SCALE, self.down_b)
        return functional.experts(
            x,
            expert_ids,
            weights,
            self.up,
            self.down,
            activation,
            up_lora=up_lora,
            down_lora=down_lora,
            max_rows=max_rows,
        )

    @torch.no_grad()
    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}up"] = self.up.baddbmm(self.up_b, self.up_a, alpha=_LORA_SCALE)
        destination[f"{prefix}down"] = self.down.baddbmm(self.down_b, self.down_a, alpha=_LORA_SCALE)


def _factors(weight: Tensor, rank: int) -> tuple[nn.Parameter, nn.Parameter]:
    count, outputs, inputs = weight.shape
    first = weight.new_empty(count, rank, inputs).uniform_(-1 / math.sqrt(inputs), 1 / math.sqrt(inputs))
    return nn.Parameter(first), nn.Parameter(weight.new_zeros(count, outputs, rank))


def reconfigured(model: Decoder, settings: Settings) -> Decoder:
    """Return the model in float32, with the run's balancing and a length that covers the run's context."""
    config: dict[str, Any] = model.config.model_dump() | {"max_length": max(model.max_length, settings.context)}
    if settings.moe and not config["moe"]:
        raise ValueError(f"moe.{next(iter(settings.moe))} does not apply to a dense model; leave it out.")
    if config["moe"]:
        config["moe"] |= validate(Balancing, settings.moe).model_dump(exclude_unset=True)
        if settings.lora or "router" in settings.freeze:
            config["moe"]["bias_rate"] = 0.0  # a frozen router's bias stays too
    with torch.device("meta"):
        rebuilt = Decoder(validate(DecoderConfig, config), model.tokenizer)
    rebuilt.load_state_dict(model.float().state_dict(), assign=True)
    return rebuilt


def choose_trained_parts(model: Decoder, settings: Settings) -> None:
    layers = [module for module in model.modules() if isinstance(module, MoE)]
    if not layers and (settings.freeze or settings.lora):
        raise ValueError(
            f"{'lora' if settings.lora else 'freeze'} acts on experts, and this model is dense; leave it out."
        )
    if settings.lora:
        model.requires_grad_(False)
    for layer in layers:
        if settings.lora:
            layer.add_module("experts", LoraExperts(layer.experts, settings.lora))
        for part in settings.freeze:
            layer.get_submodule(part).requires_grad_(False)
