"""The files of a stored model, in a folder or on the hub. Everything that opens a model begins here."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from sparsegate.checkpoints.limits import read_config_file
from sparsegate.kernels.quantization import FORMATS
from sparsegate.models.storage import ADAPTER_FILE, CONFIG_FILE, WEIGHTS_FILE, read_json
from sparsegate.models.tensors import LazyTensor, TensorSpec, read_safetensors
from sparsegate.models.tokenizer_files import TOKENIZER_FILES

INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"


class Source:
    """A model or an adapter of any family. Making one fetches only small files, so that a refusal costs no download.

    Args:
        name: a folder or a hub id.
        revision: a branch, tag or commit on the hub.
        files: patterns of the files to fetch beside the config.

    Attributes:
        config: what its config.json holds, or an adapter's adapter_config.json.
        is_ours: whether it is in our own format.
    """

    def __init__(
        self, name: str, revision: str | None = None, files: Sequence[str] = (INDEX_FILE, *TOKENIZER_FILES)
    ) -> None:
        self.name, self.revision, self._is_local = name, revision, Path(name).exists()
        wanted = [CONFIG_FILE, ADAPTER_FILE, *files]
        self.folder = Path(name) if self._is_local else _download(name, wanted, revision, quiet=True)
        self.is_adapter = (self.folder / ADAPTER_FILE).is_file()
        self.config_file = self.folder / (ADAPTER_FILE if self.is_adapter else CONFIG_FILE)
        if not self.config_file.is_file():
            raise FileNotFoundError(
                f"{name} holds no {CONFIG_FILE}; give a model's folder or hub id, or a run once it has a checkpoint."
            )
        self.config = read_config_file(self.config_file)
        self.is_ours = "format_version" in self.config

    @property
    def has_weights(self) -> bool:
        """Whether they are on this machine."""
        return all((self.folder / name).is_file() for name in self.weight_files())

    def fetch(self, patterns: Sequence[str], *, quiet: bool = False) -> None:
        """Add files of the same revision to `folder`."""
        if not self._is_local:
            _download(self.name, list(patterns), revision=self.folder.name, quiet=quiet)

    def tensors(self) -> dict[str, LazyTensor]:
        """Fetch the weights and read their headers. The names are the stored ones."""
        if not self.has_weights:
            self.fetch(self.weight_files())
        tensors: dict[str, LazyTensor] = {}
        for path in map(self.folder.joinpath, self.weight_files()):
            if not path.is_file():
                raise FileNotFoundError(f"{path} is missing; give a whole checkpoint, with its weights in safetensors.")
            tensors |= read_safetensors(path)[0]
        if self.config.get("format_version") == 1:
            return {name: _from_version_1(tensor) for name, tensor in tensors.items()}
        return tensors

    def weight_files(self) -> list[str]:
        """Their names. They need not be on this machine yet."""
        index = self.folder / INDEX_FILE
        if self.is_adapter:
            return [ADAPTER_WEIGHTS_FILE]
        if (self.folder / WEIGHTS_FILE).exists() or not index.exists():
            return [WEIGHTS_FILE]
        places = read_json(index).get("weight_map")
        if not isinstance(places, dict) or any(Path(str(name)).name != name for name in places.values()):
            raise ValueError(f"{index} does not map weights to files beside it; copy it again.")
        return sorted(set(places.values()))


def _from_version_1(tensor: LazyTensor) -> LazyTensor:
    """Version 1 told a format by its dtype, and ended each row with a spare byte for every 32 numbers of padding."""
    shape, dtype, _ = tensor.spec
    if dtype not in (torch.int8, torch.uint8) or not shape:
        return tensor
    format = FORMATS["int8" if dtype == torch.int8 else "int4"]
    blocks, spare = divmod(shape[-1], format.block_bytes)
    if not blocks or spare > 3:
        return tensor  # and no model will take it
    spec = TensorSpec((*shape[:-1], 128 * blocks - 32 * spare), torch.float32, format)
    return LazyTensor.stored(spec, *tensor.extents)


def _download(name: str, files: list[str], revision: str | None = None, *, quiet: bool = False) -> Path:
    import huggingface_hub
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    try:
        bar = NoBar if quiet else None  # the hub draws its bars even when every file is cached
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=files, revision=revision, tqdm_class=bar))
    except huggingface_hub.errors.HFValidationError:
        raise FileNotFoundError(f"{name} does not exist; give a model's folder or a hub id.") from None
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        raise FileNotFoundError(
            f"{name} is not a folder here, and could not be fetched from the hub; check the name and the network."
        ) from error
    except huggingface_hub.errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{name} is neither a folder here nor an open model on the hub; check the name, or run: hf auth login"
        ) from error
    except Exception as error:  # a broken transfer raises the types of whichever client made it
        raise OSError(
            f"The download of {name} failed ({error}); check the network and the disk's room, and try again."
        ) from error
