"""Reading a transformers router: its scores, and how it turns them into weights.

Routers return (logits, weights, expert ids), but what the first of these means differs by family. Each known formula is
tried against the router's own code, run on random float32 weights, and a router that none reproduces is not read.
"""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsegate.functional.losses import widen
from sparsegate.hf.introspection import Block

_TINY = torch.finfo(torch.float32).tiny
_BIASES = ("e_score_correction_bias", "expert_bias")

# The logarithm of each expert's score, from the router's first output.
_LOG_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.log_softmax(-1),
    "sigmoid": nn.functional.logsigmoid,
    "sqrt-softplus": lambda logits: nn.functional.softplus(logits).clamp(min=_TINY).log() / 2,
    "probabilities": lambda probs: probs.clamp(min=_TINY).log(),
}


class Formula(NamedTuple):
    """A router's weights are `scale` times the chosen experts' scores, normalised to sum to 1 or not."""

    score: str
    normalised: bool
    scale: float = 1.0

    def logits(self, first: Tensor) -> Tensor | None:
        return None if self.score == "probabilities" else widen(first)

    def probabilities(self, first: Tensor) -> Tensor:
        return _LOG_SCORES[self.score](widen(first)).softmax(-1)

    def weights(self, first: Tensor, expert_ids: Tensor, expert_scales: Tensor | None) -> Tensor:
        chosen = _LOG_SCORES[self.score](widen(first)).gather(-1, expert_ids)
        weights = (chosen.softmax(-1) if self.normalised else chosen.exp()) * self.scale
        return weights if expert_scales is None else weights * expert_scales[expert_ids]


def expert_scales(router: nn.Module) -> Tensor | None:
    """The learned factor for each expert's weight, in the families that have one."""
    return getattr(router, "per_expert_scale", None)


def read_formula(router: nn.Module, args: tuple[Any, ...], num_experts: int) -> Formula | None:
    """The one formula that gives the router's weights, if there is one. `args` are those of a real call."""
    generator = torch.Generator().manual_seed(0)

    def random_like(value: Any, spread: float) -> Any:
        if not isinstance(value, Tensor):
            return value
        return torch.randn(value.shape, generator=generator) * spread if value.is_floating_point() else value.cpu()

    tensors = [*router.named_parameters(), *router.named_buffers()]
    state = {name: random_like(each, each.shape[-1] ** -0.5 if each.dim() > 1 else 0.3) for name, each in tensors}
    inputs = (random_like(args[0], 1.0), *(random_like(each, 0.3) for each in args[1:]))
    with torch.autocast("cpu", enabled=False):
        first, weights, expert_ids = torch.func.functional_call(router, state, inputs)
    if first.shape != (len(expert_ids), num_experts):
        return None
    found = []
    for score, normalised in product(_LOG_SCORES, (True, False)):
        unscaled = Formula(score, normalised).weights(first, expert_ids, state.get("per_expert_scale"))
        scale = float(f"{weights.norm() / unscaled.norm():.6g}")
        if torch.allclose(unscaled * scale, weights.float(), rtol=1e-4, atol=0):
            found.append(Formula(score, normalised, scale))
    return found[0] if len({formula.score for formula in found}) == 1 else None


def routing_bias(block: Block) -> Tensor | None:
    """The bias that steers the router's choice and not its weights. Some families keep it beside the router."""
    for owner in (block.module, *(block.router.modules() if block.router else ())):
        for name, tensor in (*owner.named_buffers(recurse=False), *owner.named_parameters(recurse=False)):
            if name in _BIASES:
                return tensor
    return None
