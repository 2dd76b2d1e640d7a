"""From a config to an `Outline`. Every count is read off a model that is built without weights."""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch

from sparsegate.checkpoints import Source
from sparsegate.checkpoints.families import UnsupportedError, family_of
from sparsegate.checkpoints.limits import check_sizes, read_config_file
from sparsegate.checkpoints.precision import Precision, is_matrix, stated_dtype
from sparsegate.checkpoints.source import is_gguf
from sparsegate.kernels.quantization import FORMATS, writable_formats
from sparsegate.layers.validation import validate
from sparsegate.models import AttentionConfig, Decoder, DecoderConfig, DeltaNetConfig
from sparsegate.models.outline import Attention, Cached, EvenRouting, Outline, Weight, precision_of
from sparsegate.models.storage import CONFIG_FILE, read_description
from sparsegate.models.tensors import TensorSpec
from sparsegate.models.weights import check_weights, without_weights

Model = str | PathLike[str] | Mapping[str, Any] | DecoderConfig

MAX_PARAMETERS = 10**15


def all_precisions() -> list[str]:
    return ["float32", "bfloat16", *writable_formats()]


def read_outline(source: Model) -> Outline:
    """Outline a hub id, a folder, a GGUF file, a config.json, or the contents of one. What cannot be counted raises."""
    if isinstance(source, str | PathLike) and is_gguf(name := fspath(source)) and (gguf := Source(name).gguf):
        return _stored_outline(gguf.config, gguf.model_type, gguf.specs)
    if isinstance(source, DecoderConfig):
        source = source.model_dump()
    if isinstance(source, Mapping):
        file, stated = None, source
        check_sizes(stated, "The config")
    else:
        file = _config_file(fspath(source))
        stated = read_config_file(file)
    try:
        if "format_version" not in stated and not isinstance(stated.get("model_type"), str):
            raise ValueError(f"it states no model_type, as a model's {CONFIG_FILE} does")
        outline = _ours(stated, file) if "format_version" in stated else _theirs(stated)
        _check_total(outline.total_parameters)
    except ValueError as error:
        origin = source if file else "The config"
        raise ValueError(f"{origin} cannot be counted, because {str(error).rstrip('.')}.") from error
    return outline


