"""Choosing and queueing, with shapes that never depend on the data."""

import torch
from torch import Tensor

from sparsegate.functional.losses import expert_counts


def top_indices(scores: Tensor, k: int) -> Tensor:
    """The indices of the k largest scores along the last axis, largest first."""
    scores = scores.detach()
    # On a CPU, topk sorts row by row, and costs as much as several vectorised passes of max.
    if k > 2 or (k == 2 and scores.device.type != "cpu"):
        return scores.topk(k).indices
    first = scores.max(-1, keepdim=True).indices
    if k == 1:
        return first
    return torch.cat([first, scores.scatter(-1, first, -torch.inf).max(-1, keepdim=True).indices], -1)


def queue_places(queues: Tensor, num_queues: int) -> tuple[Tensor, Tensor]:
    """Line up N items, in order, in the given [N] queues. Gives each item's place from 0, and each queue's length."""
    lengths = expert_counts(queues[:, None], num_queues)
    in_order, order = queues.sort(stable=True)
    places = torch.arange(queues.shape[0], device=queues.device) - (lengths.cumsum(0) - lengths)[in_order]
    return places.scatter(0, order, places), lengths
