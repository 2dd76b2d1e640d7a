"""Causal grouped-query attention in fp32, which never holds all the scores (FlashAttention, arXiv:2205.14135)."""

from sparsegate.kernels.cpu.attention.backward import differentiate
from sparsegate.kernels.cpu.attention.forward import attend, attend_paged

__all__ = ["attend", "attend_paged", "differentiate"]