def _config_file(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    if name.endswith(".json"):
        raise FileNotFoundError(f"{name} does not exist; give a {CONFIG_FILE}, a model's folder or a hub id.")
    source = Source(name, files=())
    if source.is_adapter:
        base = source.config.get("base_model_name_or_path")
        raise ValueError(f"{name} is an adapter, with no {CONFIG_FILE}; give its base model, {base}.")
    return source.config_file


def _check_total(parameters: int) -> None:
    if parameters > MAX_PARAMETERS:
        raise ValueError(f"its {parameters:.3g} parameters are past the limit of {MAX_PARAMETERS:g}")


def _ours(stated: Mapping[str, Any], file: Path | None) -> Outline:
    config = read_description(file, DecoderConfig) if file else validate(DecoderConfig, stated)
    if any(moe.router == "custom" for moe in config.sparse_layers.values()):
        raise ValueError("its router is a custom one, whose parameters a config does not state")
    source = Source(str(file.parent)) if file and file.name == CONFIG_FILE else None
    if not (source and source.has_weights):
        return decoder_outline(config, "sparsegate", torch.float32)
    # Our config does not state a precision, but the header of the weights does.
    return _stored_outline(config, "sparsegate", {name: tensor.spec for name, tensor in source.tensors().items()})


def _stored_outline(config: DecoderConfig, architecture: str, stored: Mapping[str, TensorSpec]) -> Outline:
    base = {name: each for name, each in stored.items() if not name.endswith(("_a", "_b"))}
    matrices = [each for name, each in base.items() if is_matrix(name)]
    floats = next((each.dtype for each in matrices if not each.format), torch.bfloat16)
    formats = {each.format for each in matrices if each.format}
    if all(each.pack for each in formats):
        outline = decoder_outline(config, architecture, floats)
        precision = min(formats, key=lambda each: each.block_bytes / each.block).name if formats else outline.precision
    else:  # a GGUF file mixes formats by no rule of ours, so it is a precision of its own, named for the commonest
        counts = Counter[str]()
        for each in matrices:
            counts[each.kind] += math.prod(each.shape) if each.format else 0
        precision = counts.most_common(1)[0][0]
        outline = decoder_outline(config, architecture, floats, {precision: base})
    adapters = sum(math.prod(stored[name].shape) for name in stored.keys() - base.keys())
    notes = (f"The counts leave out the {adapters:,} parameters of its LoRA adapters.",) if adapters else ()
    return replace(outline, precision=precision, notes=notes)


def _theirs(stated: Mapping[str, Any]) -> Outline:
    try:
        config = family_of(stated).read_config(stated)
    except UnsupportedError as error:
        if find_spec("transformers") is None:
            raise ValueError(f"{error}. For transformers to try, run: pip install 'sparsegate[hf]'") from None
        from sparsegate.hf.outline import transformers_outline

        return transformers_outline(stated)
    return decoder_outline(config, stated["model_type"], stated_dtype(stated))


def decoder_outline(
    config: DecoderConfig,
    architecture: str,
    stored: torch.dtype,
    mixed: Mapping[str, Mapping[str, TensorSpec]] | None = None,
) -> Outline:
    """Outline a model of our decoder, whose unquantised weights are `stored` so. `mixed` has one more precision."""
    _check_total(config.total_parameters)  # past it, a tensor's size can overflow even on the meta device
    with without_weights():
        model = Decoder(config)
    by_precision = {}  # as `load` holds them and `quantize` writes them
    for name, own in (mixed or {}).items():
        check_weights(model, {weight: spec.meta() for weight, spec in own.items()}, "its file of weights")
        by_precision[name] = Precision().specs(config, own)
    tensors = model.state_dict(keep_vars=True)
    source = {
        name: TensorSpec(tuple(each.shape), stored if each.is_floating_point() else each.dtype)
        for name, each in tensors.items()
    }
    for name in all_precisions():
        precision = Precision(quantize=name) if name in FORMATS else Precision(getattr(torch, name))
        with suppress(ValueError):  # none of its matrices can be quantised
            by_precision[name] = precision.specs(config, source)
    routings = {
        layer: EvenRouting(moe.num_experts, moe.experts_per_token, moe.d_model, moe.num_groups, moe.top_groups)
        for layer, moe in config.sparse_layers.items()
    }
    head, weights = "embedding" if config.tie_embeddings else "head", []
    for name, tensor in tensors.items():
        specs = {precision: each[name] for precision, each in by_precision.items()}
        parameters = tensor.numel() if isinstance(tensor, torch.nn.Parameter) else 0
        uses = int(name != "embedding" or config.tie_embeddings)
        routing = routings[int(name.split(".")[1])] if ".experts." in name else None
        weights.append(Weight(name, specs, parameters, uses, routing, name == head))
    cache, attention = zip(*(_mixer_costs(layer.mixer) for layer in config.layers), strict=True)
    return Outline(
        architecture,
        config.num_layers,
        config.max_length,
        precision_of(source["embedding"]),
        weights,
        config.vocab_size * config.d_model,
        list(routings.values()),
        list(cache),
        list(attention),
    )


def _mixer_costs(mixer: AttentionConfig | DeltaNetConfig) -> tuple[Cached, Attention]:
    """A recurrent state costs what a window of one token would."""
    if isinstance(mixer, DeltaNetConfig):
        matrices = mixer.key_dim * mixer.value_width
        return Cached(matrices + (mixer.conv_taps - 1) * mixer.conv_channels, 4, 1), Attention(7 * matrices, 1)
    flops = 4 * mixer.num_heads * mixer.head_dim
    return Cached(2 * mixer.num_kv_heads * mixer.head_dim, 2, mixer.window), Attention(flops, mixer.window)
