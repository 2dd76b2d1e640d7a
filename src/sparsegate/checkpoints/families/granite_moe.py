"""Granite 3 MoE: four multipliers, and experts that are published stacked."""

from typing import ClassVar

from sparsegate.checkpoints.families.base import SparseFamily

_MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_divisor": "logits_scaling",
}


class GraniteMoe(SparseFamily):
    model_type = "granitemoe"
    architecture = "GraniteMoeForCausalLM"
    options: ClassVar = {"moe.num_experts": "num_local_experts", **_MULTIPLIERS}
    implied: ClassVar = {"moe.renormalize": True}
    defaults: ClassVar = {"num_key_value_heads": None, **dict.fromkeys(_MULTIPLIERS.values(), 1.0)}
    only: ClassVar = {"attention_bias": False}
    weights: ClassVar = {
        "feed_forward.router.weight": ["block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"],
        "feed_forward.experts.up": ["block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"],
        "feed_forward.experts.down": ["block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"],
    }
