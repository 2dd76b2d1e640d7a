"""Which files the paths of a command stand for."""

import hashlib
import logging
import mimetypes
import os
import re
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import filterfalse
from pathlib import Path

from sparsegate.data.documents import check_first_rows
from sparsegate.data.rows import has_rows
from sparsegate.models.storage import LOCK
from sparsegate.textfiles import format_of, is_text

log = logging.getLogger(__name__)

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_ABOUT_DATA = re.compile(r"(readme|licen[cs]e|notice|citation|changelog)([._-].*)?", re.IGNORECASE)
_DATASETS_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
# The words by which the hub tells a dataset's splits, in a file's path.
_SPLIT = re.compile(r"(?:^|[-._/0-9])(?:(train|training)|validation|valid|dev|val|test|testing|eval)(?=[-._/0-9]|$)")
_TEXT_SUFFIXES = {".txt", ".raw", ".tokens"}
_ALSO_SETTINGS = {".json", ".csv", ".tsv"}
_MEDIA = ("image/", "audio/", "video/", "font/")
_NEVER_DATA = {".pyc", ".so", ".o", ".a", ".dll", ".dylib", ".exe", ".class", ".webp", ".ttf", ".woff", ".woff2"}
_LFS_POINTER = b"version https://git-lfs."


def standard_library() -> list[Path]:
    """List text that every Python has: the source of its standard library."""
    root = Path(sysconfig.get_path("stdlib"))
    # Left out: tables, and the parts that distributions package apart.
    unwanted = {"encodings", "pydoc_data", "site-packages", "test", "idlelib", "lib2to3", "tkinter", "turtledemo"}
    files = [*root.glob("[!_]*.py"), *(file for file in root.glob("*/*.py") if file.parent.name not in unwanted)]
    if not files:
        raise FileNotFoundError(f"This Python has no source files in {root}; give text files to train on.")
    return sorted(files)


def as_paths(data: Paths) -> list[Path]:
    return [Path(data)] if isinstance(data, str | os.PathLike) else [Path(path) for path in data]


def check_paths(paths: Iterable[Path]) -> None:
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist; give files or folders of data.")
        if not (path.is_file() or path.is_dir()):
            raise ValueError(f"{path} is a pipe or a device, which cannot be read twice; save its text to a file.")


def find_files(data: Paths, column: str | None = None, *, held_out: bool = False) -> list[Path]:
    """List the files that are named, and the data under the folders that are named.

    Args:
        column: as for `read_documents`.
        held_out: of a folder with splits, take those for validation and testing, and not the one for training.
    """
    check_paths(paths := as_paths(data))
    files: dict[Path, Path] = {}
    for path in paths:
        for file in _data_under(path, column, held_out=held_out) if path.is_dir() else [path]:
            if _starts_with(file, _LFS_POINTER):
                raise ValueError(f"{file} is a pointer of Git LFS, and not the data; run `git lfs pull` in its folder.")
            files.setdefault(file.resolve(), file)  # a link keeps its own name, whose suffix tells its format
    if not files:
        raise ValueError(f"There is no data in {', '.join(map(str, paths))}; give files of text or of rows.")
    if column is not None and not any(map(has_rows, files.values())):
        raise ValueError(f"column={column!r} is for JSON, CSV and Parquet, but the data is plain text; leave it out.")
    return list(files.values())


def without_copies(files: Sequence[Path]) -> list[Path]:
    """Keep the first of the files that hold the same bytes. A copy would put held-out text among the training rows."""
    originals: dict[bytes, Path] = {}
    copies = []
    for file in files:
        with file.open("rb") as handle:
            original = originals.setdefault(hashlib.file_digest(handle, "sha256").digest(), file)
        if original != file:
            copies.append(f"{file.name} of {original.name}")
    _note(copies, "that are copies")
    return list(originals.values())


