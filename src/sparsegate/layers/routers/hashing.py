"""Routing by token id: HASH of Clark et al. (arXiv:2202.01169)."""

import torch
from torch import Tensor

from sparsegate.layers.routers.base import Router
from sparsegate.layers.routing import Routing, Tokens


class HashRouter(Router):
    """Sends a token to expert `id mod E`, and to the next K - 1 after it. It has no parameters."""

    def forward(self, x: Tensor, tokens: Tokens, picks: Tensor | None = None) -> Routing:
        config = self.config
        if picks is None:
            if tokens.ids is None:
                raise ValueError("The hash router routes by token id; call the layer as moe(x, token_ids=ids).")
            if tokens.ids.is_floating_point():
                raise TypeError(f"token_ids has dtype {tokens.ids.dtype}; pass the integer ids of the vocabulary.")
            picks = (tokens.ids[:, None].long() + torch.arange(config.top_k, device=x.device)) % config.num_experts
        return Routing(picks, x.new_full(picks.shape, 1 / config.top_k if config.renormalize else 1.0))
