"""A GGUF model as a config, weights and a tokenizer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from sparsegate.checkpoints import hub
from sparsegate.checkpoints.families import UnsupportedError, family_of
from sparsegate.checkpoints.gguf.architectures import architecture_of, llama3_scaling, transformers_config
from sparsegate.checkpoints.gguf.container import StoredTensor, read_headers
from sparsegate.checkpoints.gguf.naming import split_names
from sparsegate.checkpoints.gguf.vocabulary import read_tokenizer
from sparsegate.checkpoints.gguf.weights import arrange, joined_spec, lazy_weights
from sparsegate.models.storage import reading
from sparsegate.models.tensors import LazyTensor


class GgufModel:
    """The model in a file, or in the split files that it is one of. Making one reads their headers, and fetches none.

    Args:
        name: the model's, for messages.
        file: its name in `folder`.
        repo: the repository on the hub that `folder` is a snapshot of.

    Attributes:
        files: their names in `folder`.
        specs: of the decoder's weights.
    """

    def __init__(self, name: str, folder: Path, file: str, repo: str | None = None) -> None:
        self._folder, self._repo, self.files = folder, repo, split_names(file)
        metadata, tensors = read_headers([folder / each for each in self.files], self._open)
        with self._explained(name):
            stated = transformers_config(metadata, tensors)
            if divisors := tensors.pop("rope_freqs.weight", None):
                stated["rope_scaling"] = llama3_scaling(self._bytes(divisors), stated["rope_theta"])
            family = family_of(stated)
            config = family.read_config(stated)
            self.config = config.model_copy(update={"transformers_config": family.write_config(config)})
            self._arranged = arrange(tensors, config, permuted=architecture_of(metadata).permuted)
            self.tokenizer = read_tokenizer(metadata)
        self.model_type = family.model_type
        self.specs = {name: joined_spec(parts) for name, parts in self._arranged.items()}

    @cached_property
    def weights(self) -> dict[str, LazyTensor]:
        """Once the files are in `folder`."""
        return lazy_weights(self._arranged)

    def _open(self, path: Path) -> AbstractContextManager[BinaryIO]:
        if path.is_file():
            return path.open("rb")
        if self._repo:
            return hub.open_file(self._repo, self._folder, path.relative_to(self._folder).as_posix())
        way_out = "put all the parts of the model in one folder" if len(self.files) > 1 else "check the path"
        raise FileNotFoundError(f"{path} does not exist; {way_out}.")

    def _bytes(self, tensor: StoredTensor) -> bytes:
        with self._open(tensor.path) as handle:
            handle.seek(tensor.offset)
            return handle.read(tensor.nbytes)

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        """No `UnsupportedError` leaves, since transformers is no fallback for these files."""
        try:
            yield
        except UnsupportedError as error:
            raise ValueError(f"{name} cannot be loaded, because {error}; give the original checkpoint.") from None
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:  # a key of any type
            with reading(self._folder / self.files[0]):
                raise ValueError(f"it lacks {error}" if isinstance(error, KeyError) else error) from error
