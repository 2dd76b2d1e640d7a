"""Mixtral: Mistral with experts in every layer."""

from typing import ClassVar

from sparsegate.checkpoints.families.base import SparseFamily


class Mixtral(SparseFamily):
    model_type = "mixtral"
    architecture = "MixtralForCausalLM"
    options: ClassVar = {"moe.num_experts": "num_local_experts", "attention.window": "sliding_window"}
    implied: ClassVar = {"moe.renormalize": True}
    defaults: ClassVar = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "sliding_window": None}
    weights: ClassVar = {
        "feed_forward.router.weight": ["block_sparse_moe.gate.weight", "mlp.gate.weight"],
        "feed_forward.experts.up": ["block_sparse_moe.experts.{e}.{w1,w3}.weight", "mlp.experts.gate_up_proj"],
        "feed_forward.experts.down": ["block_sparse_moe.experts.{e}.w2.weight", "mlp.experts.down_proj"],
    }
