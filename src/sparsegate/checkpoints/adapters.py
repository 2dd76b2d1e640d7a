"""A stored LoRA adapter in PEFT's format, read without PEFT."""

from functools import cached_property
from pathlib import Path

from torch import Tensor

from sparsegate.checkpoints.source import ADAPTER_WEIGHTS_FILE, Source
from sparsegate.models.storage import ADAPTER_FILE

KEY_PREFIX = "base_model.model."
"""What PEFT puts before the name of a module of the base."""


class Adapter:
    """An adapter, here or on the hub.

    Attributes:
        options: its adapter_config.json, which holds the fields of `peft.LoraConfig`.
        revision: of its base on the hub.
    """

    def __init__(self, source: Source) -> None:
        self._source, self.name, self.folder, self.options = source, source.name, source.folder, source.config
        self.revision: str | None = self.options.get("revision")
        if source.is_adapter and not source.has_weights:
            source.fetch([ADAPTER_WEIGHTS_FILE])
        if self.options.get("peft_type") != "LORA" or not source.has_weights:
            raise ValueError(
                f"{self.name} is not a LoRA adapter in {ADAPTER_WEIGHTS_FILE}; "
                "merge it into its base with PEFT, and give the result."
            )

    @cached_property
    def base(self) -> Source:
        """The model that it adapts."""
        base = self.options.get("base_model_name_or_path")
        if not (base and isinstance(base, str)) or (Path(base).is_absolute() and not Path(base).is_dir()):
            raise ValueError(
                f"The base model of {self.name}, {base!r}, is not there; "
                f"set base_model_name_or_path in its {ADAPTER_FILE}."
            )
        return Source(base, self.revision)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor.read() for name, tensor in self._source.tensors().items()}
