"""What a router is told about its tokens, and what it answers."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from sparsegate.functional.losses import token_mask, widen
from sparsegate.functional.routing import can_fuse_routing, fused_top_k


class Tokens(NamedTuple):
    """The layout of T = `sequences` * `length` flattened tokens."""

    sequences: int
    length: int
    mask: Tensor | None = None
    """Boolean [T], True for real tokens."""
    ids: Tensor | None = None
    """[T] vocabulary ids."""

    @classmethod
    def of(cls, shape: tuple[int, ...], mask: Tensor | None = None, ids: Tensor | None = None) -> Self:
        """Describe tokens of shape [..., L], given a mask and ids of that shape. The last axis is the sequence."""
        if ids is not None and ids.shape != shape:
            raise ValueError(f"token_ids has shape {list(ids.shape)}; pass one id per token, of shape {list(shape)}.")
        return cls(
            math.prod(shape[:-1]),
            shape[-1] if shape else 1,
            None if mask is None else token_mask(mask, shape).flatten(),
            None if ids is None else ids.flatten(),
        )


class Routing(NamedTuple):
    """Where T tokens go. A router must give the first two fields; the others feed losses and metrics."""

    expert_ids: Tensor
    """[T, K] integers. The id E means "no expert"."""
    weights: Tensor
    """[T, K] float32."""
    logits: Tensor | None = None
    """[T, E], without noise or bias. The hierarchical router gives its groups', and the chosen groups' experts'."""
    probs: Tensor | None = None
    """[T, E], with rows that sum to 1. None stands for the softmax of the logits."""
    smooth_load: Tensor | None = None
    """[E], a differentiable estimate of each expert's load, for the load loss."""
    loss: Tensor | None = None
    """A scalar loss of the router's own, coefficient included."""
    observed: Tensor | None = None
    """[E] values whose mean over an optimiser step the router wants back in `Router.update`."""
    max_rows: int | None = None
    """A bound, tighter than T * K, on the choices that name an expert."""
    picks: Tensor | None = None
    """[T, K], the ids before skips and drops. The layer sets it where they can differ from `expert_ids`."""
    dropped: Tensor | None = None
    """How many picks found their expert full. The layer sets it."""

    def probabilities(self) -> Tensor:
        """[T, E] router probabilities."""
        return widen(self.require("logits")).softmax(-1) if self.probs is None else self.probs

    def require(self, field: str) -> Tensor:
        """An optional field, for a setting that cannot do without it."""
        value = getattr(self, field)
        if value is None:
            raise ValueError(
                f"The layer's settings need Routing.{field}, which its router did not give; "
                "return it from the router, or switch off the loss or drop order that reads it."
            )
        return value


def top_indices(scores: Tensor, k: int) -> Tensor:
    """The indices of the k largest scores along the last axis, largest first."""
    scores = scores.detach()
    # On a CPU, torch's topk sorts row by row, which costs several times as much.
    with torch.no_grad():
        if can_fuse_routing(scores):
            return fused_top_k(scores, k, renormalize=True)[0]
    return scores.topk(k).indices
