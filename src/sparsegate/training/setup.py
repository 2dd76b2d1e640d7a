"""From settings to a model that is ready to train, on one rank or many."""

import logging
import math
from typing import Any

import torch
from torch import nn

from sparsegate import functional
from sparsegate.checkpoints import Checkpoint, Source, UnsupportedError, open_checkpoint
from sparsegate.checkpoints.families.base import require
from sparsegate.checkpoints.precision import Precision
from sparsegate.layers import MoE
from sparsegate.models import Decoder, DecoderConfig, LanguageModel, Tokenizer
from sparsegate.models.memory import free_memory, gibibytes
from sparsegate.models.running import choose_device, module_of
from sparsegate.models.weights import without_weights
from sparsegate.parallel import materialize, shard
from sparsegate.parallel.sharding import check_divides
from sparsegate.parallel.world import World
from sparsegate.training.fine_tuning import choose_trained_parts, reconfigured
from sparsegate.training.settings import Settings
from sparsegate.training.step import BalancerFactory, TrainStep, balance_our_layers

log = logging.getLogger(__name__)

_BYTES_PER_TRAINED_PARAMETER = 16  # the weight, its gradient and AdamW's two moments, in fp32


def choose_precision(settings: Settings, world: World) -> torch.dtype:
    """Run matmuls in bfloat16 if all ranks gain by it. Trained weights, routers and the optimiser stay in float32."""
    fast = settings.precision == "auto" and functional.has_fast_bfloat16(choose_device(settings.device))
    return torch.bfloat16 if all(world.gather(fast)) or settings.precision == "bfloat16" else torch.float32


def choose_expert_ranks(settings: Settings, config: DecoderConfig | None) -> int:
    """Choose over how many of the ranks a layer's experts are spread, or refuse a layout that cannot work.

    A model with no `config` runs in transformers.
    """
    asked, ranks = settings.expert_parallel, World().size
    if asked and ranks % asked:
        raise ValueError(
            f"expert_parallel={asked} does not divide the {ranks} process(es) of this run; start a multiple of "
            f"{asked}, as in: torchrun --nproc-per-node {asked} -m sparsegate train ..."
        )
    if ranks == 1:
        return 1
    if settings.fsdp and (settings.lora or config is None):
        raise ValueError("fsdp=true is for training all of a model that our decoder holds; leave it out.")
    if config is None:
        reason = f"{settings.from_model} runs in transformers, whose experts are not sharded; leave it out"
    elif not config.sparse_layers:
        reason = "a dense model has no experts; leave it out"
    elif settings.quantize:
        reason = "quantising on load takes all the experts to each rank; store the base with `sparsegate quantize`"
    else:
        counts = [moe.num_experts for moe in config.sparse_layers.values()]
        for count in counts:
            check_divides(count, asked or 1)
        return asked or math.gcd(ranks, *counts)
    if asked and asked > 1:
        raise ValueError(f"expert_parallel={asked} cannot apply, because {reason}.")
    return 1


def check_new_model(settings: Settings, config: DecoderConfig) -> int:
    """Refuse, before allocating it, a model that does not fit the ranks or the memory. Returns its expert ranks."""
    expert_ranks = choose_expert_ranks(settings, config)
    ranks, saved_per_token = World().size, config.num_layers * (6 * config.d_model + settings.d_ff)
    activations = 4 * settings.rows_on_a_rank(ranks) * settings.context * saved_per_token
    layers = config.sparse_layers.values() if expert_ranks > 1 else ()
    experts = sum(moe.num_experts * moe.expert_parameters for moe in layers)
    held = experts // expert_ranks + (config.total_parameters - experts) // (ranks if settings.fsdp else 1)
    way_out = "choose a smaller model, fewer experts or a smaller micro_batch_size"
    _check_memory(settings, _BYTES_PER_TRAINED_PARAMETER * held + activations, way_out)
    return expert_ranks


def new_model(settings: Settings, tokenizer: Tokenizer, world: World) -> TrainStep:
    config = settings.decoder_config(tokenizer.vocab_size, settings.context)
    expert_ranks = world.on_all(lambda: check_new_model(settings, config))
    log.info("%s parameters, %s active for a token.", f"{config.total_parameters:,}", f"{config.active_parameters:,}")
    with without_weights():
        model = Decoder(config, tokenizer)
    choose_trained_parts(model, settings)
    torch.manual_seed(settings.seed)
    _place(model, settings, world, expert_ranks, torch.float32)
    return _step(model, settings, choose_precision(settings, world), balance_our_layers)


