"""The stored model that is to be reshaped, and the form that its result takes."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path

from sparsegate.checkpoints import hub
from sparsegate.checkpoints.drafts import Draft, Lazy
from sparsegate.checkpoints.exporting import NoFamilyError, translated
from sparsegate.checkpoints.limits import read_stated
from sparsegate.checkpoints.tensors import Form, Stored, stored_tensors
from sparsegate.models import DecoderConfig, Tokenizer
from sparsegate.models.storage import ADAPTER_FILE, CONFIG_FILE
from sparsegate.models.tokenizer import TOKENIZER_FILES

log = logging.getLogger(__name__)

_COMPANIONS = (
    *TOKENIZER_FILES,
    *("vocab.json", "merges.txt", "added_tokens.json", "tokenizer.model*", "tekken.json"),
    *("chat_template.json", "additional_chat_templates/*.jinja", "*processor_config.json", "LICENSE*", "NOTICE*"),
)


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

    def companions(self) -> "Companions":
        hub.fetch_more(self.name, self._folder, _COMPANIONS, quiet=True)
        return Companions(self._folder)

    def _lazy(self, name: str, stored: Stored) -> Lazy:
        if stored.dtype is None:
            raise ValueError(f"{name} of {self.name} is not in 16, 32 or 64-bit floats; give the unquantised model.")
        return Lazy(Form(stored.shape, stored.dtype), lambda: [stored.read()])


class Companions:
    """A checkpoint's tokenizer, chat templates, generation config and licence, which are copied byte for byte."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def save(self, folder: Path) -> None:
        for file in filter(Path.is_file, (file for pattern in _COMPANIONS for file in self._folder.glob(pattern))):
            copy = folder / file.relative_to(self._folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)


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
