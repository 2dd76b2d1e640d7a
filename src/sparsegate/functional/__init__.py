"""The experts op and the pure losses: functions of tensors, with no state."""

from sparsegate.functional.losses import (
    balance_loss,
    competitive_loss,
    cv_squared,
    device_loss,
    importance_loss,
    z_loss,
)
from sparsegate.functional.products import experts, linear, linear_cross_entropy
from sparsegate.kernels.activations import Activation
from sparsegate.kernels.backends import choose_backend, has_fast_bfloat16

__all__ = [
    "Activation",
    "balance_loss",
    "choose_backend",
    "competitive_loss",
    "cv_squared",
    "device_loss",
    "experts",
    "has_fast_bfloat16",
    "importance_loss",
    "linear",
    "linear_cross_entropy",
    "z_loss",
]
