"""The limits between a router's picks and the experts: random skips and capacity. They suit any token-choice router."""

import torch
from torch import Tensor

from sparsegate.functional.losses import expert_counts
from sparsegate.layers.config import MoEConfig
from sparsegate.layers.routing import Routing


def slots[Count: (int, Tensor)](tokens: Count, factor: float, config: MoEConfig) -> Count:
    """An expert's capacity, ceil(factor * K * T / E). Integers keep 1.1 * 10 from rounding up to 12."""
    millionths = max(round(factor * 1_000_000), 1)
    return -(tokens * (-millionths * config.top_k) // (config.num_experts * 1_000_000))


def admit(routing: Routing, mask: Tensor | None, config: MoEConfig, training: bool) -> Routing:
    """Turn the picks that are skipped or find their expert full into "no expert". Weights are not renormalised."""
    picks, no_expert = routing.expert_ids, config.num_experts
    factor = config.capacity_factor if training else None if config.causal else config.eval_capacity_factor
    ids = picks
    if training and config.skip_below is not None:
        ids = ids.masked_fill(_skipped(routing.weights.detach(), config.skip_below), no_expert)
    if factor is None:
        return routing if ids is picks else routing._replace(expert_ids=ids, picks=picks)
    overflow = _overflow(picks if config.skipped_fill_slots else ids, routing, mask, factor, config) & (
        ids != no_expert
    )
    return routing._replace(expert_ids=ids.masked_fill(overflow, no_expert), picks=picks, dropped=overflow.sum())


def _skipped(weights: Tensor, threshold: float) -> Tensor:
    """The first choice stays, and each other with probability min(1, its share of the weight / threshold)."""
    draws = torch.rand_like(weights)
    draws[:, 0] = 0.0
    return weights < draws * threshold * weights.sum(-1, keepdim=True)


def _overflow(ids: Tensor, routing: Routing, mask: Tensor | None, factor: float, config: MoEConfig) -> Tensor:
    """[T, K], True for the choices that queue past their expert's last slot. Each group has queues of its own."""
    count, top_k = ids.shape
    size = config.capacity_group or max(count, 1)
    real = ids.new_ones(count) if mask is None else mask.long()
    group = (real.cumsum(0) - 1).clamp(min=0)[:, None] // size
    capacity = slots((real.sum() - group * size).clamp(max=size), factor, config)
    queues = group * (config.num_experts + 1) + ids
    num_queues = (count // size + 1) * (config.num_experts + 1)

    def rank_by_rank(queues: Tensor) -> Tensor:
        return _queue_places(queues.T.flatten(), num_queues).view(top_k, count).T

    if config.drop_order == "position":
        places = _queue_places(queues.flatten(), num_queues).view(count, top_k)
    elif config.drop_order == "rank":
        places = rank_by_rank(queues)
    else:
        order = routing.probabilities().detach().amax(-1).argsort(descending=True, stable=True)
        places = torch.empty_like(queues).index_copy(0, order, rank_by_rank(queues[order]))
    return places >= capacity


def _queue_places(queues: Tensor, num_queues: int) -> Tensor:
    """Line up N items, in order, in the given [N] queues. Gives each item's place from 0."""
    lengths = expert_counts(queues[:, None], num_queues)
    in_order, order = queues.sort(stable=True)
    places = torch.arange(queues.shape[0], device=queues.device) - (lengths.cumsum(0) - lengths)[in_order]
    return places.scatter(0, order, places)
