"""Looking up token embeddings."""

import torch
from torch import Tensor

from sparsegate.kernels.quantization import dequantize, is_quantized


def embedding(ids: Tensor, weight: Tensor) -> Tensor:
    """The rows `ids` [...] of weight [V, D]. A quantised weight gives fp32, and so does a 16-bit one on a CPU."""
    rows = torch.nn.functional.embedding(ids, weight)
    if is_quantized(weight):
        return dequantize(rows)
    return rows.float() if weight.device.type == "cpu" and weight.itemsize == 2 else rows
