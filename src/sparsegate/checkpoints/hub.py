"""Files on the Hugging Face hub, with its faults told in plain words. Its client loads only where it is used."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, cast


def download(repo: str, files: list[str], revision: str | None = None, *, quiet: bool = False) -> Path:
    """Fetch the files that match some patterns, and give their snapshot: a folder that is named for its commit."""
    import huggingface_hub
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    with _explained(repo):
        bar = NoBar if quiet else None  # the hub draws its bars even when every file is cached
        return Path(huggingface_hub.snapshot_download(repo, allow_patterns=files, revision=revision, tqdm_class=bar))


def list_files(repo: str, revision: str | None) -> tuple[Path, list[str]]:
    """A snapshot, and the names of its commit's files or, if the hub does not answer, of those fetched before."""
    import huggingface_hub

    try:
        with _explained(repo):
            files = huggingface_hub.model_info(repo, revision=revision).siblings or []
    except OSError:
        snapshot = download(repo, [], revision, quiet=True)  # which says what is wrong, unless it is cached
        return snapshot, [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*")]
    # Every repository has this file, and the client warns of patterns that match none.
    return download(repo, [".gitattributes"], revision, quiet=True), [file.rfilename for file in files]


@contextmanager
def open_file(repo: str, snapshot: Path, name: str) -> Iterator[BinaryIO]:
    """Read parts of a file without fetching the rest. A reader's own `ValueError` passes through."""
    import huggingface_hub

    with _explained(repo, ValueError), huggingface_hub.HfFileSystem().open(f"{repo}@{snapshot.name}/{name}") as file:
        yield cast(BinaryIO, file)


@contextmanager
def _explained(repo: str, *passing: type[Exception]) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except passing:
        raise
    except errors.HFValidationError:
        raise FileNotFoundError(f"{repo} does not exist; give a model's folder or a hub id.") from None
    except errors.LocalEntryNotFoundError as error:
        raise FileNotFoundError(
            f"{repo} is not a folder here, and could not be fetched from the hub; check the name and the network."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{repo} is neither a folder here nor an open model on the hub; check the name, or run: hf auth login"
        ) from error
    except Exception as error:  # a broken transfer raises the types of whichever client made it
        raise OSError(
            f"The download of {repo} failed ({error}); check the network and the disk's room, and try again."
        ) from error
