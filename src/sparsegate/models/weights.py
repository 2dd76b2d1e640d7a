"""Giving a model stored weights, without drawing random ones first."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparsegate import functional
from sparsegate.kernels.quantization import DTYPES, STEP
from sparsegate.layers import MoE
from sparsegate.layers.experts import LoraExperts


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


def check_weights(model: nn.Module, weights: Mapping[str, Tensor], origin: str) -> None:
    """Give a weightless model the adapters that `weights` hold, and refuse any misfit. `origin` names them then."""
    for prefix, layer in list(model.named_modules()):
        if isinstance(layer, MoE) and (first := weights.get(f"{prefix}.experts.up_a")) is not None and first.ndim == 3:
            with without_weights():
                layer.experts = LoraExperts(layer.experts, first.shape[1], merged=False)
    wanted = model.state_dict(keep_vars=True)
    for name in sorted(wanted.keys() | weights.keys()):
        if name not in wanted or name not in weights or not _fits(weights[name], wanted[name]):
            raise ValueError(f"{origin} does not fit the config.json beside it: see {name}.")


def assign_weights(model: nn.Module, weights: Mapping[str, Tensor], origin: str) -> None:
    """Make `weights` a weightless model's own. Quantised ones are frozen."""
    check_weights(model, weights, origin)
    for name, weight in weights.items():
        if functional.is_quantized(weight):
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, nn.Parameter(weight, requires_grad=False))
    model.load_state_dict(weights, assign=True)


def _fits(weight: Tensor, wanted: Tensor) -> bool:
    for kind, dtype in DTYPES.items():
        if weight.dtype == dtype and wanted.ndim > 1 and wanted.shape[-1] % STEP == 0:
            return weight.shape == functional.quantized_shape(wanted.shape, kind)
    return weight.shape == wanted.shape and weight.is_floating_point() == wanted.is_floating_point()
