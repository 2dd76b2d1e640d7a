"""A checkpoint that holds a text model beside others, such as a vision tower. It gives its text model."""

from typing import Any, ClassVar

from sparsegate.checkpoints.families.base import Family, Options, UnsupportedError, require
from sparsegate.models import DecoderConfig

_TIED = "tie_word_embeddings"


class Multimodal(Family):
    """The first parent of a class whose second is the family of the text model.

    Attributes:
        text: that family, which reads and revises what is under `text_config`.
    """

    text: ClassVar[Family]
    layer_prefix: ClassVar = "model.language_model.layers.{layer}."

    def layouts(self, name: str) -> list[list[str]]:
        return [list(map(self.renamed, names)) for names in super().layouts(name)]

    def read_config(self, config: Options) -> DecoderConfig:
        require("architectures", config.get("architectures") or [self.architecture], [self.architecture])
        require("quantization_config", config.get("quantization_config"), None)
        return self.text.read_config(_text_config(config))

    def write_config(self, config: DecoderConfig) -> dict[str, Any]:
        raise UnsupportedError("only a base's config.json describes its other parts")

    def revise_config(self, base: Options, config: DecoderConfig) -> dict[str, Any]:
        before = _text_config(base)
        after = self.text.revise_config(before, config)
        changed = {name: value for name, value in after.items() if value != before.get(name)}
        outer = {_TIED: changed[_TIED]} if _TIED in changed else {}
        return {**base, **outer, "text_config": base["text_config"] | changed}


def _text_config(config: Options) -> dict[str, Any]:
    """Either level may tie the head. One that is stored all the same, and differs, is still read."""
    if not isinstance(text := config.get("text_config"), dict):
        raise UnsupportedError("it does not state text_config")
    return text | {"architectures": None, _TIED: bool(text.get(_TIED) or config.get(_TIED))}
