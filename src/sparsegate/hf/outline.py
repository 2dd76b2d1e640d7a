"""The `Outline` of a config.json, from building its model on the meta device and passing two tokens through it."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from operator import attrgetter
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.masking_utils import eager_mask
from transformers.models.auto import modeling_auto

from sparsegate.checkpoints.precision import stated_dtype
from sparsegate.hf.introspection import find_blocks, is_experts
from sparsegate.hf.meta_model import EXPERT_COUNTS, config_of, groups_of, max_length_of, on_meta_device, options_of
from sparsegate.hf.quantization import choose_formats
from sparsegate.kernels.quantization import writable_formats
from sparsegate.models.outline import Attention, Cached, EvenRouting, Outline, Weight
from sparsegate.models.tensors import TensorSpec
from sparsegate.torch_internals import tree_leaves

log = logging.getLogger(__name__)

_TOKENS = 2
_RECORDER = "sparsegate_summary"
_SIZES = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"),
    *("moe_intermediate_size", "num_key_value_heads", "num_experts_per_tok", *EXPERT_COUNTS),
)
_DBRX_SIZES = {"ffn_config": ("ffn_hidden_size", "moe_num_experts", "moe_top_k"), "attn_config": ("kv_n_heads",)}
_MOE_CLASS = re.compile(r"Experts?(GLU)?$|SparseM|MoE$|Moe$")
_TOKEN_AXES = {"keys": -2, "values": -2, "compressed_states": 1}
_STATES = ("conv_states", "recurrent_states", "linear_cache")
# The families outside the experts interface: the options that hold E and K, or K itself.
_OWN_CODE: dict[str, tuple[str, str | int]] = {
    "Llama4TextExperts": ("num_local_experts", "num_experts_per_tok"),
    "DbrxExperts": ("ffn_config.moe_num_experts", "ffn_config.moe_top_k"),
    "JetMoeParallelExperts": ("num_local_experts", "num_experts_per_tok"),
    "SwitchTransformersExperts": ("num_experts", 1),
    "NllbMoeExperts": ("num_experts", 2),
}


def transformers_outline(stated: Mapping[str, Any]) -> Outline:
    """Raise a ValueError, with a reason that can follow "because", if transformers' own code cannot tell."""
    config, model = _build(stated)
    text, precision = config.get_text_config(), str(stated_dtype(stated)).removeprefix("torch.")
    routings = _routings(model, text, stated)
    with on_meta_device():
        calls, cache, attention = _trace(model, routings)
    # JetMoE keeps one layer's experts in two modules.
    layers = {
        name.rpartition(".")[0]: [each] * (calls[model.get_submodule(name)] or 1) for name, each in routings.items()
    }
    return Outline(
        stated["model_type"],
        text.num_hidden_layers,
        max_length_of(text),
        precision,
        list(_weights(model, precision, routings, calls)),
        model.get_input_embeddings().weight.numel(),
        [each for passes in layers.values() for each in passes],
        cache,
        attention,
        is_decoder=not config.is_encoder_decoder,
        in_transformers=True,
        notes=tuple(_notes({**text.to_dict(), **stated}, type(model).__name__)),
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


def _build(stated: Mapping[str, Any]) -> tuple[Any, Any]:
    config = config_of(stated)
    _check_stated(config, stated)
    architecture, small = _architecture(config), deepcopy(config)
    if config.is_encoder_decoder and getattr(config, "num_experts", 0) > 1:
        small.num_experts = 1  # each is a module there, and Switch-C has 61,440
    if stated.get("tie_word_embeddings") is False:  # T5's config overrules this, until it meets the weights
        small.tie_word_embeddings = False
    if architecture.config_class is not type(config):  # the text model alone, saved with the whole one's config
        small = small.get_text_config()
    with on_meta_device():
        return config, architecture._from_config(small, dtype=torch.bfloat16).eval()


def _check_stated(config: Any, stated: Mapping[str, Any]) -> None:
    """Refuse a size that a config's class has filled in with that of some other model."""
    _check_part(config, stated, _SIZES)
    text = config.get_text_config()
    for part in (name for name, value in vars(config).items() if value is text):
        # Gemma 3's files state only what differs from their class, which is written for them.
        has_experts = any(getattr(text, name, None) for name in EXPERT_COUNTS)
        _check_part(text, stated.get(part) or stated, _SIZES if has_experts else ("hidden_size",))
    if config.model_type == "dbrx":
        for part, names in _DBRX_SIZES.items():
            _check_part(getattr(config, part), stated.get(part) or {}, names)
    for name in ("vocab_size", "hidden_size", "num_hidden_layers"):
        if not (isinstance(value := getattr(text, name, None), int) and value > 0):
            raise ValueError(f"its {name} is {value!r:.60}")


def _check_part(config: Any, stated: Mapping[str, Any], sizes: tuple[str, ...]) -> None:
    fields, aliases = type(config).__dataclass_fields__, config.attribute_map
    # LongCat counts pairs of layers.
    given = {aliases.get(name, name) for name in stated} | ({"num_hidden_layers"} if "num_layers" in stated else set())
    under_old_names = [value for name, value in stated.items() if name not in fields]
    for name in (aliases.get(name, name) for name in sizes):
        default = fields[name].default if name in fields and name not in given else None
        if isinstance(default, int) and getattr(config, name) == default and default not in under_old_names:
            raise ValueError(f"it does not state {name}")


def _architecture(config: Any) -> Any:
    """The class that the checkpoint was saved from, among those of its family that generate text."""
    tables = (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    )
    known = [table[config.model_type] for table in tables if config.model_type in table]
    if not known:
        raise ValueError(f"its model_type {config.model_type!r} is not a language model's")
    wanted = str((config.architectures or known)[0])
    for name in known:
        if name.lower() == wanted.lower():
            return getattr(transformers, name)
    raise ValueError(f"its architecture is {wanted!r:.60}, and transformers' language model of its type is {known[0]}")


def _routings(model: Any, config: Any, stated: Mapping[str, Any]) -> dict[str, EvenRouting]:
    """The routing of each module of routed experts, by its name."""
    found = {}
    for block in find_blocks(model) if any(map(is_experts, model.modules())) else ():
        options = options_of(block, config)
        top_k = options.get("top_k") or options.get("top_k_experts")
        width = block.experts.down_proj.shape[2 if block.experts.is_transposed else 1]
        found[block.name] = EvenRouting(block.experts.num_experts, top_k or 0, width, *groups_of(block, config))
    for name, module in model.named_modules():
        if own := _OWN_CODE.get(type(module).__name__):
            experts, top_k = (each if isinstance(each, int) else attrgetter(each)(config) for each in own)
            found[name] = EvenRouting(experts, top_k, config.hidden_size)
    for name, (experts, top_k, _, count, kept) in found.items():
        if not (0 < kept <= count and experts % count == 0 and 0 < top_k <= experts // count * kept):
            within = f", in {kept} of {count} groups" if count != 1 else ""
            raise ValueError(f"its tokens are to choose {top_k} of {experts} experts{within}")
        if not all(weight.numel() for weight in model.get_submodule(name).parameters()):
            raise ValueError("its experts have no width")
    unread = [name for name in EXPERT_COUNTS if stated.get(name) and not hasattr(type(config), name)]
    if not found and (unread or any(_MOE_CLASS.search(type(module).__name__) for module in model.modules())):
        raise ValueError(f"it has experts, and {type(model).__name__} has none of a known kind")
    return found


def _weights(
    model: Any, stored: str, routings: Mapping[str, EvenRouting], calls: Mapping[nn.Module, int]
) -> Iterator[Weight]:
    """Those of a model in bf16, as `load` holds them in each precision if they are `stored` in that one."""
    head, seen = model.get_output_embeddings(), set()
    language = set(model.modules() if model.config.is_encoder_decoder else model.get_decoder().modules()) | {head}
    formats = {}
    with suppress(ValueError):  # it cannot be quantised
        formats = {kind: choose_formats(model, kind) for kind in writable_formats()}
    for name, tensor in model.state_dict(keep_vars=True).items():
        # transformers unties these along with the head, but a checkpoint holds `shared` alone.
        if id(tensor) in seen or (hasattr(model, "shared") and name.endswith("coder.embed_tokens.weight")):
            continue
        seen.add(id(tensor))
        path = name.split(".")
        owner = head if tensor is getattr(head, "weight", None) else model.get_submodule(".".join(path[:-1]))
        uses = (calls[owner] or 1) if owner in language and not isinstance(owner, nn.Embedding) else 0
        parents = [".".join(path[:end]) for end in range(len(path))]
        routed = next((routings[parent] for parent in parents if parent in routings), None)
        is_parameter = isinstance(tensor, nn.Parameter)
        if is_experts(owner) and tensor.ndim == 3 and owner.is_transposed:
            tensor = tensor.mT
        if model.config.is_encoder_decoder and (routed or "router" in path):  # built with one expert
            tensor = tensor.expand(next(iter(routings.values())).experts, *tensor.shape)
        shape, wide = tuple(tensor.shape), torch.float32 if tensor.is_floating_point() else tensor.dtype
        specs = {"float32": TensorSpec(shape, wide), "bfloat16": TensorSpec(shape, tensor.dtype)}
        specs |= {kind: specs[stored]._replace(format=each.get(name)) for kind, each in formats.items()}
        yield Weight(name, specs, tensor.numel() * is_parameter, uses, routed, owner is head)


def _trace(model: Any, routings: Mapping[str, EvenRouting]) -> tuple[Counter[nn.Module], Any, Any]:
    """How often a pass calls each module, and the `cache` and `attention` of an `Outline`."""
    calls, attended = Counter[nn.Module](), list[tuple[int, int, int | None]]()
    if model.config.is_encoder_decoder:
        return calls, None, None
    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda module, _: calls.update([module]))
        module.attended = attended
        if name in routings:  # their work depends on numbers
            module.forward = lambda x, *_, **__: x
        if hasattr(module, "rope_type"):  # as do rotations that stretch with the length
            kinds = module.rope_type
            module.rope_type = dict.fromkeys(kinds, "default") if isinstance(kinds, dict) else "default"
    transformers.AttentionInterface.register(_RECORDER, _record)
    transformers.AttentionMaskInterface.register(_RECORDER, eager_mask)
    try:
        model.set_attn_implementation(_RECORDER)
        with torch.no_grad():
            outputs = model(input_ids=torch.zeros(1, _TOKENS, dtype=torch.int64), use_cache=True)
    except Exception:  # a family's code may read a tensor's values anywhere
        log.debug("%s does not run on the meta device.", type(model).__name__, exc_info=True)
        return Counter(), None, None
    cache = next((each for each in outputs.values() if isinstance(each, transformers.Cache)), None)
    if cache is None:
        return calls, None, None
    windows = dict(enumerate(getattr(layer, "sliding_window", None) for layer in cache.layers))
    attention = [Attention(flops, window or windows.get(layer)) for layer, flops, window in attended]
    has_keys = any(getattr(layer, "keys", None) is not None for layer in cache.layers)
    selects_keys = any(hasattr(layer, "compressed_states") for layer in cache.layers)
    return calls, _cached(cache), None if selects_keys or (has_keys and not attention) else attention


def _cached(cache: Any) -> list[Cached] | None:
    """None if the cache holds any tensor that is neither a fixed state nor one entry for each token."""
    found: dict[int, Cached] = {}
    for holder in (cache, *cache.layers):
        for name, value in vars(holder).items():
            for tensor in tree_leaves(value):
                if not (isinstance(tensor, Tensor) and tensor.ndim and tensor.numel()):
                    continue
                if name in _STATES:
                    found[id(tensor)] = Cached(tensor.numel(), tensor.itemsize, 1)
                elif name in _TOKEN_AXES and tensor.shape[_TOKEN_AXES[name]] == _TOKENS:
                    window = None if name == "compressed_states" else getattr(holder, "sliding_window", None)
                    found[id(tensor)] = Cached(tensor.numel() // _TOKENS, tensor.itemsize, window)
                else:
                    return None
    return list(found.values()) or None


def _record(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> tuple[Tensor, None]:
    batch, heads, length, width = query.shape
    flops = 2 * heads * (width + value.shape[-1])
    module.attended.append((getattr(module, "layer_idx", -1), flops, options.get("sliding_window")))
    return query.new_empty(batch, length, heads, value.shape[-1]), None
