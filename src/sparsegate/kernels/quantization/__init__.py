"""Quantised weights: the table of formats, and the tensor that holds a weight in one of them."""

from sparsegate.kernels.quantization.formats import FORMATS, WIDTH_STEP, Format, format_named, writable_formats
from sparsegate.kernels.quantization.tensor import QuantizedTensor, dequantize, is_quantized, quantize, stored

__all__ = [
    "FORMATS",
    "WIDTH_STEP",
    "Format",
    "QuantizedTensor",
    "dequantize",
    "format_named",
    "is_quantized",
    "quantize",
    "stored",
    "writable_formats",
]
