"""For a dense family of transformers, the MoE family that differs from it in the feed-forward blocks alone."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from sparsegate.hf.meta_model import config_of

# The first that can express a model is taken.
_LLAMA_LIKE = ("mixtral", "qwen2_moe", "granitemoe")
MOE_FAMILIES = {
    "llama": _LLAMA_LIKE,
    "mistral": _LLAMA_LIKE,
    "ministral": _LLAMA_LIKE,
    "phi3": _LLAMA_LIKE,
    "qwen2": ("qwen2_moe",),
    "qwen3": ("qwen3_moe",),
    "granite": ("granitemoe",),
    "olmo2": ("flex_olmo",),
}

# A family without one of these options computes as if it had this value.
_NEUTRAL = {"attention_bias": False, "mlp_bias": False, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
_INERT = ("pretraining_tp", "original_max_position_embeddings")  # the second is among the rotary parameters too
_WINDOW = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")


def moe_config(
    stated: Mapping[str, Any], experts: int, top_k: int, width: int, dense_layers: Sequence[int]
) -> dict[str, Any]:
    """The config.json of an MoE with the dense model's attention and norms, whose routing weights sum to 1."""
    dense, reasons = config_of(stated), []
    for model_type in MOE_FAMILIES[dense.model_type]:
        known = _options(CONFIG_MAPPING[model_type])
        options, lacking = _carried_over(dense, model_type, known)
        if dense_layers and "mlp_only_layers" not in known:
            lacking.append("dense layers among the sparse ones (leave out every)")
        if lacking:
            reasons.append(f"{model_type} lacks {' and '.join(lacking)}")
            continue
        sparse = {
            "num_experts": experts,
            "num_local_experts": experts,
            "num_experts_per_tok": top_k,
            "norm_topk_prob": True,
            "moe_intermediate_size" if "moe_intermediate_size" in known else "intermediate_size": width,
            "mlp_only_layers": list(dense_layers),
            "shared_expert_intermediate_size": 0,
        }
        options |= {name: value for name, value in sparse.items() if name in known}
        options |= {"model_type": model_type, "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]]}
        written = config_of(options | {"dtype": dense.dtype}).to_diff_dict()
        # Readers on transformers 4 look for the older names, which `to_diff_dict` drops.
        older = {name: stated[name] for name in ("rope_theta", "rope_scaling") if name in stated}
        return written | older | {"num_experts": experts}
    raise ValueError(
        f"No MoE family of transformers can give the logits of this {dense.model_type} model: {'; '.join(reasons)}."
    )


def _options(config_class: Any) -> set[str]:
    return {field.name for field in fields(config_class)} - {field.name for field in fields(PreTrainedConfig)}


def _carried_over(dense: Any, model_type: str, known: set[str]) -> tuple[dict[str, Any], list[str]]:
    """Every option is stated outright, as the families' defaults differ. Also gives those that the MoE family lacks."""
    own = {name: getattr(dense, name) for name in sorted(_options(type(dense)).difference(_INERT, _WINDOW))}
    own.pop("head_dim", None)
    lacking = [
        f"{name}={value!r:.60}"
        for name, value in own.items()
        if name not in known and (name not in _NEUTRAL or value != _NEUTRAL[name])
    ]
    options = {name: value for name, value in own.items() if name in known}

    # Every family reads these two, whether or not its config declares them.
    options["head_dim"] = getattr(dense, "head_dim", None) or dense.hidden_size // dense.num_attention_heads
    if not getattr(dense, "is_causal", True):
        lacking.append("is_causal=False")

    if dense.model_type == "phi3":
        rope = options["rope_parameters"] = dict(dense.rope_parameters)
        if rope.pop("partial_rotary_factor", 1.0) != 1 or rope["rope_type"] != "default":
            lacking.append("Phi-3's partial or long rotary positions")
    if model_type == "qwen2_moe":
        options["qkv_bias"] = dense.model_type == "qwen2"
    if model_type == "granitemoe":
        options.setdefault("attention_multiplier", options["head_dim"] ** -0.5)
    if (window := _window(dense, known)) is None:
        lacking.append("its sliding windows")
    return options | (window or {}), lacking


def _window(dense: Any, known: set[str]) -> dict[str, Any] | None:
    """The options that give an MoE family the same sliding window in each layer, if it has such."""
    own = _options(type(dense))
    size = dense.sliding_window if "sliding_window" in own else None
    kinds = dense.layer_types if "layer_types" in own else ["sliding_attention"] * dense.num_hidden_layers
    if size is None or "sliding_attention" not in kinds:
        return {}
    if "sliding_window" not in known or (len(set(kinds)) > 1 and "layer_types" not in known):
        return None
    options = {"sliding_window": size, "use_sliding_window": True, "layer_types": kinds}
    return {name: value for name, value in options.items() if name in known}
