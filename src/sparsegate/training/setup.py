"""From settings to a model that is ready to train."""

import logging

import psutil
import torch

from sparsegate import functional
from sparsegate.layers import MoE
from sparsegate.loading import load
from sparsegate.models import Decoder, DecoderConfig, LanguageModel, Tokenizer
from sparsegate.models.running import choose_device
from sparsegate.training.settings import Settings
from sparsegate.training.step import TrainStep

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
    _check_memory(settings, _BYTES_PER_TRAINED_PARAMETER * config.total_parameters + activations)


def new_model(settings: Settings, tokenizer: Tokenizer) -> TrainStep:
    config = settings.decoder_config(tokenizer.vocab_size, settings.context)
    check_new_model_fits(settings, config)
    log.info("%s parameters, %s active for a token.", f"{config.total_parameters:,}", f"{config.active_parameters:,}")
    torch.manual_seed(settings.seed)
    return _step_for_ours(Decoder(config, tokenizer).to(choose_device(settings.device)), settings)


def pretrained_model(settings: Settings) -> TrainStep:
    assert settings.from_model is not None
    model = load(settings.from_model, torch.float32, device=settings.device)
    torch.manual_seed(settings.seed)
    assert isinstance(model, Decoder)
    return _step_for_ours(model, settings)


def _step_for_ours(model: Decoder, settings: Settings) -> TrainStep:
    layers = [module for module in model.modules() if isinstance(module, MoE)]
    if settings.freeze and not layers:
        raise ValueError(f"freeze={list(settings.freeze)} needs MoE layers, and the model has none; leave it out.")
    for layer in layers:
        for part in settings.freeze:
            layer.get_submodule(part).requires_grad_(False)
    if layers and layers[0].config.sees_later_tokens:
        log.warning(
            "This routing method sees later tokens in training, which flatters the training loss. "
            "The validation loss uses causal routing."
        )
    return _step(model, settings)


def _step(model: LanguageModel, settings: Settings, **more: object) -> TrainStep:
    precision = choose_precision(settings)
    return TrainStep(model, weight_decay=settings.weight_decay, clip_norm=settings.clip_norm, precision=precision)


def _check_memory(settings: Settings, needed: int) -> None:
    device = choose_device(settings.device)
    has = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    if needed > has:
        raise MemoryError(
            f"This run needs at least {needed / 2**30:,.1f} GiB, and the {device.type} has {has / 2**30:,.1f}; "
            "choose a smaller model, fewer experts or a smaller micro_batch_size."
        )
