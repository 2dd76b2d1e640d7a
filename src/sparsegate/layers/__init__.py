"""The MoE layer, its routers and presets, and what training it takes."""

from sparsegate.layers.balancer import Balanced, Balancer
from sparsegate.layers.config import Balancing, MoEConfig
from sparsegate.layers.experts import Experts
from sparsegate.layers.ledger import Ledger
from sparsegate.layers.moe import MoE
from sparsegate.layers.presets import PRESETS
from sparsegate.layers.replay import Routes, record_routes, replay_routes
from sparsegate.layers.routers import LinearRouter, Router, TokenChoiceRouter
from sparsegate.layers.routing import Routing, Tokens
from sparsegate.layers.tape import LayerRoutes, Tape
from sparsegate.layers.totals import Totals

__all__ = [
    "PRESETS",
    "Balanced",
    "Balancer",
    "Balancing",
    "Experts",
    "LayerRoutes",
    "Ledger",
    "LinearRouter",
    "MoE",
    "MoEConfig",
    "Router",
    "Routes",
    "Routing",
    "Tape",
    "TokenChoiceRouter",
    "Tokens",
    "Totals",
    "record_routes",
    "replay_routes",
]
