"""Writing our decoder as an ordinary checkpoint of transformers."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsegate import functional
from sparsegate.checkpoints import names
from sparsegate.checkpoints.families import FAMILIES, UnsupportedError, read_config, revised, settings_of, write_config
from sparsegate.checkpoints.precision import float_dtype
from sparsegate.checkpoints.reading import Checkpoint
from sparsegate.checkpoints.source import Source
from sparsegate.kernels.quantization import shape_of
from sparsegate.layers import Balancing
from sparsegate.layers.experts import FACTORS, with_update
from sparsegate.models import Decoder, DecoderConfig, Tokenizer
from sparsegate.models.lazy_checkpoint import LazyCheckpoint
from sparsegate.models.storage import output_folder
from sparsegate.models.tensors import LazyTensor, OnProgress, TensorSpec

_TRAINING_ONLY = (
    *Balancing.model_fields,
    *("expert_dropout", "jitter", "init_std", "init_scale", "init_cutoff"),
    *("capacity_factor", "eval_capacity_factor", "capacity_group", "drop_order", "skip_below", "skipped_fill_slots"),
)
# `_Weights` folds these into the weights, exactly.
_FOLDED = ("routed_scale", "shared_experts", "shared_gate")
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
        model: a decoder, or its folder or hub id.
        out: a new or empty folder.
        dtype: by default the model's, or float32 for a quantised one.
    """
    asked = float_dtype(dtype)
    with output_folder(Path(out)) as folder:
        if isinstance(model, Decoder):
            result = to_transformers(model.config, model.lazy_weights(), model.tokenizer, asked)
        else:
            try:
                checkpoint = Checkpoint(Source(fspath(model)))
                weights = checkpoint.weights()
                result = to_transformers(checkpoint.config, weights, checkpoint.tokenizer, asked)
            except UnsupportedError as error:
                raise ValueError(f"{model} needs no export: it is for transformers already, and {error}.") from None
        result.write(folder, on_progress)
    return Path(out)


def to_transformers(
    config: DecoderConfig,
    weights: Mapping[str, LazyTensor],
    tokenizer: Tokenizer | None,
    dtype: torch.dtype | None = None,
) -> LazyCheckpoint:
    """A decoder as a checkpoint of the first family that can express it, or else a `NoFamilyError`."""
    stated, stored = choose_family(config), weights["embedding"].spec.dtype
    dtype = dtype or (stored if stored.is_floating_point else torch.float32)
    # transformers would otherwise fill in the token ids of the family's own tokenizer.
    ends = list(tokenizer.end_ids) if tokenizer else []
    start = tokenizer.backend.token_to_id(tokenizer.special_tokens.get("bos_token", "")) if tokenizer else None
    stated = {"bos_token_id": start, "eos_token_id": ends or None, "pad_token_id": None} | stated
    stated |= dict.fromkeys(stated.keys() & {"dtype", "torch_dtype"} or {"dtype"}, str(dtype).removeprefix("torch."))
    return LazyCheckpoint(stated, _Weights(config, weights, stated["model_type"], dtype).theirs, tokenizer)


def choose_family(config: DecoderConfig) -> dict[str, Any]:
    """The config.json of the model's base, or else of the first family, that computes what `config` does."""
    ours, losses = _meaning(config), {}
    if base := config.transformers_config:
        with suppress(UnsupportedError, KeyError):
            if _meaning(read_config(theirs := revised(base, config))) == ours:
                return theirs
    for model_type, family in FAMILIES.items():
        if family.is_sparse == bool(config.moe):
            theirs = write_config(config, model_type)
            try:
                kept = _meaning(read_config(theirs))
            except UnsupportedError:
                continue
            losses[model_type] = [f"{name}={value!r}" for name, value in ours.items() if kept.get(name) != value]
            if model_type == "llama" and config.d_model % config.num_heads:
                losses[model_type].append(f"heads that do not divide d_model={config.d_model}")
            if not losses[model_type]:
                return theirs
    nearest = min(losses, key=lambda model_type: len(losses[model_type]))
    raise NoFamilyError(nearest, ", ".join(losses[nearest]))


def _meaning(config: DecoderConfig) -> dict[str, Any]:
    """The settings that decide the logits in eval mode."""
    idle = [f"moe.{name}" for name in (*_TRAINING_ONLY, *_FOLDED)]
    if config.moe and not config.dense_layers:
        idle.append("d_ff")
    if config.moe and config.moe.top_groups == config.moe.num_groups:
        idle += ["moe.num_groups", "moe.top_groups"]
    if config.moe and config.moe.router in _PLAIN_IN_EVAL:
        idle.append("moe.router")
    return {name: value for name, value in settings_of(config).items() if name not in idle}


class _Weights:
    """A decoder's weights under a family's names, each made only when it is written."""

    def __init__(
        self, config: DecoderConfig, ours: Mapping[str, LazyTensor], model_type: str, dtype: torch.dtype
    ) -> None:
        self._dtype, self._ours, self._scales = dtype, dict(ours), dict[str, float]()
        for layer in range(config.num_layers):
            if moe := config.sparse_block(layer):
                self._scales[f"blocks.{layer}.feed_forward.experts.down"] = moe.routed_scale
                if model_type == "qwen2_moe":
                    self._add_gated_shared_expert(f"blocks.{layer}.feed_forward", config.d_model)
        self.theirs: dict[str, LazyTensor] = {}
        for name, weight in self._ours.items():
            if name.rpartition(".")[2] not in _UNWRITTEN:
                start, whole = 0, shape_of(weight.spec.meta())
                for theirs, shape in names.parts(name, whole, config, model_type):
                    end = start + (math.prod(shape[:-1]) if len(shape) > 1 else shape[0])
                    self.theirs[theirs] = LazyTensor(TensorSpec(shape, dtype), partial(self._pieces, name, start, end))
                    start = end
        self._current: tuple[str, Tensor] | None = None

    def _pieces(self, name: str, start: int, end: int) -> Iterator[Tensor]:
        if self._current is None or self._current[0] != name:
            self._current = name, self._rows(name)
        rows = self._current[1][start:end]
        piece = rows.to(self._dtype)
        if self._dtype == torch.float16 and piece.isinf().any():
            raise ValueError(f"{name} reaches {rows.abs().max():.3g}, which float16 cannot hold; choose bfloat16.")
        yield piece

    def _rows(self, name: str) -> Tensor:
        weight = self._ours[name].read()
        if functional.is_quantized(weight):
            weight = functional.dequantize(weight)
        if f"{name}_a" in self._ours:
            weight = with_update(weight, self._ours[f"{name}_a"].read(), self._ours[f"{name}_b"].read())
        if (scale := self._scales.get(name, 1)) != 1:
            weight = weight.double() * scale
        return weight.flatten(0, -2) if weight.ndim > 1 else weight

    def _add_gated_shared_expert(self, prefix: str, width: int) -> None:
        """Qwen2-MoE always has one. It may be 0 wide, and a gate of zeros halves its output."""
        self._ours.setdefault(f"{prefix}.shared.up", LazyTensor.of(torch.zeros(1, 0, width)))
        self._ours.setdefault(f"{prefix}.shared.down", LazyTensor.of(torch.zeros(1, width, 0)))
        if f"{prefix}.shared_gate" not in self._ours:
            self._ours[f"{prefix}.shared_gate"] = LazyTensor.of(torch.zeros(1, width))
            self._scales[f"{prefix}.shared.down"] = 2
