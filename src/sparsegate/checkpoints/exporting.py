"""Writing our decoder as an ordinary checkpoint of transformers."""

import json
import math
from collections.abc import Iterator
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsegate import functional
from sparsegate.checkpoints import names
from sparsegate.checkpoints.families import FAMILIES, UnsupportedError, read_config, settings_of, write_config
from sparsegate.checkpoints.precision import Precision, float_dtype
from sparsegate.checkpoints.reading import Checkpoint
from sparsegate.checkpoints.tensors import Form
from sparsegate.checkpoints.writing import OnProgress, claimed, write_model
from sparsegate.kernels.quantization import shape_of
from sparsegate.layers import Balancing, MoE
from sparsegate.layers.experts import FACTORS, with_update
from sparsegate.models import Decoder, DecoderConfig

_TRAINING_ONLY = (
    *Balancing.model_fields,
    *("expert_dropout", "jitter", "init_std", "init_scale", "init_cutoff"),
    *("capacity_factor", "eval_capacity_factor", "capacity_group", "drop_order", "skip_below", "skipped_fill_slots"),
)
# `_Weights` folds these into the weights, exactly.
_FOLDED = ("routed_scale", "shared_experts", "shared_gate")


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
    with claimed(Path(out)) as folder:
        if not isinstance(model, Decoder):
            model = _load(model)
        config = choose_family(model.config)
        dtype = asked or (torch.float32 if functional.is_quantized(model.embedding) else model.embedding.dtype)
        weights = _Weights(model, config["model_type"], dtype)
        # transformers would otherwise fill in the token ids of the family's own tokenizer.
        ends = list(model.tokenizer.end_ids) if model.tokenizer else []
        config |= {"bos_token_id": None, "eos_token_id": ends or None, "pad_token_id": None}
        text = json.dumps(config | {"dtype": str(dtype).removeprefix("torch.")}, indent=2)
        write_model(folder, text, model.tokenizer, weights.forms, weights.pieces, on_progress)
    return Path(out)


def choose_family(config: DecoderConfig) -> dict[str, Any]:
    """The config.json of the first family that, read back, computes what `config` does."""
    ours, losses = _meaning(config), {}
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
    raise ValueError(
        f"No family that sparsegate exports to can express this model: the nearest, {nearest}, lacks "
        f"{', '.join(losses[nearest])}. Run it with sparsegate.load, or train one without these."
    )


def _meaning(config: DecoderConfig) -> dict[str, Any]:
    """The settings that decide the logits in eval mode."""
    idle = [f"moe.{name}" for name in (*_TRAINING_ONLY, *_FOLDED)]
    if config.moe and not config.dense_layers:
        idle.append("d_ff")
    if config.moe and config.moe.top_groups == config.moe.num_groups:
        idle += ["moe.num_groups", "moe.top_groups"]
    return {name: value for name, value in settings_of(config).items() if name not in idle}


def _load(name: str | PathLike[str]) -> Decoder:
    try:
        return Checkpoint(fspath(name)).load(Precision())
    except UnsupportedError as error:
        raise ValueError(f"{name} needs no export: it is for transformers already, and {error}.") from None


class _Weights:
    """A decoder's weights under a family's names, each made only when it is written."""

    def __init__(self, model: Decoder, model_type: str, dtype: torch.dtype) -> None:
        self._dtype, self._ours, self._scales = dtype, dict(model.state_dict()), dict[str, float]()
        for prefix, layer in model.named_modules():
            if isinstance(layer, MoE):
                self._scales[f"{prefix}.experts.down"] = layer.config.routed_scale
                if model_type == "qwen2_moe":
                    self._add_gated_shared_expert(prefix, layer.config.d_model)
        self.forms: dict[str, Form] = {}
        self._places: dict[str, tuple[str, int, int]] = {}
        for name, weight in self._ours.items():
            if name.rpartition(".")[2] not in FACTORS:
                start = 0
                for theirs, shape in names.parts(name, shape_of(weight), model.config, model_type):
                    rows = math.prod(shape[:-1]) if len(shape) > 1 else shape[0]
                    self.forms[theirs], self._places[theirs] = Form(shape, dtype), (name, start, start + rows)
                    start += rows
        self._current: tuple[str, Tensor] | None = None

    def pieces(self, theirs: str) -> Iterator[Tensor]:
        name, start, end = self._places[theirs]
        if self._current is None or self._current[0] != name:
            self._current = name, self._rows(name)
        yield self._current[1][start:end].to(self._dtype)

    def _rows(self, name: str) -> Tensor:
        weight = self._ours[name]
        if functional.is_quantized(weight):
            weight = functional.dequantize(weight)
        if f"{name}_a" in self._ours:
            weight = with_update(weight, self._ours[f"{name}_a"], self._ours[f"{name}_b"])
        if (scale := self._scales.get(name, 1)) != 1:
            weight = weight.double() * scale
        return weight.flatten(0, -2) if weight.ndim > 1 else weight

    def _add_gated_shared_expert(self, prefix: str, width: int) -> None:
        """Qwen2-MoE always has one. It may be 0 wide, and a gate of zeros halves its output."""
        self._ours.setdefault(f"{prefix}.shared.up", torch.zeros(1, 0, width))
        self._ours.setdefault(f"{prefix}.shared.down", torch.zeros(1, width, 0))
        if f"{prefix}.shared_gate" not in self._ours:
            self._ours[f"{prefix}.shared_gate"] = torch.zeros(1, width)
            self._scales[f"{prefix}.shared.down"] = 2
