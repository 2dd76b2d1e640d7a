"""What this machine can do at best."""

import torch

from sparsegate.analysis.sizing.ceilings import bandwidth, flops
from sparsegate.kernels.cpu import isa


def describe():
    names = " / ".join(isa.for_matmul(dtype).name for dtype in (torch.float32, torch.bfloat16))
    rates = " / ".join(f"{flops(dtype) / 1e9:.0f}" for dtype in (torch.float32, torch.bfloat16))
    return (
        f"torch {torch.__version__}, {torch.get_num_threads()} threads, {names}. "
        f"Ceilings: {rates} GFLOP/s in fp32 / bf16, {bandwidth() / 1e9:.1f} GB/s."
    )
