"""From settings to a model that is ready to train."""

import logging
from typing import Any

import psutil
import torch

from sparsegate import functional
from sparsegate.loading import load
from sparsegate.models import Decoder, DecoderConfig, LanguageModel, Tokenizer
from sparsegate.models.running import choose_device
from sparsegate.training.fine_tuning import choose_trained_parts, reconfigured
from sparsegate.training.settings import Settings
from sparsegate.training.step import BalancerFactory, TrainStep, balance_our_layers

log = logging.getLogger(__name__)

_BYTES_PER_TRAINED_PARAMETER = 16  # the weight, its gradient and AdamW's two moments, in fp32


def choose_precision(settings: Settings) -> torch.dtype:
    """Multiply in bfloat16 where that is faster. Trained weights, routers and the optimiser stay in float32."""
    fast = settings.precision == "auto" and functional.has_fast_bfloat16(choose_device(settings.device))
    return torch.bfloat16 if fast or settings.precision == "bfloat16" else torch.float32


def check_new_model_fits(settings: Settings, config: DecoderConfig) -> None:
    """Refuse, before allocating anything, a model whose training state and saved activations exceed the memory."""
    saved_per_token = config.num_layers * (6 * config.d_model + config.d_ff)
    activations = 4 * settings.rows_per_pass * settings.context * saved_per_token
    needed = _BYTES_PER_TRAINED_PARAMETER * config.total_parameters + activations
    _check_memory(settings, needed, "choose a smaller model, fewer experts or a smaller micro_batch_size")


def new_model(settings: Settings, tokenizer: Tokenizer) -> TrainStep:
    config = settings.decoder_config(tokenizer.vocab_size, settings.context)
    check_new_model_fits(settings, config)
    log.info("%s parameters, %s active for a token.", f"{config.total_parameters:,}", f"{config.active_parameters:,}")
    torch.manual_seed(settings.seed)
    return _step_for_decoder(Decoder(config, tokenizer).to(choose_device(settings.device)), settings)


def pretrained_model(settings: Settings, *, fit_context: bool) -> tuple[TrainStep, Settings]:
    """Load the model to fine-tune. With `fit_context`, the settings come back with a context that it can read."""
    assert settings.from_model is not None
    log.info("Loading %s.", settings.from_model)
    # Small updates vanish in bfloat16, so only frozen weights may be kept in it.
    dtype = choose_precision(settings) if settings.lora else torch.float32
    model: Any = load(settings.from_model, dtype, settings.quantize, device=settings.device, prefer_transformers=True)
    if fit_context:
        settings = settings.model_copy(update={"context": min(settings.context, model.max_length)})
    torch.manual_seed(settings.seed)
    if isinstance(model, Decoder):
        step = _step_for_decoder(reconfigured(model, settings), settings)
    elif settings.context > model.max_length:
        raise ValueError(f"context={settings.context} exceeds the {model.max_length} tokens that the model reads.")
    else:
        model.prepare(settings.lora, settings.freeze)
        step = _step(model, settings, lambda _, optimizer: model.balancer(optimizer, **settings.moe))

    weights = list(step.model.parameters())
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    log.info("Training %s of %s parameters.", f"{trained:,}", f"{sum(weight.numel() for weight in weights):,}")
    frozen_bytes = sum(weight.nbytes for weight in weights if not weight.requires_grad)
    _check_memory(
        settings, _BYTES_PER_TRAINED_PARAMETER * trained + frozen_bytes, "train adapters alone, with --lora 8"
    )
    return step, settings


def _step_for_decoder(model: Decoder, settings: Settings) -> TrainStep:
    choose_trained_parts(model, settings)
    if model.config.moe and model.config.moe.sees_later_tokens:
        log.warning(
            "This routing method sees later tokens in training, which flatters the training loss. "
            "The validation loss uses causal routing."
        )
    return _step(model, settings, balance_our_layers)


def _step(model: LanguageModel, settings: Settings, balance: BalancerFactory) -> TrainStep:
    decay, clip_norm, precision = settings.weight_decay, settings.clip_norm, choose_precision(settings)
    return TrainStep(model, weight_decay=decay, clip_norm=clip_norm, precision=precision, balance=balance)


def _check_memory(settings: Settings, needed: int, way_out: str) -> None:
    device = choose_device(settings.device)
    has = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    if needed > has:
        raise MemoryError(
            f"This run needs at least {needed / 2**30:,.1f} GiB, and {device} has {has / 2**30:,.1f}; {way_out}."
        )
