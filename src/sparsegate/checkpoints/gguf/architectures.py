"""From a file's metadata to the config.json that it was converted from, which its family then reads."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sparsegate.checkpoints.families import UnsupportedError
from sparsegate.checkpoints.families.base import require
from sparsegate.checkpoints.gguf.container import StoredTensor
from sparsegate.checkpoints.limits import check_sizes
from sparsegate.models.rotary import Llama3Scaling, RotaryConfig


class Architecture(NamedTuple):
    """One of llama.cpp's.

    Attributes:
        implied: options that llama.cpp's code fixes, so that no file states them.
        options: the option that each of its own keys states.
        permuted: whether the converter put each head's channels that turn together side by side, in queries and keys.
    """

    model_type: str
    implied: Mapping[str, Any] = {}
    options: Mapping[str, str] = {}
    permuted: bool = False


_GRANITE_OPTIONS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
ARCHITECTURES = {
    "llama": Architecture("llama", permuted=True),  # Mistral and Mixtral too
    "granitemoe": Architecture("granitemoe", options=_GRANITE_OPTIONS, permuted=True),
    "olmoe": Architecture("olmoe"),
    "qwen2moe": Architecture("qwen2_moe"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", {"norm_topk_prob": True}),
}

# The option that each key states, without the architecture's name before it.
_OPTIONS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
}
_SCALING_OPTIONS = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
# The tensor and the axis that give each size. Older files have no key for them, and newer ones repeat them.
_SIZES = {
    "vocab_size": ("token_embd.weight", 0),
    "moe_intermediate_size": ("blk.0.ffn_down_exps.weight", -1),
    "shared_expert_intermediate_size": ("blk.0.ffn_down_shexp.weight", -1),
}
_REPEATED = ("vocab_size", "expert_feed_forward_length", "expert_shared_feed_forward_length", "attention.value_length")
_REQUIRED = ("block_count", "context_length", "embedding_length", "attention.head_count")


def architecture_of(metadata: Mapping[str, Any]) -> Architecture:
    if (name := str(metadata.get("general.architecture"))) not in ARCHITECTURES:
        raise UnsupportedError(f"its architecture is {name!r:.60}, not one of {', '.join(ARCHITECTURES)}")
    return ARCHITECTURES[name]


def transformers_config(metadata: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    architecture, prefix = architecture_of(metadata), f"{metadata['general.architecture']}."
    keys = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    if missing := [key for key in _REQUIRED if key not in keys]:
        raise UnsupportedError(f"it does not state {prefix}{missing[0]}")
    if "token_embd.weight" not in tensors:
        raise UnsupportedError("it has no tensor token_embd.weight")
    if lists := [key for key, value in keys.items() if isinstance(value, list)]:
        raise UnsupportedError(f"its {prefix}{lists[0]:.60} is a list, where the decoder takes one value")

    def take(options: Mapping[str, str]) -> dict[str, Any]:
        return {option: keys.pop(key) for key, option in options.items() if key in keys}

    config = {"model_type": architecture.model_type, "rope_theta": 10_000.0, **architecture.implied}
    config |= take({**_OPTIONS, **architecture.options}) | {"tie_word_embeddings": "output.weight" not in tensors}
    config |= {option: tensors[name].shape[axis] for option, (name, axis) in _SIZES.items() if name in tensors}
    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    if not config.get("num_experts"):
        config.pop("num_experts", None)
    elif architecture.model_type == "llama":
        config["model_type"] = "mixtral"
    scaling = take(_SCALING_OPTIONS)
    if (scaling.get("factor") or 1) != 1 and scaling.get("rope_type") != "none":
        config["rope_scaling"] = {"rope_type": "linear", **scaling}
    # This says how a model was trained, except that llama.cpp takes it as a switch for Granite's rotary positions.
    if not keys.pop("rope.scaling.finetuned", True) and architecture.model_type == "granitemoe":
        raise UnsupportedError("it has no rotary positions")
    check_sizes(config, "it")

    # Any other key may change the logits, and is refused unless it is off or has such a value.
    neutral = {"attention.causal": True, "expert_gating_func": 1, "rope.dimension_count": config["head_dim"]}
    for key in sorted(keys.keys() - _REPEATED):
        if key in neutral or keys[key]:
            require(prefix + key, keys[key], neutral.get(key))
    return config


def llama3_scaling(data: bytes, theta: float) -> dict[str, Any]:
    """The `rope_scaling` of Llama 3.1 and later, of which a file keeps only what it divides each frequency by."""
    divisors = np.frombuffer(data, np.float32)
    scaling, width = Llama3Scaling(factor=float(divisors.max()), original_length=8192), 2 * len(divisors)
    plain, scaled = (RotaryConfig(theta=theta, scaling=each).frequencies(width) for each in (None, scaling))
    if not np.allclose(np.divide(plain, scaled), divisors, rtol=1e-4):
        raise UnsupportedError("its rope_freqs.weight is not the scaling of Llama 3")
    ramp = {"low_freq_factor": scaling.low_turns, "high_freq_factor": scaling.high_turns}
    return {"rope_type": "llama3", "factor": scaling.factor, "original_max_position_embeddings": 8192, **ramp}
