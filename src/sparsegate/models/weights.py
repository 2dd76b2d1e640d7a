"""Giving a model stored weights, without drawing random ones first."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class _SkipInitialization(TorchFunctionMode):
    """The first random draw on the meta device imports torch's compiler, which takes seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


@contextmanager
def without_weights() -> Iterator[None]:
    """Build modules whose tensors have shapes and no memory."""
    with torch.device("meta"), _SkipInitialization():
        yield


def assign_weights(model: nn.Module, weights: Mapping[str, Tensor], origin: str) -> None:
    """Make `weights` the model's own. `origin` names them in an error."""
    wanted = model.state_dict(keep_vars=True)
    for name in sorted(wanted.keys() | weights.keys()):
        if name not in wanted or name not in weights or not _fits(weights[name], wanted[name]):
            raise ValueError(f"{origin} does not fit the config.json beside it: see {name}.")
        if wanted[name].is_floating_point() and not weights[name].is_floating_point():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, nn.Parameter(weights[name], requires_grad=False))
    model.load_state_dict(weights, assign=True)


def _fits(weight: Tensor, wanted: Tensor) -> bool:
    if weight.dtype in (torch.int8, torch.uint8):
        return weight.ndim > 1 and weight.shape[:-1] == wanted.shape[:-1]
    return weight.shape == wanted.shape
