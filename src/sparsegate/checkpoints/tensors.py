"""Safetensors files that may be larger than memory."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from sparsegate.models.memory import free_memory
from sparsegate.models.storage import WEIGHTS_FILE, read_json, reading

INDEX_FILE = f"{WEIGHTS_FILE}.index.json"

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "I64": torch.int64,
    "I8": torch.int8,
    "U8": torch.uint8,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_CACHE_LINE = 64


class Form(NamedTuple):
    """A tensor without its numbers."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class _File:
    def __init__(self, path: Path) -> None:
        self.path = path
        # A mapping would keep every page that a conversion has read.
        with reading(path):
            self.reader: Any = safe_open(path, "pt", backend="pread")

    @cached_property
    def mapping(self) -> Any:
        return safe_open(self.path, "pt")


class Stored:
    """A tensor in a file. `dtype` is None for one that no model of ours holds, such as FP8."""

    def __init__(self, file: _File, name: str) -> None:
        self._file, self._name = file, name
        header = file.reader.get_slice(name)
        self.shape, self.dtype = tuple(header.get_shape()), _DTYPES.get(header.get_dtype())

    def read(self) -> Tensor:
        with reading(self._file.path):
            return self._file.reader.get_tensor(self._name)

    def map(self) -> Tensor:
        """The tensor over the file's own pages. Writing to it leaves the file as it is.

        Linux refuses such a mapping of a file larger than its memory, so from one of those the tensor is read.
        """
        if self._file.path.stat().st_size > free_memory(torch.device("cpu")):
            return self.read()
        return self._file.mapping.get_tensor(self._name)


def weight_files(folder: Path) -> list[str]:
    """The names of a model's weight files, which need not be there yet."""
    if (folder / WEIGHTS_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [WEIGHTS_FILE]
    places = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(places, dict) or any(Path(str(name)).name != name for name in places.values()):
        raise ValueError(f"{folder / INDEX_FILE} does not map weights to files beside it; copy it again.")
    return sorted(set(places.values()))


def stored_tensors(folder: Path) -> dict[str, Stored]:
    """Read the headers of a model's weight files."""
    paths = [folder / name for name in weight_files(folder)]
    if missing := [path for path in paths if not path.is_file()]:
        raise FileNotFoundError(f"{missing[0]} is missing; give a whole checkpoint, with its weights in safetensors.")
    return {name: Stored(file, name) for file in map(_File, paths) for name in file.reader.keys()}  # noqa: SIM118


def stream_tensors(path: Path, forms: Mapping[str, Form], pieces: Callable[[str], Iterable[Tensor]]) -> None:
    """Write a safetensors file from consecutive pieces of each tensor. The library would need them all at once."""
    names = sorted(forms, key=lambda name: -forms[name].dtype.itemsize)  # keeps each tensor aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        start, end = end, end + forms[name].nbytes
        header[name] = {"dtype": _CODES[forms[name].dtype], "shape": forms[name].shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % _CACHE_LINE)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for piece in pieces(name):
                if piece.numel():
                    file.write(piece.detach().cpu().flatten().view(torch.uint8).numpy().data)
        assert file.tell() == 8 + len(text) + end
