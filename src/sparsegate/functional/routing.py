"""The two steps of top-k routing, each one pass where it runs on a CPU and no gradient is wanted."""

import torch
from torch import Tensor

from sparsegate.functional.fusion import can_fuse, kernels


def can_fuse_routing(x: Tensor, *others: Tensor) -> bool:
    """Whether `fused_logits` and `fused_top_k` serve these matrices."""
    return not torch.is_grad_enabled() and x.dtype == torch.float32 and x.dim() == 2 and can_fuse(x, *others)


def fused_logits(x: Tensor, weight: Tensor) -> Tensor:
    """Map fp32 [T, D] by weights [E, D], in fp32 whatever their dtype. A token's bits do not depend on T."""
    if weight.shape[1:] != x.shape[1:]:
        raise ValueError(f"x has shape {list(x.shape)} and weight {list(weight.shape)}; give [T, D] and [E, D].")
    return kernels().routing.project(x, weight)


def fused_top_k(logits: Tensor, k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """The ids [T, K] of the largest logits, best first, and their softmax: among themselves if `renormalize`."""
    if not 0 < k <= logits.shape[1]:
        raise ValueError(f"k={k} is not a count of the {logits.shape[1]} experts; choose 1 to {logits.shape[1]}.")
    return kernels().routing.choose(logits, k, renormalize)
