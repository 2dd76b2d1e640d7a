"""The experts op and the pure losses: functions of tensors, with no state."""

from sparsegate.functional.products import experts, linear, linear_cross_entropy
from sparsegate.kernels.activations import Activation
from sparsegate.kernels.backends import choose_backend, has_fast_bfloat16

__all__ = [
    "Activation",
    "choose_backend",
    "experts",
    "has_fast_bfloat16",
    "linear",
    "linear_cross_entropy",
]
