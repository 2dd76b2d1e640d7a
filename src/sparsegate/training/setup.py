"""From settings to a model that is ready to train, on one rank or many."""

import logging
from typing import Any

import torch
from torch import nn

from sparsegate import functional
from sparsegate.checkpoints import Checkpoint, Source
from sparsegate.checkpoints.precision import Precision
from sparsegate.layers import MoE
from sparsegate.loading import load
from sparsegate.models import Decoder, DecoderConfig, LanguageModel, Tokenizer
from sparsegate.models.memory import free_memory, gibibytes
from sparsegate.models.running import choose_device, module_of
from sparsegate.models.weights import without_weights
from sparsegate.parallel import materialize, shard
from sparsegate.parallel.world import World
from sparsegate.training.fine_tuning import choose_trained_parts, reconfigured
from sparsegate.training.layout import our_config
from sparsegate.training.settings import Settings
from sparsegate.training.step import BalancerFactory, TrainStep, balance_our_layers

log = logging.getLogger(__name__)

_BYTES_PER_TRAINED_PARAMETER = 16  # the weight, its gradient and AdamW's two moments, in fp32


def choose_precision(settings: Settings, world: World) -> torch.dtype:
    """Multiply in bfloat16 where all ranks do so faster. Trained weights, routers and the optimiser stay in float32."""
    fast = settings.precision == "auto" and functional.has_fast_bfloat16(choose_device(settings.device))
    return torch.bfloat16 if all(world.gather(fast)) or settings.precision == "bfloat16" else torch.float32


def check_new_model_fits(settings: Settings, config: DecoderConfig, expert_ranks: int) -> None:
    """Refuse, before allocating anything, a model whose training state and saved activations exceed the memory."""
    ranks, saved_per_token = World().size, config.num_layers * (6 * config.d_model + config.d_ff)
    activations = 4 * settings.rows_on_a_rank(ranks) * settings.context * saved_per_token
    layers = filter(None, map(config.sparse_block, range(config.num_layers))) if expert_ranks > 1 else ()
    experts = sum(moe.num_experts * moe.expert_parameters for moe in layers)
    held = experts // expert_ranks + (config.total_parameters - experts) // (ranks if settings.fsdp else 1)
    way_out = "choose a smaller model, fewer experts or a smaller micro_batch_size"
    _check_memory(settings, _BYTES_PER_TRAINED_PARAMETER * held + activations, way_out)


def new_model(settings: Settings, tokenizer: Tokenizer, world: World, expert_ranks: int) -> TrainStep:
    config = settings.decoder_config(tokenizer.vocab_size, settings.context)
    world.on_all(lambda: check_new_model_fits(settings, config, expert_ranks))
    log.info("%s parameters, %s active for a token.", f"{config.total_parameters:,}", f"{config.active_parameters:,}")
    with without_weights():
        model = Decoder(config, tokenizer)
    choose_trained_parts(model, settings)
    torch.manual_seed(settings.seed)
    _place(model, settings, world, expert_ranks)
    return _step(model, settings, choose_precision(settings, world), balance_our_layers)