def pretrained_model(
    source: Source, settings: Settings, world: World, *, fit_context: bool, in_transformers: bool
) -> tuple[TrainStep, Settings]:
    """Load the model to fine-tune: as our decoder if that holds it, unless the run began `in_transformers`.

    With `fit_context`, the settings come back with a context that the model can read.
    """
    log.info("Loading %s.", source.name)
    precision = choose_precision(settings, world)
    free = world.on_all(lambda: free_memory(choose_device(settings.device)))  # before the model takes its part
    # Small updates vanish in bfloat16, so only the frozen base of a separate adapter may be kept in it.
    dtype = precision if settings.lora and not source.is_ours else torch.float32
    model, expert_ranks = world.on_all(lambda: _load(source, settings, dtype, in_transformers))
    if fit_context:
        settings = settings.model_copy(update={"context": min(settings.context, model.max_length)})
    if settings.context > model.max_length and not source.is_ours:
        raise ValueError(f"context={settings.context} exceeds the {model.max_length} tokens that the model reads.")
    torch.manual_seed(settings.seed)
    balance: BalancerFactory = balance_our_layers
    if isinstance(model, Decoder):
        model = reconfigured(model, settings, is_published=not source.is_ours)
        choose_trained_parts(model, settings, merged=source.is_ours)
    else:
        model.prepare(settings.lora, settings.freeze)

        def balance(_: nn.Module, optimizer: torch.optim.Optimizer) -> Any:
            return model.balancer(optimizer, **settings.moe)

    weights = list(model.parameters())
    trained = [weight for weight in weights if weight.requires_grad]
    log.info("Training %s of %s parameters.", *(f"{sum(map(torch.numel, each)):,}" for each in (trained, weights)))
    widened = torch.float32 if isinstance(model, Decoder) and dtype == torch.float32 else None
    needed = _bytes_on_a_rank(model, widened, expert_ranks, world.size if settings.fsdp else 1)
    world.on_all(lambda: _check_memory(settings, needed, "train adapters alone, with --lora 8", free))
    for weight in [] if widened else trained:
        weight.data = weight.data.float()
    _place(model, settings, world, expert_ranks, widened)
    return _step(model, settings, precision, balance), settings


def _load(source: Source, settings: Settings, dtype: torch.dtype, in_transformers: bool) -> tuple[Any, int]:
    """The model, and over how many ranks its experts are to be spread."""
    if not in_transformers:
        try:
            base = open_checkpoint(source, trainable=bool(settings.lora))
            if not source.is_ours:
                _check_trains_alike(base, settings)
            expert_ranks = choose_expert_ranks(settings, base.config)
            # A rank widens only its own experts, later, unless an adapter is to be added into them.
            precision = Precision(dtype if source.is_adapter or dtype != torch.float32 else None, settings.quantize)
            return base.load(precision, map_experts=expert_ranks > 1), expert_ranks
        except UnsupportedError as error:
            log.info("%s trains in transformers, because %s.", source.name, error)
    expert_ranks = choose_expert_ranks(settings, None)
    from sparsegate import hf

    model = hf.load(source.name, dtype, settings.quantize, experts_only=settings.quantize_experts_only)
    return model.to(choose_device(settings.device)), expert_ranks


def _check_trains_alike(base: Checkpoint, settings: Settings) -> None:
    """Raise `UnsupportedError` if the decoder would train a published model otherwise than transformers does."""
    if settings.lora and not base.config.moe:
        raise UnsupportedError("it is dense, and the decoder has adapters only on experts")
    if settings.quantize and settings.quantize_experts_only:
        raise UnsupportedError("the decoder quantises more than its experts")
    stated = base.source.config.get("text_config") or base.source.config
    for option in ("attention_dropout", "router_jitter_noise"):
        require(option, stated.get(option) or 0, 0)


def _place(
    model: LanguageModel, settings: Settings, world: World, expert_ranks: int, dtype: torch.dtype | None
) -> None:
    """Give this rank its part of the model."""
    device = choose_device(settings.device)
    if world.size == 1:
        materialize(module_of(model), device, dtype)
        return
    log.info("%d ranks: %d data-parallel x %d expert-parallel.", world.size, world.size // expert_ranks, expert_ranks)
    shard(module_of(model), world.mesh(device, expert_ranks), dtype=dtype, fsdp=settings.fsdp)


def _step(model: LanguageModel, settings: Settings, precision: torch.dtype, balance: BalancerFactory) -> TrainStep:
    if isinstance(model, Decoder) and any(moe.sees_later_tokens for moe in model.config.sparse_layers.values()):
        log.warning(
            "This routing method sees later tokens in training, which flatters the training loss. "
            "The validation loss uses causal routing."
        )
    decay, clip_norm = settings.weight_decay, settings.clip_norm
    return TrainStep(model, weight_decay=decay, clip_norm=clip_norm, precision=precision, balance=balance)


def _bytes_on_a_rank(model: nn.Module, dtype: torch.dtype | None, expert_ranks: int, other_ranks: int) -> int:
    layers = [each for each in model.modules() if isinstance(each, MoE) and expert_ranks > 1]
    experts = {weight for layer in layers for weight in layer.experts.parameters()}

    def size(weight: nn.Parameter) -> int:
        if weight.requires_grad:
            return _BYTES_PER_TRAINED_PARAMETER * weight.numel()
        return dtype.itemsize * weight.numel() if dtype and not functional.is_quantized(weight) else weight.nbytes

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
