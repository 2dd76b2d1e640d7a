"""The experts op and the pure losses: functions of tensors, with no state."""

from sparsegate.functional.attention import attention, attention_page, packed_attention
from sparsegate.functional.losses import (
    balance_loss,
    competitive_loss,
    cv_squared,
    device_loss,
    importance_loss,
    z_loss,
)
from sparsegate.functional.matmuls import experts, grouped_linear, linear
from sparsegate.functional.rowwise import embedding, linear_cross_entropy, rms_norm, rotary, rotary_angles
from sparsegate.kernels.activations import Activation
from sparsegate.kernels.backends import choose_backend, has_fast_bfloat16
from sparsegate.kernels.quantization import QuantizedTensor, dequantize, is_quantized, quantize

__all__ = [
    "Activation",
    "QuantizedTensor",
    "attention",
    "attention_page",
    "balance_loss",
    "choose_backend",
    "competitive_loss",
    "cv_squared",
    "dequantize",
    "device_loss",
    "embedding",
    "experts",
    "grouped_linear",
    "has_fast_bfloat16",
    "importance_loss",
    "is_quantized",
    "linear",
    "linear_cross_entropy",
    "packed_attention",
    "quantize",
    "rms_norm",
    "rotary",
    "rotary_angles",
    "z_loss",
]
