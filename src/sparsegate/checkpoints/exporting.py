"""Writing our decoder as an ordinary checkpoint of transformers."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsegate import functional
from sparsegate.checkpoints.adapters import open_checkpoint
from sparsegate.checkpoints.families import FAMILIES, Family, SparseFamily, UnsupportedError, family_of
from sparsegate.checkpoints.families.base import Weights, settings_of
from sparsegate.checkpoints.precision import Precision, float_dtype, with_dtype
from sparsegate.checkpoints.source import Source
from sparsegate.functional.row_parts import by_whole_name, joined_shape
from sparsegate.layers import Balancing
from sparsegate.layers.experts import FACTORS, with_update
from sparsegate.models import Decoder, DecoderConfig, Tokenizer
from sparsegate.models.lazy_checkpoint import LazyCheckpoint
from sparsegate.models.storage import output_folder
from sparsegate.models.tensors import LazyTensor, OnProgress, TensorSpec

log = logging.getLogger(__name__)

_TRAINING_ONLY = (
    *Balancing.model_fields,
    *("expert_dropout", "jitter", "init_std", "init_scale", "init_cutoff"),
    *("capacity_factor", "eval_capacity_factor", "capacity_group", "drop_order", "skip_below", "skipped_fill_slots"),
)
# These are folded into the weights, exactly.
_FOLDED = ("routed_scale", "shared_experts", "shared_gate")
_NO_EFFECT = ("format_version", "max_length", "transformers_config")
# In eval mode these add no noise and balance nothing, and so choose as the plain router does.
_PLAIN_IN_EVAL = ("noisy", "sinkhorn")
_UNWRITTEN = (*FACTORS, "noise_weight")


class NoFamilyError(ValueError):
    """No family of transformers can express a model. `lacking` names what the nearest one lacks."""

    def __init__(self, nearest: str, lacking: str) -> None:
        super().__init__(
            f"No family that sparsegate exports to can express this model: the nearest, {nearest}, lacks "
            f"{lacking}. Run it with sparsegate.load, or train one without these."
        )
        self.lacking = lacking


def export(
    model: Decoder | str | PathLike[str],
    out: str | PathLike[str],
    dtype: torch.dtype | str | None = None,
    *,
    on_progress: OnProgress = lambda done, total: None,
) -> Path:
    """Write a model as a checkpoint that transformers loads with the same logits, or say why no family can hold it.

    Args:
        model: a decoder, or its folder or hub id. An adapter is merged into its base.
        out: a new or empty folder.
        dtype: by default the model's, or float32 for a quantised one.
    """
    asked = float_dtype(dtype)
    with output_folder(Path(out)) as folder:
        if isinstance(model, Decoder):
            result = to_transformers(model.config, model.lazy_weights(), model.tokenizer, asked)
        else:
            try:
                checkpoint = open_checkpoint(source := Source(fspath(model)))
                # An adapter's sum is rounded to the dtype of the weights that it is added into.
                weights = checkpoint.weights(Precision(torch.float32) if source.is_adapter and asked else None)
                result = to_transformers(
                    checkpoint.config, weights, checkpoint.tokenizer, asked, base=checkpoint.source
                )
            except UnsupportedError as error:
                raise ValueError(f"{model} needs no export: it is for transformers already, and {error}.") from None
        result.write(folder, on_progress)
    return Path(out)


def to_transformers(
    config: DecoderConfig,
    weights: Mapping[str, LazyTensor],
    tokenizer: Tokenizer | None,
    dtype: torch.dtype | None = None,
    *,
    base: Source | None = None,
) -> LazyCheckpoint:
    """A decoder as a checkpoint of the family that `choose_family` finds, or else a `NoFamilyError`.

    Args:
        base: what it was read from. The tensors there that text does not use, such as a vision tower's, are kept.
    """
    stated, dtype = choose_family(config), dtype or weights["embedding"].spec.dtype
    # transformers would otherwise fill in the token ids of the family's own tokenizer.
    ends = list(tokenizer.end_ids) if tokenizer else []
    start = tokenizer.backend.token_to_id(tokenizer.special_tokens.get("bos_token", "")) if tokenizer else None
    stated = {"bos_token_id": start, "eos_token_id": ends or None, "pad_token_id": None} | stated
    stated.pop("auto_map", None)  # it names code that is not written, and that the decoder did not follow
    family = family_of(stated)
    plain = family.export_weights(_plain_weights(weights, config), config)
    stored = base.tensors() if base and family.unused else {}
    unused = {name: tensor for name, tensor in stored.items() if name.startswith(family.unused)}
    if "vision_config" in stated and not unused:
        log.warning("The result has only the text model. Its base's vision tower was not kept with our decoder.")
    return LazyCheckpoint(with_dtype(stated, dtype), _their_tensors(plain, config, family, dtype) | unused, tokenizer)


def choose_family(config: DecoderConfig) -> dict[str, Any]:
    """The config.json of the model's base, or else of the first family, that computes what `config` does."""
    if base := config.transformers_config:
        with suppress(UnsupportedError):
            if not _lost(config, theirs := family_of(base).revise_config(base, config)):
                return theirs
    losses = {}
    for model_type, family in FAMILIES.items():
        if isinstance(family, SparseFamily) == bool(config.moe):
            with suppress(UnsupportedError):
                losses[model_type] = _lost(config, theirs := family.write_config(config))
                if not losses[model_type]:
                    return theirs
    nearest = min(losses, key=lambda model_type: len(losses[model_type]))
    raise NoFamilyError(nearest, ", ".join(losses[nearest]))


