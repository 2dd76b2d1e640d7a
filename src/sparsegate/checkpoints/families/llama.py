"""Llama 1 to 3, and the many models that are published under its name."""

from typing import Any, ClassVar

from sparsegate.checkpoints.families.base import Family, UnsupportedError
from sparsegate.models import DecoderConfig


class Llama(Family):
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    defaults: ClassVar = {"num_key_value_heads": None}
    only: ClassVar = {"attention_bias": False, "mlp_bias": False}

    def write_config(self, config: DecoderConfig) -> dict[str, Any]:
        if config.attention and config.d_model % config.attention.num_heads:
            raise UnsupportedError("transformers refuses a Llama whose heads do not divide its width")
        return super().write_config(config)
