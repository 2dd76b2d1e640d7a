"""How a layer draws its first weights."""

import math

import torch
from torch import Tensor, nn

from sparsegate.layers.config import MoEConfig
from sparsegate.layers.shards import is_sharded, local, own_part, sharded_dims


def initialize(weight: Tensor, config: MoEConfig, generator: torch.Generator | None = None) -> None:
    """Fill [..., out, in] weights from a normal of deviation `init_std`, or else sqrt(`init_scale` / in)."""
    std = config.init_std or math.sqrt((config.init_scale or 1.0) / weight.shape[-1])
    if config.init_cutoff is None:
        nn.init.normal_(weight, std=std, generator=generator)
    else:
        limit = config.init_cutoff * std
        nn.init.trunc_normal_(weight, std=std, a=-limit, b=limit, generator=generator)


@torch.no_grad()
def initialize_experts(stack: Tensor, config: MoEConfig) -> None:
    """Fill [E, out, in] weights. Each expert has a seed of its own, so it is the same on whichever rank holds it."""
    if stack.is_meta:
        return
    if list(sharded_dims(stack).values()) not in ([], [0]):
        initialize(stack, config)
        return
    seeds = torch.randint(1 << 32, (), device="cpu") + torch.arange(len(stack), device="cpu")
    # Shards are drawn on the CPU, where a whole model is built before it is moved.
    generator = torch.Generator("cpu" if is_sharded(stack) else stack.device)
    for matrix, seed in zip(local(stack), own_part(seeds, stack).tolist(), strict=True):
        drawn = matrix.to(generator.device)
        initialize(drawn, config, generator.manual_seed(seed))
        matrix.copy_(drawn)