def _lost(config: DecoderConfig, theirs: Mapping[str, Any]) -> list[str]:
    """The settings that a config.json, when it is read back, has failed to keep."""
    kept = _meaning(family_of(theirs).read_config(theirs))
    return [f"{name}={value!r:.200}" for name, value in _meaning(config).items() if kept.get(name) != value]


def _meaning(config: DecoderConfig) -> dict[str, Any]:
    """The settings that decide the logits in eval mode. One that varies is listed layer by layer."""
    settings, blocks = settings_of(config), config.sparse_layers.values()
    if blocks:
        settings["dense_layers"] = [[layer for layer in range(config.num_layers) if layer not in config.sparse_layers]]
        settings["moe.d_shared"] = [moe.d_shared * moe.shared_experts for moe in blocks]
        settings["moe.router"] = ["token-choice" if moe.router in _PLAIN_IN_EVAL else moe.router for moe in blocks]
    idle = [*_NO_EFFECT, *(f"moe.{name}" for name in (*_TRAINING_ONLY, *_FOLDED))]
    if all(moe.top_groups == moe.num_groups for moe in blocks):
        idle += ["moe.num_groups", "moe.top_groups"]
    return {
        name: values[0] if values.count(values[0]) == len(values) else values
        for name, values in settings.items()
        if name not in idle
    }


def _plain_weights(weights: Mapping[str, LazyTensor], config: DecoderConfig) -> Weights:
    """In floats, with row parts joined, and adapters and scales folded in."""

    def pieces(name: str, parts: list[LazyTensor]) -> Iterator[Tensor]:
        stored = map(LazyTensor.read, parts)
        floats = [functional.dequantize(each) if functional.is_quantized(each) else each for each in stored]
        weight = torch.cat(floats, -2) if len(floats) > 1 else floats[0]
        if f"{name}_a" in weights:
            weight = with_update(weight, weights[f"{name}_a"].read(), weights[f"{name}_b"].read())
        yield weight.float()

    plain = {}
    for name, parts in by_whole_name(weights).items():
        if len(parts) > 1 or parts[0].spec.format or f"{name}_a" in weights:
            shape = joined_shape([part.spec.shape for part in parts])
            plain[name] = LazyTensor(TensorSpec(shape, torch.float32), partial(pieces, name, parts))
        elif name.rpartition(".")[2] not in _UNWRITTEN:
            plain[name] = parts[0]
    for layer, moe in config.sparse_layers.items():
        if moe.routed_scale != 1:
            down = f"blocks.{layer}.feed_forward.experts.down"
            plain[down] = plain[down].scaled(moe.routed_scale)
    return plain


def _their_tensors(weights: Weights, config: DecoderConfig, family: Family, dtype: torch.dtype) -> Weights:
    """Cut each weight into the family's tensors. They are written in order, so each weight is read once."""
    read, theirs = lru_cache(1)(LazyTensor.read), {}

    def pieces(name: str, start: int, end: int) -> Iterator[Tensor]:
        numbers = read(weights[name]).flatten()[start:end]
        piece = numbers.to(dtype)
        if dtype == torch.float16 and piece.isinf().any():
            raise ValueError(f"{name} reaches {numbers.abs().max():.3g}, which float16 cannot hold; choose bfloat16.")
        yield piece

    for name, weight in weights.items():
        end = 0
        for part, shape in family.parts(name, weight.spec.shape, config):
            start, end = end, end + math.prod(shape)
            theirs[part] = LazyTensor(TensorSpec(shape, dtype), partial(pieces, name, start, end))
    return theirs
