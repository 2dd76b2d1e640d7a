"""From a config to an `Outline`. Every count is read off a model that is built without weights."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch

from sparsegate.analysis.sizing.outline import Attention, Cached, Held, Outline, Weight, all_precisions
from sparsegate.analysis.sizing.routing import EvenRouting
from sparsegate.checkpoints import Source
from sparsegate.checkpoints.families import UnsupportedError, family_of
from sparsegate.checkpoints.limits import check_sizes, read_config_file
from sparsegate.checkpoints.precision import Precision, is_matrix, stated_dtype
from sparsegate.kernels.quantization import FORMATS
from sparsegate.layers.validation import validate
from sparsegate.models import Decoder, DecoderConfig
from sparsegate.models.storage import CONFIG_FILE, read_description
from sparsegate.models.tensors import TensorSpec
from sparsegate.models.weights import without_weights

Model = str | PathLike[str] | Mapping[str, Any] | DecoderConfig

MAX_PARAMETERS = 10**15


def read_outline(source: Model) -> Outline:
    """Outline a hub id, a folder, a config.json, or the contents of one. What cannot be counted raises."""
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
        name = source if file else "The config"
        raise ValueError(f"{name} cannot be counted, because {str(error).rstrip('.')}.") from error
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
    stored = {name: tensor.spec for name, tensor in source.tensors().items()}
    matrices = [each for name, each in stored.items() if is_matrix(name)]
    floats = next((each.dtype for each in matrices if not each.format), torch.bfloat16)
    outline = decoder_outline(config, "sparsegate", floats)
    formats = {each.format for each in matrices if each.format}
    precision = min(formats, key=lambda each: each.block_bytes / each.block).name if formats else outline.precision
    adapters = sum(math.prod(each.shape) for name, each in stored.items() if name.endswith(("_a", "_b")))
    notes = (f"The counts leave out the {adapters:,} parameters of its LoRA adapters.",) if adapters else ()
    return replace(outline, precision=precision, notes=notes)


def _theirs(stated: Mapping[str, Any]) -> Outline:
    dtype = stated_dtype(stated)
    try:
        config = family_of(stated).read_config(stated)
    except UnsupportedError as error:
        if find_spec("transformers") is None:
            raise ValueError(f"{error}. For transformers to try, run: pip install 'sparsegate[hf]'") from None
        return _transformers_outline(stated, dtype)
    return decoder_outline(config, stated["model_type"], dtype)


def decoder_specs(config: DecoderConfig, stored: torch.dtype) -> dict[str, dict[str, TensorSpec]]:
    """The decoder's tensors by precision, as `load` holds them and `quantize` writes them."""
    with without_weights():
        tensors = Decoder(config).state_dict()
    source = {name: TensorSpec(tuple(each.shape), stored) for name, each in tensors.items() if each.is_floating_point()}
    counters = {name: TensorSpec(tuple(each.shape), each.dtype) for name, each in tensors.items() if name not in source}
    specs = {}
    for name in all_precisions():
        precision = Precision(quantize=name) if name in FORMATS else Precision(getattr(torch, name))
        with suppress(ValueError):  # none of its matrices can be quantised
            specs[name] = precision.specs(config, source) | counters
    return specs


def decoder_outline(config: DecoderConfig, architecture: str, stored: torch.dtype) -> Outline:
    """Outline a model of our decoder, whose unquantised weights are `stored` so."""
    _check_total(config.total_parameters)  # past it, a tensor's size can overflow even on the meta device
    with without_weights():
        parameters = dict(Decoder(config).named_parameters())
    specs, mixers = decoder_specs(config, stored), [layer.mixer for layer in config.layers]
    routings = {
        layer: EvenRouting(moe.num_experts, moe.experts_per_token, moe.d_model, moe.num_groups, moe.top_groups)
        for layer, moe in config.sparse_layers.items()
    }
    weights = []
    for name, (shape, *_) in specs["float32"].items():
        routed = routings[int(name.split(".")[1])] if ".experts." in name else None
        is_table = name == "embedding" and not config.tie_embeddings
        kept = 0 if name in ("embedding", "head") else _kept(name, shape, routed)
        held = {precision: _held(each[name]) for precision, each in specs.items()}
        weights.append(Weight(math.prod(shape) * (name in parameters), held, int(not is_table), kept, routed))
    return Outline(
        architecture,
        config.num_layers,
        config.max_length,
        _float_kind(stored),
        weights,
        config.vocab_size * config.d_model,
        list(routings.values()),
        [Cached(2 * mixer.num_kv_heads * mixer.head_dim, 2, mixer.window) for mixer in mixers],
        [Attention(4 * mixer.num_heads * mixer.head_dim, mixer.window) for mixer in mixers],
    )


def _transformers_outline(stated: Mapping[str, Any], stored: torch.dtype) -> Outline:
    from sparsegate.hf.meta_model import max_length_of
    from sparsegate.hf.model_summary import summarize

    model = summarize(stated)
    text, weights = model.config.get_text_config(), []
    for name, tensor, is_parameter, uses, routes, formats in model.entries:
        shape, routing = tuple(tensor.shape), routes and EvenRouting(*routes)
        wide = TensorSpec(shape, torch.float32 if tensor.is_floating_point() else tensor.dtype)
        specs = {"float32": wide, "bfloat16": TensorSpec(shape, tensor.dtype)}
        specs |= {kind: specs[_float_kind(stored)]._replace(format=format) for kind, format in formats.items()}
        kept = 0 if tensor.numel() == model.embedding_parameters else _kept(name, shape, routing)
        held = {precision: _held(spec) for precision, spec in specs.items()}
        weights.append(Weight(tensor.numel() * is_parameter, held, uses, kept, routing))
    return Outline(
        stated["model_type"],
        text.num_hidden_layers,
        max_length_of(text),
        _float_kind(stored),
        weights,
        model.embedding_parameters,
        [EvenRouting(*routes) for routes in model.exchanges],
        None if model.cache is None else [Cached(each.numel(), each.itemsize, limit) for each, limit in model.cache],
        None if model.attention is None else [Attention(*each) for each in model.attention],
        is_decoder=not model.config.is_encoder_decoder,
        in_transformers=True,
        notes=tuple(_notes({**text.to_dict(), **stated}, model.architecture)),
    )


def _notes(options: Mapping[str, Any], architecture: str) -> Iterator[str]:
    if options.get("quantization_config"):
        yield "Its checkpoint is quantised in a format of its own, so the download is smaller than these weights."
    if options.get("num_nextn_predict_layers") or options.get("num_mtp_layers"):
        yield "Its layers for predicting several tokens are left out, as transformers leaves them."
    if options.get("zero_expert_num"):
        yield "A token may choose experts that do nothing, so its active parameters and FLOPs are upper bounds."
    if options.get("vision_config") or options.get("audio_config"):
        yield f"The counts are those of all of {architecture}; the FLOPs and speeds are for text."


def _held(spec: TensorSpec) -> Held:
    return Held(spec.kind if spec.format else _float_kind(spec.dtype), spec.nbytes)


def _float_kind(dtype: torch.dtype) -> str:
    return "float32" if dtype == torch.float32 else "bfloat16"


def _kept(name: str, shape: tuple[int, ...], routing: EvenRouting | None) -> float:
    """A matmul keeps its input and its output. The experts op keeps only what lies between its two."""
    if len(shape) < 2 or name.endswith("bias"):
        return 0
    if "down" in name.rpartition(".")[2]:
        return shape[-2]
    return math.prod(shape) / routing.width * routing.share if routing else shape[-2] + shape[-1]
