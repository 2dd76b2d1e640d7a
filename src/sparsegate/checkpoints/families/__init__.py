"""The families of transformers that our decoder holds. Each is one file, which says how it differs from Llama."""

from collections.abc import Mapping
from typing import Any

from sparsegate.checkpoints.families.base import Family, SparseFamily, UnsupportedError
from sparsegate.checkpoints.families.granite_moe import GraniteMoe
from sparsegate.checkpoints.families.llama import Llama
from sparsegate.checkpoints.families.mistral import Mistral
from sparsegate.checkpoints.families.mixtral import Mixtral
from sparsegate.checkpoints.families.olmoe import Olmoe
from sparsegate.checkpoints.families.qwen import Qwen2Moe, Qwen3, Qwen3Moe
from sparsegate.checkpoints.families.qwen_hybrid import Qwen3Next, Qwen35, Qwen35Moe, Qwen35MoeText, Qwen35Text

__all__ = ["FAMILIES", "Family", "SparseFamily", "UnsupportedError", "family_of"]

FAMILIES: dict[str, Family] = {
    kind.model_type: kind()
    for kind in (
        *(Llama, Mistral, Mixtral, GraniteMoe, Olmoe, Qwen3Moe, Qwen2Moe),
        *(Qwen3, Qwen35Text, Qwen35MoeText, Qwen3Next, Qwen35, Qwen35Moe),
    )
}
"""An export takes the first that fits."""


def family_of(config: Mapping[str, Any]) -> Family:
    """The family that a config.json of transformers names."""
    if (model_type := str(config.get("model_type"))) not in FAMILIES:
        raise UnsupportedError(f"its model_type is {model_type!r:.60}, not one of {', '.join(FAMILIES)}")
    return FAMILIES[model_type]
