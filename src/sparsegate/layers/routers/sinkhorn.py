"""Token choice, rebalanced over the batch: S-BASE of Clark et al. (arXiv:2202.01169)."""

import torch
from torch import Tensor

from sparsegate.layers.routers.base import is_readable
from sparsegate.layers.routers.token_choice import TokenChoiceRouter
from sparsegate.layers.routing import Tokens

_TOLERANCE = 0.01  # on the L1 distance of the experts' shares from uniform
_MAX_ITERATIONS = 30


class SinkhornRouter(TokenChoiceRouter):
    """In training, chooses by the balanced transport plan of the logits. Weights stay the router's own scores."""

    def select(self, logits: Tensor, tokens: Tokens) -> Tensor:
        if self.training and logits.shape[0]:
            logits = logits + sinkhorn_offsets(logits, tokens.mask)
        return super().select(logits, tokens)

    def _selects_the_best(self) -> bool:
        return getattr(self.select, "__func__", None) is SinkhornRouter.select


def sinkhorn_offsets(logits: Tensor, mask: Tensor | None = None) -> Tensor:
    """[E] offsets under which softmax(logits + offsets) gives every expert the same total over the real tokens."""
    uniform = 1 / logits.shape[1]
    real = torch.ones_like(logits[:, 0]) if mask is None else mask.to(logits.dtype)
    mass = real / real.sum().clamp(min=1)

    # Scaling exp(logits) takes two matrix-vector products a round, where log space takes two logsumexps. With a 1 in
    # every row and column, and a floor under the rest, the scales stay within float32.
    shifted = logits - logits.amax(1, keepdim=True)
    if mask is not None:
        shifted = shifted.where(mask[:, None], torch.finfo(logits.dtype).min)
    peaks = shifted.amax(0)
    kernel = (shifted - peaks).clamp(min=-40).exp()

    scales = torch.ones_like(peaks)
    for _ in range(_MAX_ITERATIONS):
        shares = scales * ((mass / (kernel @ scales)) @ kernel)
        converged = (shares - uniform).abs().sum() < _TOLERANCE
        if is_readable(converged) and converged:
            break  # only saves time: converged scales stay put
        scales = scales.where(converged | (shares == 0), scales * uniform / shares)
    return scales.log() - peaks
