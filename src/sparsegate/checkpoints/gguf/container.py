"""The headers of GGUF files: their metadata, and where their tensors lie.

The `gguf` package's reader makes arrays for every token of the vocabulary, which takes seconds, and needs a whole file.
"""

import math
import os
import struct
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from sparsegate.models.storage import reading

MAX_HEADER_BYTES = 128 << 20
MAX_ENTRIES = 1 << 22

Opener = Callable[[Path], AbstractContextManager[BinaryIO]]

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # for `struct`


class StoredTensor(NamedTuple):
    """Its shape is in torch's order, which is the reverse of the file's."""

    shape: tuple[int, ...]
    type: GGMLQuantizationType
    path: Path
    offset: int

    @property
    def nbytes(self) -> int:
        block, block_bytes = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block * block_bytes

    def split(self, rows: int) -> list["StoredTensor"]:
        """As matrices of at most so many rows each."""
        total, width = math.prod(self.shape[:-1]), self.shape[-1]
        return [
            self._replace(shape=(min(rows, total - row), width), offset=self.offset + row * self.nbytes // total)
            for row in range(0, total, rows)
        ]


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_headers(paths: Sequence[Path], open_file: Opener) -> Header:
    """Those of a model's files as one: the metadata, which the first has, and the tensors of all."""
    headers = []
    for number, path in enumerate(paths):
        with open_file(path) as handle:
            headers.append(header := read_header(handle, path))
        if (header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1) != (number, len(paths)):
            raise ValueError(
                f"{path} is not part {number + 1} of {len(paths)}, as its name implies; "
                "give a model's files their own names, which end as -00001-of-00003.gguf does."
            )
    return Header(headers[0].metadata, {name: each for header in headers for name, each in header.tensors.items()})


def read_header(handle: BinaryIO, path: Path) -> Header:
    size = handle.seek(0, os.SEEK_END)
    handle.seek(0)
    if handle.read(4) != b"GGUF":
        raise ValueError(f"{path} does not begin as a GGUF file does; copy it again from its source.")
    if (version := int.from_bytes(handle.read(4), "little")) not in (2, 3):
        raise ValueError(f"{path} states GGUF version {version}; give a little-endian file of version 2 or 3.")
    with reading(path):
        cursor = _Cursor(handle, size)
        tensor_count, key_count = cursor.count(), cursor.count()
        metadata = {cursor.text(): cursor.value() for _ in range(key_count)}
        entries = {cursor.text(): cursor.tensor() for _ in range(tensor_count)}
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1 or alignment % 8:
            raise ValueError(f"its alignment is {alignment!r:.60}")
    start = end = handle.tell() + -handle.tell() % alignment
    tensors = {}
    for name, (shape, code, offset) in sorted(entries.items(), key=lambda entry: entry[1][2]):
        if code not in GGML_QUANT_SIZES:
            raise ValueError(
                f"{name!r:.80} of {path} is of type {code}, which the gguf package does not know; "
                "upgrade that, or choose another file, such as Q4_K_M."
            )
        tensors[name] = tensor = StoredTensor(shape, GGMLQuantizationType(code), path, start + offset)
        with reading(path):
            if not shape or shape[-1] % GGML_QUANT_SIZES[tensor.type][0] or offset % alignment or tensor.offset < end:
                raise ValueError(f"its {name!r:.80} has a wrong shape or place")
            if (end := tensor.offset + tensor.nbytes) > size:
                raise ValueError(f"it has {size:,} bytes, and its {name!r:.80} ends at {end:,}")
    return Header(metadata, tensors)


class _Cursor:
    """Reads a header's values in turn."""

    def __init__(self, handle: BinaryIO, size: int) -> None:
        self._handle, self._left = handle, min(size, MAX_HEADER_BYTES) - handle.tell()

    def count(self) -> int:
        if (count := self._number("Q")) > MAX_ENTRIES:
            raise ValueError(f"its header has a list of {count:,} entries, and the limit is {MAX_ENTRIES:,}")
        return count

    def text(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode()

    def value(self) -> Any:
        is_array = (kind := self._number("I")) == GGUFValueType.ARRAY
        kind, count = (self._number("I"), self.count()) if is_array else (kind, 1)
        if kind != GGUFValueType.STRING and kind not in _SCALARS:
            raise ValueError(f"its header has a value of type {kind}")
        values = self._numbers(_SCALARS[kind], count) if kind in _SCALARS else [self.text() for _ in range(count)]
        if kind == GGUFValueType.FLOAT32 and not is_array:
            return float(str(np.float32(values[0])))  # the shortest decimal that gives it, so that 1e-5 is 1e-5 again
        return values if is_array else values[0]

    def tensor(self) -> tuple[tuple[int, ...], int, int]:
        """Its shape, its type, and its offset among the data."""
        if (dimensions := self._number("I")) > 4:
            raise ValueError(f"its header has a tensor of {dimensions} dimensions")
        return tuple(reversed(self._numbers("Q", dimensions))), self._number("I"), self._number("Q")

    def _number(self, code: str) -> int:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> list[Any]:
        return list(struct.unpack(f"<{count}{code}", self._take(count * struct.calcsize(f"<{code}"))))

    def _take(self, size: int) -> bytes:
        self._left -= size
        if self._left < 0:
            raise ValueError(f"its header runs past its end, or past {MAX_HEADER_BYTES >> 20} MiB")
        return self._handle.read(size)
