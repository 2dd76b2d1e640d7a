"""Each token takes its K best experts."""

import torch
from torch import Tensor

from sparsegate.functional.routing import can_fuse_routing, fused_sigmoid_top_k, fused_top_k
from sparsegate.layers.config import MoEConfig
from sparsegate.layers.routers.base import LinearRouter, normalized, softmax_weights
from sparsegate.layers.routing import Routing, Tokens, top_indices
from sparsegate.layers.totals import Totals


class TokenChoiceRouter(LinearRouter):
    """Top-k routing on softmax or sigmoid scores, optionally with a selection bias and a limit on groups.

    Override `logits` to score experts in another way, or `select` to choose among them in another way.
    """

    bias: Tensor | None

    def __init__(self, config: MoEConfig) -> None:
        super().__init__(config)
        bias = torch.zeros(config.num_experts, dtype=torch.float32) if config.selection_bias else None
        self.register_buffer("bias", bias)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, x: Tensor, tokens: Tokens, picks: Tensor | None = None) -> Routing:
        config = self.config
        logits = self.logits(x)
        if picks is None:
            if self.may_fuse and self._selects_the_best() and (fused := self._fused(logits)):
                return fused
            picks = self.select(logits.detach(), tokens)
        if config.score == "sigmoid":
            scores = logits.sigmoid()
            weights = scores.gather(-1, picks)
            return Routing(picks, normalized(weights) if config.renormalize else weights, logits, normalized(scores))
        if config.renormalize:
            return Routing(picks, softmax_weights(logits, picks, renormalize=True), logits)
        probs = logits.softmax(-1)
        return Routing(picks, probs.gather(-1, picks), logits, probs)

    def select(self, logits: Tensor, tokens: Tokens) -> Tensor:
        """[T, K] ids, best first. The bias and the groups act here only, never on the weights."""
        config = self.config
        limited = config.top_groups < config.num_groups
        if self.bias is None and not limited:
            return top_indices(logits, config.top_k)
        scores = logits.sigmoid() if config.score == "sigmoid" else logits.softmax(-1)
        if self.bias is not None:
            scores = scores + self.bias
        return top_indices(self._within_best_groups(scores) if limited else scores, config.top_k)

    def update(self, totals: Totals) -> None:
        if self.bias is not None:
            totals.move_bias(self.bias, self.config.bias_rate)

    def _fused(self, logits: Tensor) -> Routing | None:
        config, bias = self.config, self.bias
        if not can_fuse_routing(logits, *([] if bias is None else [bias])):
            return None
        k, renormalize = config.top_k, bool(config.renormalize)
        if config.score == "sigmoid":
            ids, weights, probs = fused_sigmoid_top_k(
                logits, k, renormalize, bias, config.num_groups, config.top_groups
            )
            return Routing(ids, weights, logits, probs)
        if bias is None and config.top_groups == config.num_groups:
            return Routing(*fused_top_k(logits, k, renormalize), logits)
        return None

    def _selects_the_best(self) -> bool:
        """In eval mode."""
        return getattr(self.select, "__func__", None) is TokenChoiceRouter.select

    def _within_best_groups(self, scores: Tensor) -> Tensor:
        """Rule out all but the best groups: by their top two scores under a bias, as in DeepSeek-V3, else their top."""
        grouped = scores.unflatten(-1, (self.config.num_groups, -1))
        merit, best = grouped.max(-1, keepdim=True)
        if self.bias is not None and grouped.shape[-1] > 1:
            merit = merit + grouped.scatter(-1, best, -torch.inf).amax(-1, keepdim=True)
        kept = top_indices(merit[..., 0], self.config.top_groups)[..., None]  # ties fall as in the fused choice
        # Biased scores can be negative, so only -inf rules a group out.
        return (grouped + torch.full_like(merit, -torch.inf).scatter(1, kept, 0.0)).flatten(1)
