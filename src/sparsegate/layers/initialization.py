"""How a layer draws its first weights."""

import math

from torch import Tensor, nn

from sparsegate.layers.config import MoEConfig


def initialize(weight: Tensor, config: MoEConfig) -> None:
    """Fill [..., out, in] weights from a normal of deviation `init_std`, or else sqrt(`init_scale` / in)."""
    std = config.init_std or math.sqrt((config.init_scale or 1.0) / weight.shape[-1])
    if config.init_cutoff is None:
        nn.init.normal_(weight, std=std)
    else:
        nn.init.trunc_normal_(weight, std=std, a=-config.init_cutoff * std, b=config.init_cutoff * std)
