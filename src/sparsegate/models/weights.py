"""Giving a model stored weights, without drawing random ones first, and checking that they are its own."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from sparsegate import functional
from sparsegate.functional.row_parts import RowParts, by_whole_name
from sparsegate.layers import MoE
from sparsegate.layers.experts import FACTORS, LoraExperts
from sparsegate.torch_internals import stored_members, without_checkpoint_wrapper

# Attributes that say how a module runs, or that transformers only keeps for its records.
_INCIDENTAL = (
    *("training", "backend", "gradient_checkpointing"),
    *("name_or_path", "vocab_size", "padding_idx", "router_aux_loss_coef", "max_seq_len_cached"),
)
_SETTING = bool | int | float | str | BaseModel | None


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
    """Give a weightless model the row parts and adapters in `weights`, and refuse any misfit, naming `origin`."""
    wholes = model.state_dict(keep_vars=True)
    for name, parts in by_whole_name(weights).items():
        owner, _, attribute = name.rpartition(".")
        if len(parts) > 1 and name in wholes and RowParts.make_up(parts, wholes[name]):
            blanks = (nn.Parameter(torch.empty(part.shape, device="meta")) for part in parts)
            RowParts.replace(model.get_submodule(owner), attribute, blanks)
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


def check_same_model(live: nn.Module, described: nn.Module) -> None:
    """Refuse a model that differs, in more than its numbers, from the weightless one that its config builds."""
    if difference := next(_differences(live, described, "model"), None):
        raise ValueError(
            f"The model's files would load as another model, because {difference}; undo that, or build the model from "
            "a config that states it, or store `model.state_dict()` with your own code."
        )


def _differences(live: nn.Module, described: nn.Module, path: str) -> Iterator[str]:
    live = without_checkpoint_wrapper(live)  # which leaves no trace in a state dict
    kind = type(described)
    if not isinstance(live, kind):
        yield f"{path} is a {type(live).__name__}, where its config gives a {kind.__name__}"
    if parametrize.is_parametrized(live):
        yield f"{path} has a parametrization (torch's `remove_parametrizations` folds it into the weight)"
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if not (name.startswith("__") or hasattr(nn.Module, name)) or name == "forward":
            # Compilers and autocast wrap a method and keep its meaning. So do our own kernels and adapters.
            own, original = inspect.unwrap(getattr(live, name)), inspect.unwrap(method)
            if getattr(own, "__func__", own) is not original and not _is_ours(own):
                yield f"{path} has its own `{name}`, and a model's files hold no code"
    for name, value in vars(described).items():
        is_setting = isinstance(value, _SETTING) and not name.startswith("_") and name not in _INCIDENTAL
        if is_setting and (found := getattr(live, name, None)) != value:
            if isinstance(value, BaseModel) and isinstance(found, type(value)):
                field = next(field for field, stated in value if getattr(found, field) != stated)
                name, found, value = f"{name}.{field}", getattr(found, field), getattr(value, field)
            yield f"{path}.{name} is {found!r:.60}, where its config gives {value!r:.60}"
    parts, wanted = stored_members(live), stored_members(described)
    for name, value in vars(live).items():
        if isinstance(value, RowParts):
            parts = {key: part for key, part in parts.items() if key not in value.names} | {name: value}
    for name in sorted(parts.keys() ^ wanted.keys()):
        if not (isinstance(live, LoraExperts) and name in FACTORS):
            yield f"{path}.{name} was {'added' if name in parts else 'removed'}"
    for name, part in wanted.items():
        if isinstance(part, nn.Module):
            yield from _differences(parts[name], part, f"{path}.{name}")
        elif not _fits(parts[name], part):
            yield f"{path}.{name} has shape {list(parts[name].shape)}, where its config gives {list(part.shape)}"


def _is_ours(method: Any) -> bool:
    return getattr(method, "__module__", "").startswith("sparsegate.")


def _fits(weight: Tensor, wanted: Tensor) -> bool:
    return weight.shape == wanted.shape and weight.is_floating_point() == wanted.is_floating_point()
