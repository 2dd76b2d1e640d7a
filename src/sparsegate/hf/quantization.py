"""Quantising a transformers model in place, by the policy of our own decoder."""

from typing import Any, NoReturn

from torch import nn

from sparsegate import functional
from sparsegate.checkpoints.precision import check_formats, choose_format, note_unquantized
from sparsegate.hf.backend import use_backend
from sparsegate.hf.introspection import is_experts, pretrained
from sparsegate.hf.linears import Linear
from sparsegate.kernels.quantization import Format

Formats = dict[str, Format | None]
"""By the name of each large matrix. One whose width no format takes has None."""

_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")
_FEED_FORWARD = {"mlp", "feed_forward", "ffn", "fc1", "fc2"}


def choose_formats(model: nn.Module, kind: str, *, experts_only: bool = False) -> Formats:
    """Apply the policy to the experts, the embedding and each linear layer but a router. It reads no numbers."""
    is_sparse = any(map(is_experts, model.modules()))
    if not is_sparse and (experts_only or not _has_plain_feed_forward(model)):
        raise ValueError(
            f"{type(model).__name__} has no experts behind transformers' experts interface"
            f"{'' if experts_only else ', nor feed-forward blocks of linear layers'}; use it without quantising it."
        )
    formats, embedding = {}, pretrained(model).get_input_embeddings()
    for path, module in model.named_modules():
        parts = path.split(".")
        if is_experts(module):
            for name in filter(lambda name: hasattr(module, name), _PROJECTIONS):
                width = getattr(module, name).shape[-2 if module.is_transposed else -1]
                formats[f"{path}.{name}"] = choose_format(kind, width, is_bulk=True)
        elif experts_only or any(part.endswith("gate") or "router" in part for part in parts):
            continue
        elif type(module) in (nn.Linear, Linear) or module is embedding:
            is_bulk = not is_sparse and not _FEED_FORWARD.isdisjoint(parts)
            formats[f"{path}.weight"] = choose_format(kind, module.weight.shape[-1], is_bulk=is_bulk)
    if any(functional.is_quantized(each) or each.itemsize == 1 for each in map(model.get_parameter, formats)):
        raise ValueError("The model is quantised already; use it as it is.")
    check_formats(formats.values())
    return formats


def _has_plain_feed_forward(model: nn.Module) -> bool:
    """Whether a model's bulk is in linear layers, and not in experts or other modules of its own."""
    linears = [path.split(".") for path, module in model.named_modules() if isinstance(module, nn.Linear)]
    has_own_experts = any("expert" in name or "moe" in name for name in model.state_dict())
    return not has_own_experts and not all(map(_FEED_FORWARD.isdisjoint, linears))


def quantize_experts(model: nn.Module, kind: str) -> None:
    """Freeze the routed experts in "int8" or "int4", in place and a layer at a time, and put them on the backend.

    Adapters may be added before or after. The model can then save those alone.
    """
    quantize_model(model, choose_formats(model, kind, experts_only=True))


def quantize_model(model: nn.Module, formats: Formats) -> None:
    """Freeze the matrices that `choose_formats` named, and put them on our kernels."""
    note_unquantized(formats)
    use_backend(model)
    pretrained(model).save_pretrained = _refuse_saving
    made: dict[int, nn.Parameter] = {}  # so that tied weights stay tied
    originals = {name: id(model.get_parameter(name)) for name in formats}
    for name, format in formats.items():
        path, _, attribute = name.rpartition(".")
        owner, weight = model.get_submodule(path), model.get_parameter(name).detach()
        if originals[name] not in made:
            weight = weight.mT if is_experts(owner) and owner.is_transposed else weight
            weight = functional.quantize(weight, format.name).to(weight.dtype) if format else weight
            made[originals[name]] = nn.Parameter(weight, requires_grad=False)
        setattr(owner, attribute, made[originals[name]])
        if type(owner) is nn.Linear:
            owner.__class__ = Linear
    for experts in filter(is_experts, model.modules()):
        experts.is_transposed = False  # type: ignore[assignment]


def is_quantized(model: nn.Module) -> bool:
    return any(map(functional.is_quantized, model.parameters()))


def _refuse_saving(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        "transformers could not read our quantised weights back; save the adapters alone, or store the model with "
        "`sparsegate quantize`."
    )
