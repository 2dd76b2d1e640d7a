"""`size`: one report of what a model will cost."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import BaseModel, ConfigDict, Field

from sparsegate.analysis.sizing.hardware import HARDWARE, LOCAL, Hardware
from sparsegate.analysis.sizing.reading import Model, all_precisions, read_outline
from sparsegate.analysis.sizing.serving import MAX_BATCH, USABLE_MEMORY, Server, Serving, spare_bytes
from sparsegate.checkpoints.precision import Precision, float_dtype
from sparsegate.kernels.quantization import WIDTH_STEP
from sparsegate.layers.validation import validate
from sparsegate.models.outline import Outline, precision_of

CONTEXT = 4096
BATCHES = (1, 4, 16, 64, 256, 1024, 4096)
UTILIZATION = 0.4
TOKENS_PER_PARAMETER = 20
STATE_BYTES = 16
"""For each parameter: itself, its gradient and AdamW's two moments, all in fp32."""

_Count = Annotated[int, Field(gt=0, le=MAX_BATCH)]
_Share = Annotated[float, Field(ge=1e-6, le=1)]
_Amount = Annotated[float, Field(ge=1e-6, le=1e24)]


class _Options(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    context: _Count | None
    batches: Annotated[list[_Count], Field(min_length=1, max_length=4096)]
    devices: _Count | None
    efficiency: _Share
    tokens: _Amount | None
    utilization: _Share | None
    gpu_hours: _Amount | None


@dataclass(frozen=True)
class Flops:
    """For one token. docs/sizing.md describes the fields."""

    weights: float
    attention: float | None
    training: float


@dataclass(frozen=True)
class Sharing:
    """Expert parallelism over so many devices. docs/sizing.md describes the fields."""

    devices: int
    weight_bytes: int
    training_state_bytes: int
    devices_reached: float
    all_to_all_bytes_per_token: float
    fits: bool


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


@dataclass(frozen=True)
class Size:
    """What a model will cost. docs/sizing.md describes the fields. What is unknown or does not apply is None."""

    architecture: str
    layers: int
    moe_layers: int
    num_experts: int | None
    top_k: float | None
    total_parameters: int
    active_parameters: int
    routed_parameters: int
    embedding_parameters: int
    precision: str
    context: int
    weight_bytes: dict[str, int | None]
    cache_bytes_per_sequence: int | None
    flops_per_token: Flops | None
    hardware: dict[str, Any]
    efficiency: float
    devices: int
    serving: Serving | None
    expert_parallel: list[Sharing]
    training_memory: TrainingMemory
    training: Budget | None
    notes: list[str]


def size(
    model: Model,
    hardware: str | Hardware = "h100",
    *,
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
    context: int | None = None,
    batches: Sequence[int] = BATCHES,
    devices: int | None = None,
    efficiency: float = 1.0,
    tokens: float | None = None,
    utilization: float | None = None,
    gpu_hours: float | None = None,
    **changes: float,
) -> Size:
    """Count a model and estimate its costs, from its config alone. One that cannot be counted raises a ValueError.

    Args:
        model: a hub id, a folder, a GGUF file, a config.json, the contents of one, or a `DecoderConfig`.
        hardware: a name in `HARDWARE`, "local" to measure this machine's processor, or a `Hardware`.
        dtype, quantize: the precision for serving, as in `load`. By default, as stored.
        context: the tokens in a sequence. By default the model's, up to 4,096.
        batches: the numbers of sequences to decode at once, over all devices.
        devices: how many share the experts. By default, the fewest that hold the model.
        efficiency: the share of the hardware's rates that serving reaches.
        tokens: to train on. By default 20 for each active parameter.
        utilization: the share of the bf16 peak that training reaches. By default 0.4.
        gpu_hours: that a training run took, to find its utilisation.
        **changes: to any field of the `Hardware`, such as `price=1.8`.
    """
    serving = {"context": context, "batches": batches, "devices": devices, "efficiency": efficiency}
    options = validate(_Options, serving | {"tokens": tokens, "utilization": utilization, "gpu_hours": gpu_hours})
    if gpu_hours and (utilization or not tokens):
        raise ValueError("gpu_hours finds the utilisation of a run; give the run's tokens too, and no utilization.")
    if isinstance(hardware, str) and hardware.lower() not in (*HARDWARE, LOCAL):
        raise ValueError(f"hardware={hardware!r} is not known; choose {', '.join(HARDWARE)} or {LOCAL}.")
    asked = Precision(float_dtype(dtype), quantize)

    outline = read_outline(model)
    precision = _precision(outline, asked)
    context = options.context or min(CONTEXT, outline.max_length or CONTEXT)
    splits = _splits(outline, options.devices)
    device = _hardware(hardware, outline, precision, changes)
    weight_bytes = {each: outline.weight_bytes(each) for each in outline.precisions}
    cache = outline.cache_bytes(precision, context)
    fitting = [count for count in splits if spare_bytes(outline, device, precision, count) >= (cache or 0)]
    devices = options.devices or (fitting[0] if fitting and device.node_devices > 1 else 1)

    flops = served = budget = None
    if outline.is_decoder:
        attention = None if outline.attention is None else outline.attention_flops(context)
        # The backward pass is two matmuls for each of the forward pass.
        training = 3 * (outline.weight_flops + outline.mean_attention_flops(context))
        flops = Flops(outline.weight_flops, attention, training)
        served = Server(outline, device, precision, context, devices, options.efficiency).report(options.batches)
        tokens = options.tokens or TOKENS_PER_PARAMETER * outline.active_parameters
        budget = _budget(training, tokens, device, options.utilization or UTILIZATION, options.gpu_hours)
    first = outline.routings[0] if outline.routings else None
    shown = [count for count in splits if count == devices or (count.bit_count() == 1 and count <= 256)]
    return Size(
        architecture=outline.architecture,
        layers=outline.layers,
        moe_layers=len(outline.routings),
        num_experts=first.experts if first else None,
        top_k=first.top_k if first else None,
        total_parameters=outline.total_parameters,
        active_parameters=outline.active_parameters,
        routed_parameters=outline.routed_parameters,
        embedding_parameters=outline.embedding_parameters,
        precision=precision,
        context=context,
        weight_bytes=dict.fromkeys(all_precisions()) | weight_bytes,
        cache_bytes_per_sequence=cache,
        flops_per_token=flops,
        hardware=device.model_dump() | {"achieved": {kind: each._asdict() for kind, each in device.achieved.items()}},
        efficiency=options.efficiency,
        devices=devices,
        serving=served,
        expert_parallel=[_sharing(outline, precision, count, count in fitting) for count in shown if first],
        training_memory=_training_memory(outline, device, context),
        training=budget,
        notes=[*outline.notes, *_notes(outline, device, context, budget)],
    )


def _precision(model: Outline, asked: Precision) -> str:
    if asked.dtype == torch.float64:
        raise ValueError("dtype float64 is not one that models are served in; choose float32, bfloat16 or float16.")
    by_dtype = {None: model.precision, torch.float32: "float32"}.get(asked.dtype, "bfloat16")
    precision = asked.quantize or by_dtype
    if precision not in model.precisions:
        what = "matrices within our reach" if model.in_transformers else "matrices"
        raise ValueError(f"The model has no {what} that are a multiple of {WIDTH_STEP} wide; size it without quantize.")
    return precision


def _splits(model: Outline, asked: int | None) -> list[int]:
    """The numbers of devices that can share every layer's experts evenly."""
    experts = math.gcd(*(routing.experts for routing in model.routings)) or 1
    if asked and experts % asked:
        what = f"does not divide the {experts} experts; use a divisor"
        raise ValueError(f"devices={asked} {what if model.routings else 'has no experts to share; leave it out'}.")
    return [count for count in range(1, experts + 1) if experts % count == 0]


def _hardware(hardware: str | Hardware, model: Outline, precision: str, changes: Mapping[str, float]) -> Hardware:
    if "tflops" in changes:
        changes = {"fp32_tflops": changes["tflops"], **changes}
    changed = validate(Hardware, HARDWARE["h100"].model_dump() | dict(changes))  # before a slow measurement
    if isinstance(hardware, Hardware):
        base = hardware
    elif hardware.lower() == LOCAL:
        from sparsegate.analysis.sizing.measuring import measure  # Numba loads only where it is used

        base = measure(_main_kinds(model, precision))
    else:
        base = HARDWARE[hardware.lower()]
    update = {name: getattr(changed, name) for name in changes}
    if rates := sorted(changes.keys() - {"price", "fp32_tflops"}):
        update["source"] = f"{base.source}, with {' and '.join(rates)} as given"
    return base.model_copy(update=update)


def _main_kinds(model: Outline, precision: str) -> list[str]:
    """The model's own precision, and any other that holds a twentieth of its active parameters."""
    shares = defaultdict[str, float](float, dict.fromkeys(model.precisions, 0.0))
    for weight in model.weights:
        shares[precision_of(weight.specs[precision])] += weight.active / model.active_parameters
    return [kind for kind, share in shares.items() if kind == precision or share >= 0.05]


def _sharing(model: Outline, precision: str, devices: int, fits: bool) -> Sharing:
    return Sharing(
        devices,
        model.weight_bytes(precision, devices),
        STATE_BYTES * (model.total_parameters - model.routed_parameters + model.routed_parameters // devices),
        model.routings[0].devices_reached(devices),
        model.exchanged_bytes(precision, devices),
        fits,
    )


def _training_memory(model: Outline, hardware: Hardware, context: int) -> TrainingMemory:
    state = STATE_BYTES * model.total_parameters
    activations = 2 * context * round(sum(weight.saved_activations * weight.uses for weight in model.weights))
    devices = math.ceil(state / (USABLE_MEMORY * hardware.memory_bytes))
    return TrainingMemory(state, activations if model.is_decoder else None, devices)


def _budget(flops: float, tokens: float, hardware: Hardware, utilization: float, gpu_hours: float | None) -> Budget:
    """The hours that `utilization` of the bf16 peak takes or, given `gpu_hours`, the utilisation that they imply."""
    at_peak = flops * tokens / hardware.peak_flops("bfloat16") / 3600
    hours = gpu_hours or at_peak / utilization
    price = None if hardware.price is None else hours * hardware.price
    return Budget(tokens, flops * tokens, at_peak / hours if gpu_hours else utilization, hours, price)


def _notes(model: Outline, hardware: Hardware, context: int, budget: Budget | None) -> Iterator[str]:
    if not model.is_decoder:
        yield "It has an encoder and a decoder. The active parameters span both, and no cost per token is given."
        return
    if model.cache is None:
        yield "Its cache does not follow from its config, so it is left out of the memory and the speeds."
    if model.attention is None:
        yield "The FLOPs of its attention do not follow from its config, so they are left out."
    if model.max_length and context > model.max_length:
        yield f"The context of {context:,} is past the model's own {model.max_length:,}."
    if model.in_transformers and hardware.achieved:
        yield "The rates are those of our decoder. This model runs in transformers, which is slower at small batches."
    if budget and budget.utilization > 1:
        yield "Those hours are too few for this hardware's bf16 peak; check the tokens, the hours and the hardware."
