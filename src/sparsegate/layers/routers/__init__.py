"""Routers: modules that choose experts for tokens, and weigh them."""

from collections.abc import Callable

from sparsegate.layers.config import MoEConfig
from sparsegate.layers.routers.base import LinearRouter, Router
from sparsegate.layers.routers.expert_choice import ExpertChoiceRouter
from sparsegate.layers.routers.hashing import HashRouter
from sparsegate.layers.routers.noisy import HierarchicalRouter, NoisyRouter
from sparsegate.layers.routers.sinkhorn import SinkhornRouter
from sparsegate.layers.routers.token_choice import TokenChoiceRouter

RouterFactory = Callable[[MoEConfig], Router]

ROUTERS: dict[str, RouterFactory] = {
    "token-choice": TokenChoiceRouter,
    "sinkhorn": SinkhornRouter,
    "noisy": NoisyRouter,
    "hierarchical": HierarchicalRouter,
    "expert-choice": ExpertChoiceRouter,
    "hash": HashRouter,
}

__all__ = ["ROUTERS", "LinearRouter", "Router", "RouterFactory", "TokenChoiceRouter"]