def _data_under(folder: Path, column: str | None, *, held_out: bool) -> list[Path]:
    found = [file for file in _walk(folder) if file.name not in _DATASETS_METADATA]
    for_training = {file: _is_for_training(file.relative_to(folder)) for file in found}
    if {True, False} <= set(for_training.values()):
        # A file that names no split goes with the training data.
        found = _without(found, lambda file: (for_training[file] is False) != held_out, "of other splits")

    faults = {file: fault for file in found if (fault := _fault(file, column))}
    unread = [file for file in faults if _may_hold_data(file)]
    files = [file for file in found if file not in faults]

    has_splits = any(split is not None for split in for_training.values())
    has_card = _starts_with(folder / "README.md", b"---")
    # In a folder of plain text, a README is text like the rest.
    if has_splits or has_card or unread or any(map(has_rows, files)):
        files = _without(files, _is_about_data, "that describe the data")
    if has_card and 2 * _size(filter(_has_data_suffix, files)) > _size(files):
        files = _without(files, lambda file: not _has_data_suffix(file), "that come with the dataset")

    if (skipped := _size(unread)) > _size(files):
        raise ValueError(
            f"Most of {folder} ({skipped:,} of {skipped + _size(files):,} bytes) cannot be read as data. "
            f"{faults[max(unread, key=lambda file: file.stat().st_size)]} "
            "If such files are not data, move them away or name the files to read."
        )
    _note([file.name for file in faults], "that hold neither text nor rows of data")
    return files


def _without(files: list[Path], is_unwanted: Callable[[Path], bool], kind: str) -> list[Path]:
    _note([file.name for file in filter(is_unwanted, files)], kind)
    return list(filterfalse(is_unwanted, files))


def _has_data_suffix(file: Path) -> bool:
    return format_of(file) in _TEXT_SUFFIXES or has_rows(file)


def _is_for_training(path: Path) -> bool | None:
    """Whether a path names the training split or a held-out one; None if it names neither."""
    matches = (_SPLIT.search(part.lower()) for part in reversed(path.parts))
    match = next(filter(None, matches), None) if _has_data_suffix(path) else None
    return None if match is None else match[1] is not None


def _fault(file: Path, column: str | None) -> str | None:
    """Say why a file in a folder is not data. JSON and CSV files may well be settings or results."""
    if not has_rows(file):
        return None if is_text(file) else f"{file} is not text; unpack it or convert it."
    if format_of(file) in _ALSO_SETTINGS:
        try:
            check_first_rows(file, column)
        except ValueError as error:
            return str(error)
    return None


def _may_hold_data(file: Path) -> bool:
    return format_of(file) not in _NEVER_DATA and not (mimetypes.guess_type(file.name)[0] or "").startswith(_MEDIA)


def _is_about_data(file: Path) -> bool:
    is_loading_script = file.name == f"{file.resolve().parent.name}.py"
    return is_loading_script or (not has_rows(file) and _ABOUT_DATA.fullmatch(file.name) is not None)


def _starts_with(file: Path, start: bytes) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as handle:
        return handle.read(len(start)) == start


def _size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _note(names: Sequence[str], kind: str) -> None:
    if names:
        log.warning("Skipping %d file(s) %s, such as %s.", len(names), kind, ", ".join(names[:3]))


def _walk(folder: Path) -> Iterator[Path]:
    seen = set()
    for parent, children, names in os.walk(folder, onerror=_raise, followlinks=True):
        if (real := Path(parent).resolve()) in seen:  # links may lead in a circle
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(c for c in children if not c.startswith(".") and not _is_our_output(Path(parent, c)))
        for file in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if file.is_file():
                yield file
            elif has_rows(file) and not file.exists():
                raise FileNotFoundError(f"{file} is a link to a file that is not there; fetch it, or remove the link.")


def _is_our_output(folder: Path) -> bool:
    return (folder / LOCK).exists() or any(folder.glob("sparsegate-*.json"))


def _raise(error: OSError) -> None:
    raise error
