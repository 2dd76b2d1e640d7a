"""Tensors that are read or made only when they are needed, and safetensors files of them."""

import json
import math
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors import safe_open
from torch import Tensor

from sparsegate.models.storage import reading

OnProgress = Callable[[int, int], None]
"""Called with the bytes of weights written so far, and their total."""

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20


class TensorSpec(NamedTuple):
    """A tensor without its numbers."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


class WeightsFile:
    """An open file. One that is moved or replaced reads as before; one that is written into raises an error."""

    def __init__(self, path: Path) -> None:
        self.path, self.handle, self._seeking = path, path.open("rb", buffering=0), threading.Lock()
        weakref.finalize(self, self.handle.close)
        self.size, self._modified = self._version()

    @cached_property
    def mapping(self) -> mmap.mmap:
        return mmap.mmap(self.handle.fileno(), 0, access=mmap.ACCESS_COPY)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Any number of threads may call this at once."""
        while buffer and (count := self._read_some(buffer, offset)):
            buffer, offset = buffer[count:], offset + count
        if self._version() != (self.size, self._modified):
            raise ValueError(f"{self.path} changed while it was being read; wait until it is whole, and try again.")

    def _read_some(self, buffer: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.handle.fileno(), [buffer[: 1 << 30]], offset)  # macOS refuses 2 GiB
        with self._seeking:
            self.handle.seek(offset)
            return self.handle.readinto(buffer)

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self.handle.fileno())
        return status.st_size, status.st_mtime_ns


class Extent(NamedTuple):
    """A run of bytes in a file."""

    file: WeightsFile
    offset: int
    nbytes: int


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A tensor's spec, and a way to get its numbers.

    Attributes:
        pieces: gives consecutive runs of its rows, so that no more than one need be in memory.
        extents: where its bytes lie, in order, if files hold them just as they are.
    """

    spec: TensorSpec
    pieces: Callable[[], Iterable[Tensor]]
    extents: tuple[Extent, ...] = ()

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(TensorSpec.of(tensor), lambda: [tensor])

    @classmethod
    def stored(cls, spec: TensorSpec, extent: Extent) -> Self:
        return cls(spec, lambda: [_read(spec, [extent])], (extent,))

    @classmethod
    def cat(cls, parts: Sequence["LazyTensor"], spec: TensorSpec) -> Self:
        """The rows of the parts, laid end to end."""
        as_stored = all(part.extents and part.spec.dtype == spec.dtype for part in parts)
        extents = tuple(extent for part in parts for extent in part.extents) if as_stored else ()
        return cls(spec, lambda: (piece.to(spec.dtype) for part in parts for piece in part.pieces()), extents)

    def view(self, shape: tuple[int, ...]) -> Self:
        return replace(self, spec=self.spec._replace(shape=shape))

    def convert(self, spec: TensorSpec, function: Callable[[Tensor], Tensor]) -> "LazyTensor":
        """Apply a function, under which each row stands alone, a piece at a time."""
        return LazyTensor(spec, lambda: map(function, self.pieces()))

    def scaled(self, factor: float) -> "LazyTensor":
        """In float64, so that only a later cast rounds."""
        return self.convert(self.spec._replace(dtype=torch.float64), lambda piece: piece.double() * factor)

    def select(self, axis: int, indices: Tensor) -> "LazyTensor":
        shape = (*self.spec.shape[:axis], len(indices), *self.spec.shape[axis + 1 :])
        return LazyTensor(self.spec._replace(shape=shape), lambda: [self.read().index_select(axis, indices)])

    def read(self) -> Tensor:
        """The whole tensor. No later change to a file can reach it."""
        if self.extents:
            return _read(self.spec, self.extents)
        whole, start = None, 0
        for piece in self.pieces():
            if whole is None and piece.numel() == math.prod(self.spec.shape):
                return piece.reshape(self.spec.shape)
            whole = _allocate(self.spec) if whole is None else whole
            whole.view(-1)[start : start + piece.numel()] = piece.flatten()
            start += piece.numel()
        assert whole is not None
        return whole

    def map(self) -> Tensor:
        """The tensor over its file's own pages where it can be, for a caller that copies a part and drops the rest."""
        if len(self.extents) != 1 or not self.spec.nbytes:
            return self.read()
        file, offset, nbytes = self.extents[0]
        pages = memoryview(file.mapping)[offset : offset + nbytes]
        return torch.frombuffer(pages, dtype=self.spec.dtype).view(self.spec.shape)


def _allocate(spec: TensorSpec) -> Tensor:
    """Faulting in small pages takes longer than reading the file into them."""
    if spec.nbytes < _HUGE_PAGE:
        return torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
    pages = mmap.mmap(-1, spec.nbytes, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # not every system has them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=spec.dtype).view(spec.shape)


def _read(spec: TensorSpec, extents: Iterable[Extent]) -> Tensor:
    rest = _bytes_of(tensor := _allocate(spec))
    for file, offset, nbytes in extents:
        file.read_into(rest[:nbytes], offset)
        rest = rest[nbytes:]
    return tensor


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")


def read_safetensors(path: Path) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """Read a file's header: its tensors and its metadata."""
    file, specs, tensors = WeightsFile(path), {}, {}
    with reading(path), safe_open(path, "pt", backend="pread") as header:
        metadata = header.metadata() or {}
        for name in header.offset_keys():
            entry = header.get_slice(name)
            specs[name] = tuple(entry.get_shape()), entry.get_dtype()
    offset = file.size  # the library has checked that the tensors fill the file to its end, without gaps
    for name, (shape, code) in reversed(specs.items()):
        if code not in _DTYPES:
            raise ValueError(f"{name} of {path} is in {code}, which sparsegate cannot read; give the original model.")
        spec = TensorSpec(shape, _DTYPES[code])
        offset -= spec.nbytes
        tensors[name] = LazyTensor.stored(spec, Extent(file, offset, spec.nbytes))
    return dict(sorted(tensors.items())), metadata


def write_safetensors(
    path: Path,
    tensors: Mapping[str, LazyTensor],
    metadata: Mapping[str, str],
    on_progress: OnProgress = lambda done, total: None,
) -> None:
    """Write a file a piece at a time. The library would need all the tensors at once."""
    names = sorted(tensors, key=lambda name: -tensors[name].spec.dtype.itemsize)  # keeps each tensor aligned
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    done, total = 0, 0
    for name in names:
        spec = tensors[name].spec
        header[name] = {"dtype": _CODES[spec.dtype], "shape": spec.shape, "data_offsets": [total, total + spec.nbytes]}
        total += spec.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % _CACHE_LINE)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for piece in tensors[name].pieces():
                done += file.write(_bytes_of(piece.detach().cpu()))
                on_progress(done, total)
    assert done == total
