"""The memory, the hours and the price of training."""

import math
from dataclasses import dataclass

from sparsegate.analysis.sizing.hardware import Hardware
from sparsegate.analysis.sizing.serving import USABLE_MEMORY
from sparsegate.models.outline import Outline

STATE_BYTES = 16
"""For each parameter: itself, its gradient and AdamW's two moments, all in fp32."""


@dataclass(frozen=True)
class TrainingMemory:
    """docs/sizing.md describes the fields."""

    state_bytes: int
    activation_bytes_per_sequence: int | None
    least_devices: int


@dataclass(frozen=True)
class Budget:
    """docs/sizing.md describes the fields."""

    tokens: float
    flops: float
    utilization: float
    gpu_hours: float
    price: float | None


def training_memory(model: Outline, hardware: Hardware, context: int) -> TrainingMemory:
    state = STATE_BYTES * model.total_parameters
    activations = 2 * context * round(sum(weight.saved_activations * weight.uses for weight in model.weights))
    devices = math.ceil(state / (USABLE_MEMORY * hardware.memory_bytes))
    return TrainingMemory(state, activations if model.is_decoder else None, devices)


def state_bytes_per_device(model: Outline, devices: int) -> int:
    """Where only the routed experts are shared out."""
    return STATE_BYTES * (model.total_parameters - model.routed_parameters + model.routed_parameters // devices)


def training_flops(model: Outline, context: int) -> float:
    """For a token. The backward pass is two matmuls for each of the forward pass."""
    return 3 * (model.weight_flops + model.mean_attention_flops(context))


def budget(flops: float, tokens: float, hardware: Hardware, utilization: float, gpu_hours: float | None) -> Budget:
    """The hours that `utilization` of the bf16 peak takes or, given `gpu_hours`, the utilisation that they imply."""
    at_peak = flops * tokens / hardware.peak_flops("bfloat16") / 3600
    hours = gpu_hours or at_peak / utilization
    price = None if hardware.price is None else hours * hardware.price
    return Budget(tokens, flops * tokens, at_peak / hours if gpu_hours else utilization, hours, price)
