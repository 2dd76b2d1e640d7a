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
from pydantic import BaseModel, Field, PositiveInt, TypeAdapter
from safetensors import safe_open
from torch import Tensor

from sparsegate.kernels.quantization import Format, QuantizedTensor, format_named, is_quantized, stored
from sparsegate.layers.shards import local
from sparsegate.machine.threads import share_cores
from sparsegate.models.leases import LeasedFile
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
_QUANTIZED = "quantized"  # the key of a file's metadata that has the format and shape of each quantised tensor
_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20


class TensorSpec(NamedTuple):
    """A tensor without its numbers. A quantised one has a format, and the shape and dtype of what it stands for."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    format: Format | None = None

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.dtype, part.format if is_quantized(part := local(tensor)) else None)

    @property
    def kind(self) -> str:
        return self.format.name if self.format else str(self.dtype).removeprefix("torch.")

    @property
    def plain(self) -> "TensorSpec":
        """That of the plain tensor that holds it."""
        if not self.format:
            return self
        return TensorSpec((*self.shape[:-1], self.format.row_bytes(self.shape[-1])), torch.uint8)

    @property
    def nbytes(self) -> int:
        return math.prod(self.plain.shape) * self.plain.dtype.itemsize

    def meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def over(self, data: Tensor) -> Tensor:
        """The tensor as a view of its bytes. Quantised rows may have spare ones between them."""
        if not self.format:
            return data.view(self.dtype).view(self.shape)
        blocks = data.view(*self.shape[:-1], -1)[..., : self.plain.shape[-1]]
        return QuantizedTensor(blocks, self.format, self.shape[-1])


class WeightsFile:
    """An open file. One that is moved or replaced reads as before; one that is written into raises an error."""

    def __init__(self, path: Path) -> None:
        self.path, self.handle, self._lock = path, path.open("rb", buffering=0), threading.Lock()
        weakref.finalize(self, self.handle.close)
        self.size, self._modified = self._version()

    @cached_property
    def mapping(self) -> mmap.mmap:
        return mmap.mmap(self.handle.fileno(), 0, access=mmap.ACCESS_COPY)

    @property
    def leased(self) -> LeasedFile | None:
        """Threads must get the same one. Two would share a lease, and the first to end it would expose the other."""
        with self._lock:
            return self._leased

    @cached_property
    def _leased(self) -> LeasedFile | None:
        leased = LeasedFile.of(self.handle.fileno())
        self._check_unchanged()
        return leased

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Any number of threads may call this at once."""
        while buffer and (count := self._read_some(buffer, offset)):
            buffer, offset = buffer[count:], offset + count
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        if self._version() != (self.size, self._modified):
            raise ValueError(f"{self.path} changed while it was being read; wait until it is whole, and try again.")

    def _read_some(self, buffer: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.handle.fileno(), [buffer[: 1 << 30]], offset)  # macOS refuses 2 GiB
        with self._lock:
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
            whole = _allocate(self.spec.nbytes) if whole is None else whole
            whole[start : start + piece.nbytes] = _bytes_of(piece)
            start += piece.nbytes
        assert whole is not None
        return self.spec.over(whole)

    def map(self, *, guarded: bool = False) -> Tensor:
        """The tensor over its file's own pages where it can be, and otherwise as `read` gives it.

        Args:
            guarded: map it only under a lease. Without one, the caller must copy what it needs and drop the rest.
        """
        if len(self.extents) != 1 or not self.spec.nbytes:
            return self.read()
        file, offset, nbytes = self.extents[0]
        pages: memoryview | None
        if not guarded:
            pages = memoryview(file.mapping)[offset : offset + nbytes]
        elif file.leased is None or (pages := file.leased.view(offset, nbytes)) is None:
            return self.read()
        return self.spec.over(torch.frombuffer(pages, dtype=torch.uint8))


def _allocate(nbytes: int) -> Tensor:
    """Faulting in small pages takes longer than reading the file into them."""
    if nbytes < _HUGE_PAGE:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    pages = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # not every system has them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


def _read(spec: TensorSpec, extents: Sequence[Extent]) -> Tensor:
    data = _allocate(sum(extent.nbytes for extent in extents))
    rest = data.numpy().data
    for file, offset, nbytes in extents:
        file.read_into(rest[:nbytes], offset)
        rest = rest[nbytes:]
    return spec.over(data)


def _bytes_of(tensor: Tensor) -> Tensor:
    flat = stored(tensor).detach().cpu().contiguous().view(-1)
    return flat.view(torch.uint8) if flat.numel() else torch.empty(0, dtype=torch.uint8)


class _Entry(BaseModel):
    format: str
    shape: tuple[PositiveInt, ...] = Field(min_length=1)


_ENTRIES = TypeAdapter(dict[str, _Entry])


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
    with reading(path):
        for name, entry in _ENTRIES.validate_json(metadata.get(_QUANTIZED, "{}")).items():
            spec = TensorSpec(entry.shape, torch.float32, format_named(entry.format))
            if name not in tensors or tensors[name].spec != spec.plain:
                raise ValueError(f"its {name} is not the {spec.kind} tensor of shape {list(spec.shape)} that it states")
            tensors[name] = LazyTensor.stored(spec, *tensors[name].extents)
    return dict(sorted(tensors.items())), metadata


def write_safetensors(
    path: Path,
    tensors: Mapping[str, LazyTensor],
    metadata: Mapping[str, str],
    on_progress: OnProgress = lambda done, total: None,
) -> None:
    """Write a file a piece at a time. The library would need all the tensors at once."""
    names = sorted(tensors, key=lambda name: -tensors[name].spec.plain.dtype.itemsize)  # keeps each tensor aligned
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    specs = {name: each.spec for name, each in tensors.items()}
    if entries := {name: {"format": spec.kind, "shape": spec.shape} for name, spec in specs.items() if spec.format}:
        header["__metadata__"][_QUANTIZED] = json.dumps(entries)
    done, total = 0, 0
    for name in names:
        spec = specs[name].plain
        header[name] = {"dtype": _CODES[spec.dtype], "shape": spec.shape, "data_offsets": [total, total + spec.nbytes]}
        total += spec.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % _CACHE_LINE)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for piece in tensors[name].pieces():
                done += file.write(_bytes_of(piece).numpy().data)
                on_progress(done, total)
                share_cores()
    assert done == total
