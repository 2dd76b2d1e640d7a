"""Choosing what trains in a decoder of ours. `sparsegate.hf` does the same for transformers' models."""

from sparsegate import functional
from sparsegate.layers import Balancing, MoE, MoEConfig
from sparsegate.layers.experts import FACTORS, LoraExperts
from sparsegate.layers.validation import validate
from sparsegate.models import Decoder
from sparsegate.training.settings import Settings


def reconfigured(model: Decoder, settings: Settings, *, is_published: bool) -> Decoder:
    """Return the model with the run's balancing and a length that covers the run's context."""
    if settings.moe and not model.config.moe:
        raise ValueError(f"moe.{next(iter(settings.moe))} does not apply to a dense model; leave it out.")
    changes, blocks = validate(Balancing, settings.moe).model_dump(exclude_unset=True), {}
    if settings.lora or "router" in settings.freeze:
        changes["bias_rate"] = 0.0  # a frozen router's bias stays too
    for layer, moe in model.config.sparse_layers.items():
        # A published config.json says nothing of how to balance its model.
        usual = dict(Balancing.for_fine_tuning(moe.selection_bias)) if is_published else {}
        blocks[layer] = validate(MoEConfig, dict(moe) | usual | changes)
    config = model.config.with_blocks(blocks).model_copy(update={"max_length": max(model.max_length, settings.context)})
    return Decoder.of_weights(config, model.state_dict(), model.tokenizer, str(settings.from_model))


def choose_trained_parts(model: Decoder, settings: Settings, *, merged: bool = True) -> None:
    """With `merged`, new adapters are saved added into their experts, unless these are quantised."""
    layers = [module for module in model.modules() if isinstance(module, MoE)]
    if not layers and (settings.freeze or settings.lora):
        raise ValueError(
            f"{'lora' if settings.lora else 'freeze'} acts on experts, and this model is dense; leave it out."
        )
    if settings.lora:
        model.requires_grad_(False)
    elif any(map(functional.is_quantized, model.parameters())):
        raise ValueError(f"{settings.from_model} is quantised, so only adapters can train on it; add --lora 8.")
    for layer in layers:
        if settings.lora:
            _train_adapters(layer, settings.lora, merged)
        for part in settings.freeze:
            layer.get_submodule(part).requires_grad_(False)


def _train_adapters(layer: MoE, rank: int, merged: bool) -> None:
    experts = layer.experts
    if not isinstance(experts, LoraExperts):
        is_quantized = any(map(functional.is_quantized, experts.parameters()))
        layer.experts = LoraExperts(experts, rank, merged=merged and not is_quantized)
    elif experts.rank == rank:
        for name in FACTORS:
            experts.get_parameter(name).requires_grad_()
    else:
        raise ValueError(
            f"The model has adapters of rank {experts.rank}, not {rank}; go on with that rank, or start from its base."
        )
