"""The experts op and the pure losses: functions of tensors, with no state."""

from sparsegate.functional.losses import (
    balance_loss,
    competitive_loss,
    cv_squared,
    device_loss,
    importance_loss,
    z_loss,
)
from sparsegate.functional.products import experts, grouped_linear, linear
from sparsegate.functional.rowwise import linear_cross_entropy, rms_norm, rotary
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
    "grouped_linear",
    "has_fast_bfloat16",
    "importance_loss",
    "linear",
    "linear_cross_entropy",
    "rms_norm",
    "rotary",
    "z_loss",
]
