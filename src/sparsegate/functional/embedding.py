"""Looking up token embeddings."""

import torch
from torch import Tensor

from sparsegate.functional.checks import INTEGERS
from sparsegate.functional.fusion import can_fuse
from sparsegate.kernels.quantization import is_quantized, stored


def embedding(ids: Tensor, weight: Tensor) -> Tensor:
    """The rows `ids` [...] of weight [V, D]. A quantised weight gives fp32, and so does a 16-bit one on a CPU."""
    if _can_fuse(ids, weight):
        from sparsegate.kernels.cpu import quantized

        return quantized.lookup(ids, weight)
    rows = torch.nn.functional.embedding(ids, weight)
    return rows.float() if is_quantized(weight) or (weight.device.type == "cpu" and weight.itemsize == 2) else rows


def _can_fuse(ids: Tensor, weight: Tensor) -> bool:
    return (
        not (weight.requires_grad and torch.is_grad_enabled())
        and ids.dtype in INTEGERS
        and weight.dim() == 2
        and stored(weight).stride(1) == 1
        and can_fuse(ids, dtype=torch.float32)
        and can_fuse(stored(weight), dtype=torch.float32 if is_quantized(weight) else None)
    )
