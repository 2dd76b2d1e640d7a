"""The one writer of model folders."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sparsegate.models.config import DecoderConfig
from sparsegate.models.storage import CONFIG_FILE, WEIGHTS_FILE, staged
from sparsegate.models.tensors import LazyTensor, OnProgress, write_safetensors
from sparsegate.models.tokenizer import Tokenizer
from sparsegate.models.tokenizer_files import TokenizerFiles


class LazyCheckpoint(NamedTuple):
    """What a model's folder is to hold. Its tensors are made one at a time, as the file takes them."""

    config: dict[str, Any]
    tensors: Mapping[str, LazyTensor]
    tokenizer: Tokenizer | TokenizerFiles | None
    config_file: str = CONFIG_FILE
    weights_file: str = WEIGHTS_FILE

    def write(self, folder: Path, on_progress: OnProgress = lambda done, total: None) -> None:
        """Fill a folder that `output_folder` holds. It has its config only once it is whole."""
        size = sum(tensor.spec.nbytes for tensor in self.tensors.values())
        with staged(folder) as scratch:
            if size > (free := shutil.disk_usage(folder).free):
                raise OSError(f"the model takes {size / 1e6:,.1f} MB, and the disk has {free / 1e6:,.1f}; make room.")
            write_safetensors(scratch / self.weights_file, self.tensors, {"format": "pt"}, on_progress)
            if self.tokenizer is not None:
                self.tokenizer.save(scratch)
            (scratch / self.config_file).write_text(json.dumps(self.config, indent=2) + "\n", encoding="utf-8")


def own_format(config: DecoderConfig, weights: Mapping[str, LazyTensor], tokenizer: Tokenizer | None) -> LazyCheckpoint:
    return LazyCheckpoint(config.model_dump(mode="json"), weights, tokenizer)
