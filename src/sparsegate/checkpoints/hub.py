"""Finding a model's files, in a folder or on the hub."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sparsegate.checkpoints.tensors import INDEX_FILE, weight_files
from sparsegate.models.storage import ADAPTER_FILE, CONFIG_FILE
from sparsegate.models.tokenizer_files import TOKENIZER_FILES


def fetch_description(
    name: str, files: Sequence[str] = (INDEX_FILE, *TOKENIZER_FILES), revision: str | None = None
) -> Path:
    """A folder with the model's config and small `files`. They come first, so that a refusal costs no download."""
    wanted = [CONFIG_FILE, ADAPTER_FILE, *files]
    folder = Path(name) if Path(name).exists() else _download(name, wanted, revision, quiet=True)
    if not ((folder / CONFIG_FILE).is_file() or (folder / ADAPTER_FILE).is_file()):
        raise FileNotFoundError(
            f"{name} holds no {CONFIG_FILE}; give a model's folder or hub id, or a run once it has a checkpoint."
        )
    return folder


def has_weights(folder: Path) -> bool:
    return all((folder / file).is_file() for file in weight_files(folder))


def fetch_weights(name: str, folder: Path) -> None:
    if not has_weights(folder):
        fetch_more(name, folder, weight_files(folder))


def fetch_more(name: str, folder: Path, patterns: Sequence[str], *, quiet: bool = False) -> None:
    """Add files, of the same revision, to the folder that `fetch_description` gave."""
    if not Path(name).exists():
        _download(name, list(patterns), revision=folder.name, quiet=quiet)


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
