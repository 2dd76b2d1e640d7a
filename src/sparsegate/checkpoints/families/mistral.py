"""Mistral: Llama with a sliding window, in every layer or in those that `layer_types` names."""

from typing import Any, ClassVar

from sparsegate.checkpoints.families.base import Family, Options, layer_types
from sparsegate.models import DecoderConfig


class Mistral(Family):
    model_type = "mistral"
    architecture = "MistralForCausalLM"
    options: ClassVar = {"attention.window": "sliding_window"}
    defaults: ClassVar = {"sliding_window": 4096}

    def mixer(self, options: Options, layer: int) -> dict[str, Any]:
        is_full = options.get("layer_types") and options["layer_types"][layer] == "full_attention"
        return super().mixer(options, layer) | ({"window": None} if is_full else {})

    def write_config(self, config: DecoderConfig) -> dict[str, Any]:
        kinds = layer_types(config)
        return super().write_config(config) | ({"layer_types": kinds} if len(set(kinds)) > 1 else {})