def pretrained_model(
    settings: Settings, world: World, expert_ranks: int, *, fit_context: bool
) -> tuple[TrainStep, Settings]:
    """Load the model to fine-tune. With `fit_context`, the settings come back with a context that it can read."""
    log.info("Loading %s.", settings.from_model)
    precision = choose_precision(settings, world)
    free = world.on_all(lambda: free_memory(choose_device(settings.device)))  # before the model takes its part
    model: Any = world.on_all(lambda: _load(settings, precision, expert_ranks))
    if fit_context:
        settings = settings.model_copy(update={"context": min(settings.context, model.max_length)})
    torch.manual_seed(settings.seed)
    balance: BalancerFactory = balance_our_layers
    if isinstance(model, Decoder):
        model = reconfigured(model, settings)
        choose_trained_parts(model, settings)
    elif settings.context > model.max_length:
        raise ValueError(f"context={settings.context} exceeds the {model.max_length} tokens that the model reads.")
    else:
        model.prepare(settings.lora, settings.freeze)
        for weight in model.parameters():
            if weight.requires_grad:  # an adapter may train whole modules, and MXFP4 is widened only to bf16
                weight.data = weight.data.float()

        def balance(_: nn.Module, optimizer: torch.optim.Optimizer) -> Any:
            return model.balancer(optimizer, **settings.moe)

    weights = list(model.parameters())
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    log.info("Training %s of %s parameters.", f"{trained:,}", f"{sum(weight.numel() for weight in weights):,}")
    needed = _bytes_on_a_rank(model, expert_ranks, world.size if settings.fsdp else 1)
    world.on_all(lambda: _check_memory(settings, needed, "train adapters alone, with --lora 8", free))
    _place(model, settings, world, expert_ranks)
    return _step(model, settings, precision, balance), settings


def _load(settings: Settings, precision: torch.dtype, expert_ranks: int) -> LanguageModel:
    assert settings.from_model is not None
    if our_config(settings):  # a rank reads only its own experts
        checkpoint = Checkpoint(Source(settings.from_model))
        return checkpoint.load(Precision(quantize=settings.quantize), map_experts=expert_ranks > 1)
    # Small updates vanish in bfloat16, so only frozen weights may be kept in it.
    dtype = precision if settings.lora else torch.float32
    return load(settings.from_model, dtype, settings.quantize, device=settings.device, prefer_transformers=True)


def _place(model: LanguageModel, settings: Settings, world: World, expert_ranks: int) -> None:
    """Give this rank its part of the model. Our decoder trains in float32."""
    device, dtype = choose_device(settings.device), torch.float32 if isinstance(model, Decoder) else None
    if world.size == 1:
        materialize(module_of(model), device, dtype)
        return
    log.info("%d ranks: %d data-parallel x %d expert-parallel.", world.size, world.size // expert_ranks, expert_ranks)
    shard(module_of(model), world.mesh(device, expert_ranks), dtype=dtype, fsdp=settings.fsdp)


def _step(model: LanguageModel, settings: Settings, precision: torch.dtype, balance: BalancerFactory) -> TrainStep:
    if isinstance(model, Decoder) and model.config.moe and model.config.moe.sees_later_tokens:
        log.warning(
            "This routing method sees later tokens in training, which flatters the training loss. "
            "The validation loss uses causal routing."
        )
    decay, clip_norm = settings.weight_decay, settings.clip_norm
    return TrainStep(model, weight_decay=decay, clip_norm=clip_norm, precision=precision, balance=balance)


def _bytes_on_a_rank(model: nn.Module, expert_ranks: int, other_ranks: int) -> int:
    layers = [each for each in model.modules() if isinstance(each, MoE) and expert_ranks > 1]
    experts = {weight for layer in layers for weight in layer.experts.parameters()}

    def size(weight: nn.Parameter) -> int:
        if weight.requires_grad:
            return _BYTES_PER_TRAINED_PARAMETER * weight.numel()
        is_widened = isinstance(model, Decoder) and weight.is_floating_point()
        return 4 * weight.numel() if is_widened else weight.nbytes

    return sum(size(weight) // (expert_ranks if weight in experts else other_ranks) for weight in model.parameters())


def _check_memory(settings: Settings, needed: int, way_out: str, free: int | None = None) -> None:
    """`needed` is for one rank. The ranks of a machine share its memory, but not a GPU's."""
    device = choose_device(settings.device)
    free = free_memory(device) if free is None else free
    if device.type != "cuda":
        needed *= World().local_size
    if needed > free:
        raise MemoryError(
            f"This run needs at least {gibibytes(needed)}, and {device} has {gibibytes(free)} free; {way_out}."
        )
