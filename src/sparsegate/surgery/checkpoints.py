"""The stored model that is to be reshaped, and the form that its result takes."""

import logging
from collections.abc import Mapping
from os import PathLike, fspath

from sparsegate.checkpoints import Source
from sparsegate.checkpoints.exporting import NoFamilyError, to_transformers
from sparsegate.models import DecoderConfig, Tokenizer
from sparsegate.models.lazy_checkpoint import LazyCheckpoint, own_format
from sparsegate.models.tensors import LazyTensor

log = logging.getLogger(__name__)


def open_source(model: str | PathLike[str]) -> Source:
    """Open a model whose weights can be reshaped."""
    source = Source(fspath(model))
    if source.is_adapter:
        raise ValueError(f"{model} is an adapter; merge it into its base with PEFT, and give the result.")
    if source.config.get("quantization_config"):
        raise ValueError(f"{model} was quantised by another tool; give its original, and quantise the result.")
    return source


def float_tensors(source: Source) -> dict[str, LazyTensor]:
    """The tensors of a transformers checkpoint. One in 8 bits would mean nothing without its scales."""
    tensors = source.tensors()
    if narrow := [name for name, tensor in tensors.items() if tensor.spec.dtype.itemsize == 1]:
        raise ValueError(f"{narrow[0]} of {source.name} is not in 16, 32 or 64-bit floats; give the unquantised model.")
    return tensors


def lazy_checkpoint(
    config: DecoderConfig, weights: Mapping[str, LazyTensor], tokenizer: Tokenizer | None, *, native: bool
) -> LazyCheckpoint:
    """A decoder as a checkpoint of transformers where that loses nothing, and otherwise as a folder of ours."""
    if not native and is_quantized(weights):
        log.warning("The model is quantised, so it stays in sparsegate's format. `export` widens it for transformers.")
    elif not native:
        try:
            return to_transformers(config, weights, tokenizer)
        except NoFamilyError as error:
            log.warning("The model stays in sparsegate's format: transformers has no place for %s.", error.lacking)
    return own_format(config, weights, tokenizer)


def is_quantized(weights: Mapping[str, LazyTensor]) -> bool:
    return any(weight.spec.format for weight in weights.values())
