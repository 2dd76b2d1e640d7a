"""The files of a stored model, in a folder or on the hub. Everything that opens a model begins here."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from sparsegate.checkpoints import hub
from sparsegate.checkpoints.limits import read_config_file
from sparsegate.kernels.quantization import FORMATS
from sparsegate.models.storage import ADAPTER_FILE, CONFIG_FILE, WEIGHTS_FILE, read_json
from sparsegate.models.tensors import LazyTensor, TensorSpec, read_safetensors
from sparsegate.models.tokenizer_files import TOKENIZER_FILES

if TYPE_CHECKING:
    from sparsegate.checkpoints.gguf import GgufModel

INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"

_TAGGED = re.compile(r"([\w.-]+/[\w.-]+):([\w./-]+)")


class Source:
    """A model or an adapter of any family. Making one fetches only small files, so that a refusal costs no download.

    Args:
        name: a folder or a hub id; or a GGUF file, by its path or as `repo:Q4_K_M`.
        revision: a branch, tag or commit on the hub.
        files: patterns of the files to fetch beside the config.

    Attributes:
        config: what its config.json holds, or an adapter's adapter_config.json.
        is_ours: whether it is in our own format, as a GGUF file is once its header has been read.
    """

    gguf: "GgufModel | None" = None

    def __init__(
        self, name: str, revision: str | None = None, files: Sequence[str] = (INDEX_FILE, *TOKENIZER_FILES)
    ) -> None:
        self.name, self.revision, self._repo = name, revision, None if Path(name).exists() else name
        if is_gguf(name):
            self._open_gguf()
            return
        wanted = [CONFIG_FILE, ADAPTER_FILE, *files]
        self.folder = hub.download(name, wanted, revision, quiet=True) if self._repo else Path(name)
        self.is_adapter = (self.folder / ADAPTER_FILE).is_file()
        self.config_file = self.folder / (ADAPTER_FILE if self.is_adapter else CONFIG_FILE)
        if not self.config_file.is_file():
            raise FileNotFoundError(
                f"{name} holds no {CONFIG_FILE}; give a model's folder or hub id, a run once it has a checkpoint, "
                "or a GGUF file, by its path or as repo:Q4_K_M."
            )
        self.config = read_config_file(self.config_file)
        self.is_ours = "format_version" in self.config

    @property
    def has_weights(self) -> bool:
        """Whether they are on this machine."""
        return all((self.folder / name).is_file() for name in self.weight_files())

    def fetch(self, patterns: Sequence[str], *, quiet: bool = False) -> None:
        """Add files of the same revision to `folder`."""
        if self._repo:
            hub.download(self._repo, list(patterns), revision=self.folder.name, quiet=quiet)

    def tensors(self) -> dict[str, LazyTensor]:
        """Fetch the weights and read their headers. The names are the stored ones."""
        if not self.has_weights:
            self.fetch(self.weight_files())
        if self.gguf:
            return dict(self.gguf.weights)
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
        if self.gguf:
            return self.gguf.files
        if self.is_adapter:
            return [ADAPTER_WEIGHTS_FILE]
        if (self.folder / WEIGHTS_FILE).exists() or not index.exists():
            return [WEIGHTS_FILE]
        places = read_json(index).get("weight_map")
        if not isinstance(places, dict) or any(Path(str(name)).name != name for name in places.values()):
            raise ValueError(f"{index} does not map weights to files beside it; copy it again.")
        return sorted(set(places.values()))

    def _open_gguf(self) -> None:
        from sparsegate.checkpoints.gguf import GgufModel, tagged_file  # the gguf package loads only where it is used

        if self._repo and (tagged := _TAGGED.fullmatch(self.name)):
            self._repo = tagged[1]
            self.folder, names = hub.list_files(self._repo, self.revision)
            file = tagged_file(names, tagged[2], self._repo)
        else:
            self._repo, self.folder, file = None, Path(self.name).parent, Path(self.name).name
        self.gguf = GgufModel(self.name, self.folder, file, self._repo)
        self.config_file, self.config = self.folder / self.gguf.files[0], self.gguf.config.model_dump(mode="json")
        self.is_adapter, self.is_ours = False, True


def is_gguf(name: str) -> bool:
    """Whether a model's name is that of a GGUF file, here or on the hub. Ollama's files have no suffix."""
    has_suffix = (path := Path(name)).suffix.lower() == ".gguf"
    if path.is_file():
        with path.open("rb") as file:
            return has_suffix or file.read(4) == b"GGUF"
    return not path.exists() and (has_suffix or bool(_TAGGED.fullmatch(name)))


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
