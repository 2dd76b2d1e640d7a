"""Opening the text files that people save."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import chardet

_SAMPLE = 1 << 16
# A legacy encoding can only be guessed, and a wrong guess garbles text with no error.
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")


def _open_zstd(file: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(file, "zstd")


_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def format_of(file: Path) -> str:
    """The suffix that tells a file's format, in lower case: `.jsonl` for `a.JSONL.gz`."""
    return (Path(file.stem) if file.suffix.lower() in _DECOMPRESSORS else file).suffix.lower()


@contextmanager
def open_bytes(file: Path) -> Iterator[BinaryIO]:
    """Open a file, and decompress it if its suffix says so."""
    decompress = _DECOMPRESSORS.get(file.suffix.lower())
    with decompress(file) if decompress else file.open("rb") as handle:
        try:
            yield handle
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"{file} is cut short or damaged ({error}); copy it again from its source.") from error


def _detect(file: Path) -> chardet.DetectionDict:
    with open_bytes(file) as handle:
        return chardet.detect(handle.read(_SAMPLE), include_encodings=_UNICODE, no_match_encoding="utf-8")


def is_text(file: Path) -> bool:
    return _detect(file)["encoding"] is not None


@contextmanager
def open_text(file: Path) -> Iterator[TextIO]:
    """Open a file in the encoding that it was saved in, without its byte-order mark and with \\n for every line end."""
    found = _detect(file)
    # chardet names neither an encoding nor a format for text with many control codes, such as a log in colour.
    if found["encoding"] is None and found["mime_type"] != "application/octet-stream":
        raise ValueError(f"{file} is not a text file but {found['mime_type']}; unpack it or convert it to text.")
    try:
        with open_bytes(file) as handle, io.TextIOWrapper(handle, found["encoding"] or "utf-8") as text:
            yield text
    except UnicodeDecodeError as error:
        bad = error.object[max(error.start - 20, 0) : error.end + 20]
        raise ValueError(
            f"{file} holds {bad!r}, which is not {error.encoding.upper()}. It is binary, damaged, or in an older "
            "encoding that its bytes do not tell; save it as UTF-8."
        ) from None
