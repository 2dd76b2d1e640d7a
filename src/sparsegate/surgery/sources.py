"""The stored model that is to be reshaped, and the form that its result takes."""

import logging
from collections.abc import Mapping

from sparsegate.checkpoints import hub
from sparsegate.checkpoints.drafts import Draft, Lazy
from sparsegate.checkpoints.exporting import NoFamilyError, translated
from sparsegate.checkpoints.limits import read_stated
from sparsegate.checkpoints.tensors import Form, Stored, stored_tensors
from sparsegate.models import DecoderConfig, Tokenizer
from sparsegate.models.storage import ADAPTER_FILE, CONFIG_FILE
from sparsegate.models.tokenizer_files import TokenizerFiles

log = logging.getLogger(__name__)


class Source:
    """A folder or a hub id. Making one reads its config.json alone.

    Attributes:
        is_ours: whether it is in our own format. If not, it is a checkpoint of transformers.
    """

    def __init__(self, name: str) -> None:
        self.name, self._folder = name, hub.fetch_description(name)
        if (self._folder / ADAPTER_FILE).is_file():
            raise ValueError(f"{name} is an adapter; merge it into its base with PEFT, and give the result.")
        self.stated = read_stated(self._folder / CONFIG_FILE)
        self.is_ours = "format_version" in self.stated
        if self.stated.get("quantization_config"):
            raise ValueError(f"{name} was quantised by another tool; give its original, and quantise the result.")

    def tensors(self) -> dict[str, Lazy]:
        """Its tensors under their stored names."""
        hub.fetch_weights(self.name, self._folder)
        return {name: self._lazy(name, stored) for name, stored in stored_tensors(self._folder).items()}

    def companions(self) -> TokenizerFiles:
        return TokenizerFiles.read(self._folder)

    def _lazy(self, name: str, stored: Stored) -> Lazy:
        if stored.dtype is None:
            raise ValueError(f"{name} of {self.name} is not in 16, 32 or 64-bit floats; give the unquantised model.")
        return Lazy(Form(stored.shape, stored.dtype), lambda: [stored.read()])


def draft_of(config: DecoderConfig, weights: Mapping[str, Lazy], tokenizer: Tokenizer | None, *, native: bool) -> Draft:
    """A decoder as a checkpoint of transformers where that loses nothing, and otherwise as a folder of ours."""
    if not native and is_quantized(weights):
        log.warning("The model is quantised, so it stays in sparsegate's format. `export` widens it for transformers.")
    elif not native:
        try:
            return translated(config, weights, tokenizer)
        except NoFamilyError as error:
            log.warning("The model stays in sparsegate's format: transformers has no place for %s.", error.lacking)
    return Draft(config.model_dump(mode="json"), weights, tokenizer)


def is_quantized(weights: Mapping[str, Lazy]) -> bool:
    return any(weight.form.dtype.itemsize == 1 for weight in weights.values())
