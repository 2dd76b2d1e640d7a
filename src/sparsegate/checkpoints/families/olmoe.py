"""OLMoE: one norm over all the queries, and one over all the keys."""

from typing import Any, ClassVar

from sparsegate.checkpoints.families.base import Options, SparseFamily


class Olmoe(SparseFamily):
    model_type = "olmoe"
    architecture = "OlmoeForCausalLM"
    options: ClassVar = {"moe.renormalize": "norm_topk_prob"}
    implied: ClassVar = {"attention.qk_norm": "all"}
    defaults: ClassVar = {"num_key_value_heads": None, "norm_topk_prob": False, "rms_norm_eps": 1e-5}
    only: ClassVar = {"attention_bias": False, "clip_qkv": None}

    def mixer(self, options: Options, layer: int) -> dict[str, Any]:
        return super().mixer({**options, "head_dim": None}, layer)  # its norms fit no other width of head
