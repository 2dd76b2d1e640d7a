"""A stored LoRA adapter in PEFT's format, read without PEFT."""

from functools import cached_property
from pathlib import Path
from typing import Self

from torch import Tensor

from sparsegate.checkpoints import hub
from sparsegate.checkpoints.limits import read_stated
from sparsegate.models.storage import ADAPTER_FILE, read_tensors

ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
KEY_PREFIX = "base_model.model."
"""What PEFT puts before the name of a module of the base."""


class Adapter:
    """An adapter, here or on the hub.

    Attributes:
        options: its adapter_config.json, which holds the fields of `peft.LoraConfig`.
        revision: of its base on the hub.
    """

    def __init__(self, name: str) -> None:
        self.name, self.folder = name, hub.fetch_description(name)
        self.options = read_stated(self.folder / ADAPTER_FILE)
        self.revision: str | None = self.options.get("revision")
        if not (self.folder / ADAPTER_WEIGHTS_FILE).is_file():
            hub.fetch_more(name, self.folder, [ADAPTER_WEIGHTS_FILE])
        if self.options.get("peft_type") != "LORA" or not (self.folder / ADAPTER_WEIGHTS_FILE).is_file():
            raise ValueError(
                f"{name} is not a LoRA adapter in {ADAPTER_WEIGHTS_FILE}; "
                "merge it into its base with PEFT, and give the result."
            )

    @classmethod
    def find(cls, name: str) -> Self | None:
        """The adapter that `name` is, or None if it is a whole model."""
        return cls(name) if (hub.fetch_description(name) / ADAPTER_FILE).is_file() else None

    @property
    def base(self) -> str:
        """The folder or hub id of the model that it adapts."""
        base = self.options.get("base_model_name_or_path")
        if not (base and isinstance(base, str)) or (Path(base).is_absolute() and not Path(base).is_dir()):
            raise ValueError(
                f"The base model of {self.name}, {base!r}, is not there; "
                f"set base_model_name_or_path in its {ADAPTER_FILE}."
            )
        return base

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return read_tensors(self.folder / ADAPTER_WEIGHTS_FILE)[0]
