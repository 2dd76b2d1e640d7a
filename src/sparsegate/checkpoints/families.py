"""The families of transformers that our decoder holds, and how their config.json maps to a `DecoderConfig`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sparsegate.layers.validation import validate
from sparsegate.models import DecoderConfig


class UnsupportedError(ValueError):
    """Our decoder cannot hold this model exactly. transformers may."""


@dataclass(frozen=True)
class Family:
    """What a family has beyond the common options.

    Attributes:
        options: our setting, by the option that states it.
        implied: our settings that the family's code fixes.
        defaults: transformers' values for options that a file may leave out.
        only: options that we honour at this one value, which is also their default.
        inert: options that change nothing, given `only`.
    """

    architecture: str
    options: Mapping[str, str] = field(default_factory=dict)
    implied: Mapping[str, Any] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    only: Mapping[str, Any] = field(default_factory=dict)
    inert: tuple[str, ...] = ()

    @property
    def is_sparse(self) -> bool:
        return "moe.top_k" in self.options


_COMMON = {
    "vocab_size": "vocab_size",
    "max_length": "max_position_embeddings",
    "d_model": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "d_ff": "intermediate_size",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
_DEFAULTS = {"tie_word_embeddings": False, "rope_theta": 10_000.0, "rms_norm_eps": 1e-6, "hidden_act": "silu"}
# Options that the code common to all families acts on, and their neutral values. transformers reads no others than
# these and a family's own, so any further field is left alone here too.
_ONLY = {
    "is_causal": True,
    "partial_rotary_factor": 1.0,
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "num_kv_shared_layers", "kv_sharing_modes")),
    **dict.fromkeys(("quantization_config", "per_layer_config", "text_config", "transformers_weights")),
}
_NO_BIAS = {"attention_bias": False}
_OPTIONAL = ("head_dim", "num_key_value_heads", "mlp_only_layers")
_ACTIVATIONS = {"silu": "swiglu", "gelu": "geglu"}
_EXPERT_COUNTS = ("num_experts", "num_local_experts")  # transformers saves either

_HEAD = {"head_dim": "head_dim"}
_EXPERTS = {"moe.top_k": "num_experts_per_tok", "moe.d_expert": "intermediate_size", "moe.activation": "hidden_act"}
_MIXTRAL = {**_HEAD, **_EXPERTS, "moe.num_experts": "num_local_experts"}
_OLMOE = {**_EXPERTS, "moe.num_experts": "num_experts", "moe.renormalize": "norm_topk_prob"}
_QWEN = {**_HEAD, **_OLMOE, "moe.d_expert": "moe_intermediate_size", "dense_layers": "mlp_only_layers"}
_QWEN_DEFAULTS = {"head_dim": None, "norm_topk_prob": False, "mlp_only_layers": None}
_WINDOW = ("sliding_window", "max_window_layers")
_GRANITE_SCALES = {
    "embedding_scale": "embedding_multiplier",
    "attention_scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_divisor": "logits_scaling",
}

# An export takes the first family that fits.
FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        _HEAD,
        defaults={"head_dim": None, "num_key_value_heads": None},
        only={**_NO_BIAS, "hidden_act": "silu", "mlp_bias": False, **dict.fromkeys(_EXPERT_COUNTS)},
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        _MIXTRAL,
        implied={"moe.renormalize": True},
        defaults={"head_dim": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
    ),
    "granitemoe": Family(
        "GraniteMoeForCausalLM",
        {**_MIXTRAL, **_GRANITE_SCALES},
        implied={"moe.renormalize": True},
        defaults={"head_dim": None, "num_key_value_heads": None, **dict.fromkeys(_GRANITE_SCALES.values(), 1.0)},
        only=_NO_BIAS,
    ),
    "olmoe": Family(
        "OlmoeForCausalLM",
        _OLMOE,
        implied={"qk_norm": "all"},
        defaults={"num_key_value_heads": None, "norm_topk_prob": False, "rms_norm_eps": 1e-5},
        only={**_NO_BIAS, "clip_qkv": None},
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _QWEN,
        implied={"qk_norm": "head"},
        defaults=_QWEN_DEFAULTS,
        only={**_NO_BIAS, "use_sliding_window": False},
        inert=_WINDOW,
    ),
    "qwen2_moe": Family(
        "Qwen2MoeForCausalLM",
        {**_QWEN, "qkv_bias": "qkv_bias", "moe.d_shared": "shared_expert_intermediate_size"},
        defaults={**_QWEN_DEFAULTS, "qkv_bias": True},
        only={"use_sliding_window": False},
        inert=_WINDOW,
    ),
}


def read_config(stated: Mapping[str, Any]) -> DecoderConfig:
    """Translate a config.json of transformers. Every option that changes its logits is honoured or refused."""
    family = FAMILIES.get(str(stated.get("model_type")))
    if family is None:
        raise UnsupportedError(f"its model_type is {stated.get('model_type')!r}, not one of {', '.join(FAMILIES)}")
    options = {**_COMMON, **family.options}
    theirs = _with_plain_rope({**_DEFAULTS, **family.defaults, **stated})
    counts = [theirs.pop(name) for name in _EXPERT_COUNTS if family.is_sparse and name in theirs]
    if counts:
        _require("num_experts", counts[0], counts[-1])
        theirs[options["moe.num_experts"]] = counts[0]
    step = theirs.pop("decoder_sparse_step", 1) if "dense_layers" in options else 1
    for kind in theirs.pop("layer_types", None) or ():
        _require("layer_types", kind, "full_attention")
    for name, wanted in {**_ONLY, **family.only, "architectures": [family.architecture]}.items():
        if name not in family.inert and theirs.get(name) is not None:
            _require(name, theirs[name], wanted)
    if missing := [name for name in options.values() if name not in theirs]:
        raise UnsupportedError(f"it does not state {missing[0]}")
    # Our settings take None as "work it out", which is not what transformers makes of it.
    if empty := [name for name in options.values() if theirs[name] is None and name not in _OPTIONAL]:
        raise UnsupportedError(f"it has {empty[0]}=None")
    try:
        return _config({ours: theirs[name] for ours, name in options.items()} | dict(family.implied), step)
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise UnsupportedError(f"the decoder refuses its settings ({str(error).rstrip('.')})") from None


def write_config(config: DecoderConfig, model_type: str) -> dict[str, Any]:
    """State as much of `config` as a family can. `read_config` tells how much that is."""
    family, ours = FAMILIES[model_type], settings_of(config)
    ours["moe.activation"] = {value: key for key, value in _ACTIVATIONS.items()}.get(ours.get("moe.activation", ""))
    theirs = {name: ours[setting] for setting, name in {**_COMMON, **family.options}.items()}
    theirs["hidden_act"] = theirs.get("hidden_act") or "silu"
    return {"architectures": [family.architecture], "model_type": model_type, **theirs}


def revised(base: Mapping[str, Any], config: DecoderConfig) -> dict[str, Any]:
    """A config.json with all its keys, and new values only where `config` differs from it."""
    before, after = (write_config(each, base["model_type"]) for each in (read_config(base), config))
    changes = {name: value for name, value in after.items() if value != before[name]}
    for name in changes.keys() & _EXPERT_COUNTS:
        changes |= dict.fromkeys(base.keys() & _EXPERT_COUNTS, changes[name])
    return {**base, **changes}


def settings_of(config: DecoderConfig) -> dict[str, Any]:
    """The config as one flat table, with no setting left to imply another."""
    settings = config.model_dump(mode="json", exclude={"format_version", "moe", "transformers_config"})
    settings["attention_scale"] = config.attention_scale or config.head_dim**-0.5
    settings["dense_layers"] = sorted(set(config.dense_layers)) if config.moe else []
    if config.moe:
        settings |= {f"moe.{name}": value for name, value in config.moe}
        settings["moe.d_shared"] *= config.moe.shared_experts
    return settings


def _require(name: str, value: Any, wanted: Any) -> None:
    if value != wanted:
        raise UnsupportedError(f"it has {name}={value!r:.60}, where the decoder takes only {wanted!r}")


def _with_plain_rope(theirs: dict[str, Any]) -> dict[str, Any]:
    """Bring the three ways of stating rotary positions down to `rope_theta`."""
    scaling, parameters = theirs.pop("rope_scaling", None), theirs.pop("rope_parameters", None)
    rope = scaling or parameters or {}
    plain = isinstance(rope, dict) and all(
        key == "rope_theta" or (key in ("type", "rope_type") and value == "default") for key, value in rope.items()
    )
    if not plain:
        raise UnsupportedError(f"it scales its rotary positions, with {rope!r:.100}")
    return theirs | {"rope_theta": rope.get("rope_theta", theirs["rope_theta"])}


def _config(settings: dict[str, Any], sparse_step: int) -> DecoderConfig:
    moe = {name.removeprefix("moe."): settings.pop(name) for name in list(settings) if name.startswith("moe.")}
    if moe:
        if moe["activation"] not in _ACTIVATIONS:
            raise ValueError(f"hidden_act={moe['activation']!r} is not {' or '.join(_ACTIVATIONS)}")
        moe |= {"d_model": settings["d_model"], "activation": _ACTIVATIONS[moe["activation"]]}
        if width := moe.pop("d_shared", 0):
            moe |= {"d_shared": width, "shared_experts": 1, "shared_gate": True}
    listed = settings.pop("dense_layers", None) or ()
    config = validate(DecoderConfig, settings | {"moe": moe or None})
    dense = tuple(layer for layer in range(config.num_layers) if layer in listed or (layer + 1) % sparse_step)
    if dense and moe["activation"] != "swiglu":
        raise ValueError("its dense layers are SwiGLU, and a family has one activation for all layers")
    return config.model_copy(update={"dense_layers": dense})
