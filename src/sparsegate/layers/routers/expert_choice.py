"""Each expert takes its best tokens (Zhou et al., arXiv:2202.09368)."""

import torch
from torch import Tensor

from sparsegate.layers.capacity import slots
from sparsegate.layers.config import MoEConfig
from sparsegate.layers.routers.base import LinearRouter, is_readable, normalized
from sparsegate.layers.routing import Routing, Tokens
from sparsegate.layers.totals import Totals

_THRESHOLD_RATE = 0.1


class ExpertChoiceRouter(LinearRouter):
    """Exact balance: every expert takes the `top_k` * T / E tokens that score it highest. Its routing has K = E.

    That choice looks at the whole batch. So in eval mode a causal layer sends a token to the experts whose score
    reaches `threshold`, a running mean of the score that parted the tokens it took in training from the rest.
    """

    threshold: Tensor
    updates: Tensor

    def __init__(self, config: MoEConfig) -> None:
        super().__init__(config)
        self.register_buffer("threshold", torch.empty(config.num_experts, dtype=torch.float32))
        self.register_buffer("updates", torch.empty((), dtype=torch.int64))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.threshold.fill_(1 / self.config.num_experts)
        self.updates.zero_()

    def forward(self, x: Tensor, tokens: Tokens, picks: Tensor | None = None) -> Routing:
        config = self.config
        logits = self.logits(x)
        probs = logits.softmax(-1)
        cutoffs, max_rows = self.threshold, None
        if picks is not None:
            taken = picks != config.num_experts
        elif (config.causal and not self.training) or x.shape[0] == 0:
            taken = ~(probs < self.threshold)  # true of NaN, which must not vanish
        else:
            taken, cutoffs, max_rows = self._take_best(probs.detach(), tokens.mask)
        if max_rows is None and is_readable(taken):
            max_rows = int(taken.sum())
        ids = torch.arange(config.num_experts, device=x.device).where(taken, config.num_experts)
        weights = normalized(probs * taken) if config.renormalize else probs * taken
        return Routing(ids, weights, logits, probs, observed=cutoffs if config.causal else None, max_rows=max_rows)

    def update(self, totals: Totals) -> None:
        if self.config.causal:
            # A plain mean at first, so that the initial value is forgotten in one step.
            stepped = totals.tokens > 0
            rate = (1 / (self.updates + 1)).clamp(min=_THRESHOLD_RATE) * stepped
            self.threshold += rate * (totals.observed - self.threshold)
            self.updates += stepped

    def _take_best(self, probs: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, int]:
        """Which tokens each expert takes [T, E], where its scores are cut [E], and a bound on their number."""
        config = self.config
        factor = (None if self.training else config.eval_capacity_factor) or config.capacity_factor or 1.0
        count = probs.shape[0]
        most = min(slots(count, factor, config), count)
        scores = (probs if mask is None else probs.where(mask[:, None], -1.0)).T.contiguous()
        best, best_tokens = scores.topk(most, sorted=mask is not None)
        if mask is None:
            kept = torch.ones_like(best, dtype=torch.bool)
        else:
            real = mask.sum()
            kept = (torch.arange(most, device=probs.device) < slots(real, factor, config).minimum(real)).expand_as(best)
        taken = torch.zeros_like(probs, dtype=torch.bool).scatter(0, best_tokens.T, kept.T)
        last_in, first_out = best.where(kept, 1.0).amin(-1), scores.scatter(1, best_tokens, best * ~kept).amax(-1)
        return taken, (last_in + first_out.clamp(min=0)) / 2, most * config.num_experts
