"""Files that are whole or absent, and faults in them that are told in plain words."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, PositiveInt, ValidationError
from safetensors import SafetensorError

from sparsegate.layers.validation import explain

FORMAT_VERSION = 2
STAGING = ".staging"
LOCK = ".sparsegate-lock"
CONFIG_FILE = "config.json"
ADAPTER_FILE = "adapter_config.json"
WEIGHTS_FILE = "model.safetensors"
_CONFIGS = (CONFIG_FILE, ADAPTER_FILE)
_MOVING = ".moving"


class _Versioned(BaseModel):
    format_version: PositiveInt


@contextmanager
def output_folder(folder: Path, marker: str | None = None) -> Iterator[Path]:
    """Hold a new or empty folder for this process alone. Every writer begins here, and then writes through `staged`.

    Args:
        marker: a file that shows the folder to be the caller's own, so that it need not be empty.
    """
    with _locked(folder):
        if marker not in (found := visible_names(folder)):
            leftovers = _half_moved(folder)
            if foreign := [name for name in found if name not in leftovers]:
                raise FileExistsError(f"{folder} already holds {foreign[0]}; choose a new or empty folder.")
            for entry in map(folder.joinpath, leftovers):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
            shutil.rmtree(folder / STAGING, ignore_errors=True)
        yield folder


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold `folder` for this process alone. The system frees the lock when a process dies, however it dies.

    The folders that had to be made are removed again if they stay empty.
    """
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file; choose a new or empty folder.")
    made = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise BlockingIOError(f"Another run is writing to {folder}; wait for it or choose another folder.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # while it is held, or it might be the next process's lock that goes
            (folder / LOCK).unlink()
        lock.release()
        for each in made:
            with suppress(OSError):
                each.rmdir()


def visible_names(folder: Path) -> list[str]:
    """What a folder holds. One with only hidden entries, such as .git or .DS_Store, counts as empty."""
    return sorted(entry.name for entry in folder.iterdir() if not entry.name.startswith("."))


@contextmanager
def staged(folder: Path, last: str | tuple[str, ...] = _CONFIGS) -> Iterator[Path]:
    """Yield a scratch folder, whose files replace their namesakes in `folder` once all are written.

    A kill or a full disk leaves each file of `folder` whole, old or new. The file named `last` moves last, so that it
    can stand for the rest.
    """
    scratch, final = folder / STAGING, (last,) if isinstance(last, str) else last
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        files = sorted((file for file in scratch.rglob("*") if file.is_file()), key=lambda file: file.name in final)
        for file in files:
            file.chmod(scratch.stat().st_mode & 0o666)  # safetensors ignores the umask
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        (scratch / _MOVING).write_text("\n".join(visible_names(scratch)), encoding="utf-8")
        for file in files:
            target = folder / file.relative_to(scratch)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
    except (OSError, SafetensorError) as error:
        # A failed write names no file.
        raise OSError(f"Could not write in {folder}: {error}") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _half_moved(folder: Path) -> list[str]:
    """The entries of `folder` that a `staged` write put there, if it was killed before its config moved."""
    listing = folder / STAGING / _MOVING
    if not (listing.exists() and any(listing.with_name(name).exists() for name in _CONFIGS)):
        return []
    return [name for name in visible_names(folder) if name in listing.read_text("utf-8").split("\n")]


def write_json(file: Path, value: Any) -> None:
    with staged(file.parent) as scratch:
        (scratch / file.name).write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Name the file in a fault of its format."""
    try:
        yield
    except (SafetensorError, ValueError) as error:
        raise ValueError(f"{file} is cut short or damaged ({error}); copy it again from its source.") from error


def read_json(file: Path) -> dict[str, Any]:
    with reading(file):
        if not isinstance(values := json.loads(file.read_bytes()), dict):
            raise ValueError("it holds no JSON object")
    return values


def read_description[Model: BaseModel](file: Path, kind: type[Model]) -> Model:
    """Read a JSON file that carries a `format_version`."""
    values = read_json(file)
    try:
        version = _Versioned.model_validate(values).format_version
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{file} has format_version {version}, but this sparsegate reads up to {FORMAT_VERSION}; upgrade it."
            )
        return kind.model_validate(values)
    except ValidationError as error:
        raise ValueError(f"{file} is damaged or is not sparsegate's: {explain(error)}") from error
