"""A tensor that holds quantised weights, and the ways into and out of it."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, Self, TypeGuard

import numpy as np
import torch
from torch import Tensor

from sparsegate import torch_internals
from sparsegate.kernels.quantization.formats import FORMATS, ROTATED, WIDTH_STEP, Format, format_named, rotation_sign
from sparsegate.machine.threads import share_cores

_aten = torch.ops.aten
_CHUNK = 1 << 18  # numbers converted at a time, so that each pass stays in cache

_COPIES = (_aten.detach, _aten.alias, _aten.clone)
_ALONG_A_DIMENSION = (_aten.select, _aten.slice, _aten.index_select, _aten.unbind, _aten.cat)
_ADDING_A_DIMENSION = (_aten.unsqueeze, _aten.stack)

# It is no tensor, so that no tracing mode can leave a fake one here.
_PLACES = np.arange(ROTATED)
_HADAMARD = (-1.0) ** np.bitwise_count(_PLACES[:, None] & _PLACES)
_ROTATION = (np.array([[rotation_sign(i)] for i in range(ROTATED)]) * _HADAMARD * ROTATED**-0.5).astype(np.float32)


class QuantizedTensor(Tensor):
    """Frozen weights [..., D] in a quantised format.

    It has the shape and the dtype of the floats that it stands for. It stays quantised when it is moved, cast, copied,
    stacked or cut into whole rows; any other operation of torch sees those floats. Our own functions take `blocks` and
    `key` out of it, so their calls never pay for `__torch_dispatch__`.

    Attributes:
        blocks: uint8 [..., a row's bytes].
        key: the format and D, as an operator's schema can carry them.
    """

    blocks: Tensor
    key: str

    def __new__(cls, blocks: Tensor, format: Format, width: int, dtype: torch.dtype = torch.float32) -> Self:
        shape = (*blocks.shape[:-1], width)
        if width <= 0 or width % WIDTH_STEP:
            raise ValueError(
                f"a weight of shape {list(shape)} cannot be quantised; its width must be a multiple of {WIDTH_STEP}."
            )
        if blocks.dtype != torch.uint8 or blocks.shape[-1:] != (format.row_bytes(width),):
            raise ValueError(
                f"the blocks are {blocks.dtype} of shape {list(blocks.shape)}, but a row of {width} numbers in "
                f"{format.name} takes {format.row_bytes(width)} bytes; give uint8 rows of that length."
            )
        self = torch_internals.make_wrapper_subclass(cls, shape, dtype=dtype, device=blocks.device)
        self.blocks, self.key = blocks, f"{format.name}:{width}"
        return self

    @classmethod
    def from_key(cls, blocks: Tensor, key: str, dtype: torch.dtype = torch.float32) -> Self:
        name, _, width = key.rpartition(":")
        return cls(blocks, format_named(name), int(width), dtype)

    @property
    def format(self) -> Format:
        return FORMATS[self.key.rpartition(":")[0]]

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.blocks.nbytes

    def with_blocks(self, blocks: Tensor) -> Self:
        """Other rows of the same format and width."""
        return self.from_key(blocks, self.key, self.dtype)

    def share_memory_(self) -> Self:
        self.blocks.share_memory_()
        return self

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"QuantizedTensor({self.format.name}, shape={list(self.shape)}, device='{self.device}')"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, torch.dtype]]:
        return ["blocks"], (self.key, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: tuple[str, torch.dtype], *_: Any) -> Tensor:
        return QuantizedTensor.from_key(inner["blocks"], *context)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, operation, first = kwargs or {}, func.overloadpacket, args[0]
        if (parts := func.decompose(*args, **kwargs)) is not NotImplemented:  # inference mode hands over composites
            return parts
        if operation is _aten.embedding:
            return _as_floats(first.with_blocks(first.blocks[args[1]]))
        if operation is _aten._to_copy and (dtype := kwargs.get("dtype") or first.dtype).is_floating_point:
            return cls.from_key(first.blocks.to(kwargs.get("device"), copy=True), first.key, dtype)
        if operation is _aten.copy_ and is_quantized(first):
            return _copy_into(first, args[1])
        if is_quantized(changed := first if operation.__name__.endswith("_") else kwargs.get("out")):
            raise TypeError(f"{func} cannot change {changed}; dequantize it first.")
        tensors = first if isinstance(first, list) else [first]
        # A view must be of its base's kind.
        with torch.inference_mode(first.is_inference()) if func.is_view else nullcontext():
            if (blocks := _on_rows(func, tensors, *args[1:]) if _alike(tensors) else None) is None:
                return func(*map(_as_floats, args), **kwargs)
            return list(map(first.with_blocks, blocks)) if operation is _aten.unbind else tensors[0].with_blocks(blocks)


torch.serialization.add_safe_globals([QuantizedTensor])  # so that `torch.load` reads a state dict by default


def _copy_into(target: QuantizedTensor, source: Tensor) -> Tensor:
    if not _alike([target, source]):
        source = _as_floats(source).to(target.device).expand(target.shape)
        if torch.equal(source, _as_floats(target)):  # as when DDP broadcasts it; a second rounding could move it
            return target
        source = quantize(source, target.format.name)
    torch.autograd.graph.increment_version(target.blocks.copy_(stored(source)))  # torch counts no change in here
    return target


def _on_rows(func: Any, tensors: list[QuantizedTensor], *args: Any) -> Any:
    """The blocks that result from an operation that leaves rows whole, and None for any other."""
    operation, first = func.overloadpacket, tensors[0]
    blocks = [each.blocks for each in tensors] if operation in (_aten.cat, _aten.stack) else first.blocks
    if operation in _COPIES:
        return func(blocks)
    if operation in (*_ALONG_A_DIMENSION, *_ADDING_A_DIMENSION):
        dimensions = first.ndim + (operation in _ADDING_A_DIMENSION)
        return func(blocks, *args) if (args[0] if args else 0) % dimensions < dimensions - 1 else None
    if operation is _aten.index and sum(1 if each is None else each.ndim for each in args[0]) < first.ndim:
        return func(blocks, *args)
    if operation in (_aten.view, _aten._unsafe_view) and args[0] == [*args[0][:-1], first.shape[-1]]:
        return first.blocks.reshape(*args[0][:-1], first.blocks.shape[-1])
    return None


def _alike(tensors: Sequence[Any]) -> bool:
    return all(is_quantized(each) and each.key == tensors[0].key for each in tensors)


def _as_floats(argument: Any) -> Any:
    if isinstance(argument, list):
        return list(map(_as_floats, argument))
    return dequantize(argument).to(argument.dtype).contiguous() if is_quantized(argument) else argument


def is_quantized(weight: object) -> TypeGuard[QuantizedTensor]:
    return isinstance(weight, QuantizedTensor)


def stored(tensor: Tensor) -> Tensor:
    """The plain tensor that holds a tensor's memory."""
    return tensor.blocks if isinstance(tensor, QuantizedTensor) else tensor


@torch.no_grad()
def quantize(weight: Tensor, kind: str) -> QuantizedTensor:
    """Round floats [..., D] to a format, such as "int8" or "int4". D must be a multiple of 32."""
    format, width = format_named(kind), weight.shape[-1] if weight.ndim else 0
    if is_quantized(weight) or not weight.is_floating_point():
        found = weight.format.name if is_quantized(weight) else weight.dtype
        raise TypeError(f"the weight is {found}, so it is quantised already or is not a weight; give floats.")
    if format.pack is None:
        raise ValueError(f"{kind} can be read but not made; choose another format.")
    size, count = format.row_bytes(width), max(_CHUNK // max(width, 1), 1)
    out = QuantizedTensor(weight.new_empty(*weight.shape[:-1], size, dtype=torch.uint8), format, width)
    with torch.autocast(weight.device.type, enabled=False):
        for rows, target in zip(weight.reshape(-1, width).split(count), out.blocks.view(-1, size).split(count)):  # noqa: B905
            share_cores()
            numbers = torch.nn.functional.pad(rows.float(), (0, size // format.block_bytes * format.block - width))
            if format.rotated:
                numbers = (numbers.unflatten(1, (-1, ROTATED)) @ rotation(weight.device)).flatten(1)
            target.copy_(format.pack(numbers.unflatten(1, (-1, format.block))).flatten(1))
    return out


def dequantize(weight: Tensor) -> Tensor:
    """The fp32 numbers that a quantised tensor stands for."""
    if not is_quantized(weight):
        raise TypeError(f"the weight is a plain tensor of {weight.dtype}; give a result of quantize().")
    format = weight.format
    pieces, scales, minimums = format.unpack(_Blocks(weight.blocks.unflatten(-1, (-1, format.block_bytes))))
    codes = torch.cat(list(pieces), -1).unflatten(-1, (len(scales), format.run))
    if format.levels:
        codes = codes.new_tensor(format.levels)[codes.int()]
    numbers = (codes.float() - format.zero_point) * torch.stack(list(scales), -2)
    numbers = (numbers - torch.stack(list(minimums), -2) if minimums else numbers).flatten(-3)
    if format.rotated:
        with torch.autocast(weight.device.type, enabled=False):
            numbers = (numbers.unflatten(-1, (-1, ROTATED)) @ rotation(weight.device).T).flatten(-2)
    return numbers[..., : weight.shape[-1]]


def rotation(device: torch.device) -> Tensor:
    return torch.from_numpy(_ROTATION).to(device)


class _Blocks(NamedTuple):
    """Many blocks [..., bytes] as one `Block`."""

    data: Tensor

    def bytes(self, start: int, count: int) -> Tensor:
        return self.data[..., start : start + count]

    def number(self, start: int, dtype: torch.dtype) -> Tensor:
        return self.bytes(start, dtype.itemsize).clone(memory_format=torch.contiguous_format).view(dtype).float()

    def look_up(self, byte: Tensor, table: Sequence[float]) -> Tensor:
        return byte.new_tensor(table, dtype=torch.float32)[byte.int()]
