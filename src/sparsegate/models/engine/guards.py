"""Noticing that a model has changed: graphs hold the addresses of its weights, and cached state follows from them."""

from itertools import chain
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from sparsegate import torch_internals
from sparsegate.kernels.quantization import stored

_SETTING = int, float, str, type(None), BaseModel
_OF_EVERY_MODULE = vars(nn.Module()).keys()
_WHOLE_BELOW, _SAMPLES = 1 << 14, 256  # bytes


def has_hooks(model: nn.Module) -> bool:
    """A hook may depend on anything and change anything, so nothing that it has touched is reused."""
    return any(map(torch_internals.has_forward_hooks, model.modules()))


class Guard:
    """Watches a model as it is now, and keeps its weights' memory alive meanwhile."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())[1:]  # holding the model itself would keep its engine alive
        self._tables = [
            table for each in (model, *self._modules) for table in torch_internals.member_tables(each) if table
        ]
        members = map(stored, chain.from_iterable(map(dict.values, self._tables)))
        self._weights = [each for each in members if type(each) in (Tensor, nn.Parameter) and not each.is_meta]
        self._storages = [each.untyped_storage() for each in self._weights]
        self._counted = [each for each in self._weights if not each.is_inference()]
        self._device = next(model.parameters()).device
        self._expected = self._read()

    def holds(self) -> bool:
        """The part of `fingerprint` that is quick enough for every step."""
        return self._read() == self._expected

    def fingerprint(self, model: nn.Module) -> list[Any]:
        """A value that differs once the model computes something else. It keeps no weight alive.

        Torch counts the changes to a tensor, but not those made through `.data` or NumPy, so bytes are sampled too.
        """
        modules, weights = (model, *self._modules), self._weights
        described: list[Any] = [next(model.parameters()).dtype, self._device, _autocast(self._device)]
        if has_hooks(model):  # a hook may keep its results in attributes and buffers
            parameters: list[Tensor] = [each for each in self._counted if isinstance(each, nn.Parameter)]
            return [*described, list(map(Tensor.data_ptr, parameters)), torch_internals.versions(parameters)]
        described += [(type(each).forward, torch_internals.is_compiled(each), _attributes(each)) for each in modules]
        described += [(each.data_ptr(), each.dtype, each.shape, each.stride()) for each in weights]
        described.append(torch_internals.versions(self._counted))
        for device in {each.device for each in weights}:
            samples = [_sample(each) for each in weights if each.device == device]
            described.append(torch.cat(samples).cpu().numpy().tobytes())
        return described

    def _read(self) -> tuple[Any, ...]:
        return (
            torch_internals.hooks_registered(),
            _autocast(self._device),
            list(map(id, chain.from_iterable(map(dict.values, self._tables)))),
            list(map(Tensor.data_ptr, self._weights)),
            torch_internals.versions(self._counted),
        )


def _autocast(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def _attributes(module: nn.Module) -> dict[str, Any]:
    """The public ones. A loose tensor is left out, since modules keep results in those."""
    public = {name: getattr(module, name) for name in vars(module).keys() - _OF_EVERY_MODULE if name[0] != "_"}
    return {
        name: value if isinstance(value, _SETTING) else id(value)
        for name, value in public.items()
        if not isinstance(value, Tensor)
    }


def _sample(weight: Tensor) -> Tensor:
    """Some of its bytes, an odd step apart, so that they come from every part of a number."""
    start, step = weight.storage_offset() * weight.itemsize, weight.nbytes // _SAMPLES | 1
    memory = torch.empty(0, dtype=torch.uint8, device=weight.device).set_(weight.untyped_storage())
    return memory[start : start + weight.nbytes : 1 if weight.nbytes < _WHOLE_BELOW else step]
