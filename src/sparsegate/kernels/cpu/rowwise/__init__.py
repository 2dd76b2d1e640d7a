"""The steps of a language model that work a row at a time. Each is one pass here, and five to ten in torch."""

from sparsegate.kernels.cpu.rowwise import arithmetic, choice, norm, rotary, routing, softmax

__all__ = ["arithmetic", "choice", "norm", "rotary", "routing", "softmax"]
