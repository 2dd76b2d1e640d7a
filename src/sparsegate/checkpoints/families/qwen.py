"""Qwen3, and Qwen2-MoE (published as Qwen1.5-MoE too) and Qwen3-MoE, which may keep some layers dense."""

from typing import Any, ClassVar

import torch

from sparsegate.checkpoints.families.base import Family, Options, SparseFamily, Weights, layer_types
from sparsegate.models import DecoderConfig
from sparsegate.models.tensors import LazyTensor


class _Windows(Family):
    options: ClassVar = {"attention.window": "sliding_window"}
    defaults: ClassVar = {"sliding_window": 4096, "use_sliding_window": False}

    def has_window(self, options: Options, layer: int) -> bool:
        """If windows are in use."""
        return True

    def mixer(self, options: Options, layer: int) -> dict[str, Any]:
        has_window = options["use_sliding_window"] and self.has_window(options, layer)
        return super().mixer(options, layer) | ({} if has_window else {"window": None})

    def write_config(self, config: DecoderConfig) -> dict[str, Any]:
        options = super().write_config(config)
        return options | {"use_sliding_window": bool(options.get("sliding_window"))}


class SomeLayersDense(SparseFamily):
    options: ClassVar = {"moe.d_expert": "moe_intermediate_size", "moe.renormalize": "norm_topk_prob"}
    defaults: ClassVar = {"decoder_sparse_step": 1, "mlp_only_layers": None, "norm_topk_prob": False}

    def is_sparse(self, options: Options, layer: int) -> bool:
        return layer not in (options["mlp_only_layers"] or ()) and not (layer + 1) % options["decoder_sparse_step"]

    def write_config(self, config: DecoderConfig) -> dict[str, Any]:
        options = super().write_config(config)
        options.setdefault("intermediate_size", options.get("moe_intermediate_size"))  # other readers expect one
        options["mlp_only_layers"] = [layer for layer in range(config.num_layers) if layer not in config.sparse_layers]
        return options


class GatedSharedExpert(SparseFamily):
    """Every MoE layer has one, which may be 0 wide."""

    weights: ClassVar = {
        "feed_forward.shared.up": ["mlp.shared_expert.{gate,up}_proj.weight"],
        "feed_forward.shared.down": ["mlp.shared_expert.down_proj.weight"],
        "feed_forward.shared_gate": ["mlp.shared_expert_gate.weight"],
    }

    def feed_forward(self, options: Options, layer: int) -> dict[str, Any]:
        settings = super().feed_forward(options, layer)
        if self.is_sparse(options, layer) and (width := options["shared_expert_intermediate_size"]) != 0:
            settings |= {"d_shared": int(width), "shared_experts": 1, "shared_gate": True}
        return settings

    def write_config(self, config: DecoderConfig) -> dict[str, Any]:
        options = super().write_config(config)
        if moe := config.moe:
            options["shared_expert_intermediate_size"] = moe.shared_experts * moe.d_shared
        return options

    def export_weights(self, weights: Weights, config: DecoderConfig) -> Weights:
        weights, width = dict(weights), config.d_model
        for layer in config.sparse_layers:
            shared = f"blocks.{layer}.feed_forward.shared"
            weights.setdefault(f"{shared}.up", LazyTensor.of(torch.zeros(1, 0, width)))
            down = weights.setdefault(f"{shared}.down", LazyTensor.of(torch.zeros(1, width, 0)))
            if f"{shared}_gate" not in weights:  # a gate of zeros halves its output
                weights[f"{shared}_gate"] = LazyTensor.of(torch.zeros(1, width))
                weights[f"{shared}.down"] = down.scaled(2)
        return super().export_weights(weights, config)


class Qwen3(_Windows):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
    implied: ClassVar = {"attention.qk_norm": "head"}
    defaults: ClassVar = {"head_dim": 128, "max_window_layers": 28}
    only: ClassVar = {"attention_bias": False}

    def has_window(self, options: Options, layer: int) -> bool:
        if kinds := options.get("layer_types"):
            return bool(kinds[layer] == "sliding_attention")
        return bool(layer >= options["max_window_layers"])

    def write_config(self, config: DecoderConfig) -> dict[str, Any]:
        return super().write_config(config) | {"layer_types": layer_types(config)}


class Qwen3Moe(_Windows, SomeLayersDense):
    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"
    implied: ClassVar = {"attention.qk_norm": "head"}
    only: ClassVar = {"attention_bias": False}


class Qwen2Moe(_Windows, SomeLayersDense, GatedSharedExpert):
    model_type = "qwen2_moe"
    architecture = "Qwen2MoeForCausalLM"
    options: ClassVar = {"attention.qkv_bias": "qkv_bias"}
    defaults: ClassVar = {"qkv_bias": True, "max_window_layers": 28}

    def has_window(self, options: Options, layer: int) -> bool:
        if kinds := options.get("layer_types"):
            return bool(kinds[layer] == "sliding_attention")
        return layer % 2 == 0 and layer < options["max_window_layers"]

    def write_config(self, config: DecoderConfig) -> dict[str, Any]:
        return super().write_config(config) | {"layer_types": layer_types(config)}
