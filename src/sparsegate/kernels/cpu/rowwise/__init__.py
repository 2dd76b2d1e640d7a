"""The steps of a language model that work a row at a time. Each is one pass here, and five to ten in torch."""

from sparsegate.kernels.cpu.rowwise import norm, rotary, softmax

__all__ = ["norm", "rotary", "softmax"]
