"""Choosing and queueing, with shapes that never depend on the data."""

import torch
from torch import Tensor

from sparsegate.functional.losses import expert_counts
from sparsegate.functional.routing import can_fuse_routing, fused_top_k


def top_indices(scores: Tensor, k: int) -> Tensor:
    """The indices of the k largest scores along the last axis, largest first."""
    scores = scores.detach()
    # On a CPU, torch's topk sorts row by row, which costs several times as much.
    with torch.no_grad():
        if can_fuse_routing(scores):
            return fused_top_k(scores, k, renormalize=True)[0]
    return scores.topk(k).indices


def queue_places(queues: Tensor, num_queues: int) -> tuple[Tensor, Tensor]:
    """Line up N items, in order, in the given [N] queues. Gives each item's place from 0, and each queue's length."""
    lengths = expert_counts(queues[:, None], num_queues)
    in_order, order = queues.sort(stable=True)
    places = torch.arange(queues.shape[0], device=queues.device) - (lengths.cumsum(0) - lengths)[in_order]
    return places.scatter(0, order, places), lengths
