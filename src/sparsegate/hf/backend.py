"""The experts op behind transformers' experts interface."""

from functools import wraps
from typing import Any

from torch import Tensor
from transformers import MODEL_MAPPING, PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from sparsegate import functional
from sparsegate.hf.gates import activation_of
from sparsegate.hf.introspection import is_experts, outside_error

NAME = "sparsegate"


def experts_forward(
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    up_lora: tuple[Tensor, Tensor] | None = None,
    down_lora: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """The forward pass of any module decorated with `use_experts_implementation`. Its weights are read in place."""
    up, down = experts.gate_up_proj if experts.has_gate else experts.up_proj, experts.down_proj
    if experts.is_transposed:
        up, down = up.mT, down.mT
    up_bias = down_bias = None
    if experts.has_bias:
        up_bias = experts.gate_up_proj_bias if experts.has_gate else experts.up_proj_bias
        down_bias = experts.down_proj_bias
    if experts._is_expert_parallel:  # the choices of other ranks have ids past this one's experts
        top_k_index = top_k_index.clamp(max=up.shape[0])
    out = functional.experts(
        hidden_states,
        top_k_index,
        top_k_weights,
        up,
        down,
        activation_of(experts),
        up_bias=up_bias,
        down_bias=down_bias,
        up_lora=up_lora,
        down_lora=down_lora,
        post=experts._apply_post_expert_norm if experts.has_post_expert_norm else None,
    )
    return out if out.dtype == hidden_states.dtype else out.to(hidden_states.dtype)


def use_backend(model: Any) -> None:
    """Put whatever experts the model has on the backend. FP8 experts keep their own kernels."""
    for experts in filter(is_experts, model.modules()):
        if experts.down_proj.itemsize > 1:
            experts.config._experts_implementation = NAME


def register() -> None:
    """Register the backend, and make a model that would ignore it say so.

    transformers accepts any registered name for any model, and gives a backend no say, so its check is extended.
    """
    ExpertsInterface.register(NAME, experts_forward)
    check = PreTrainedModel.get_correct_experts_implementation

    @wraps(check)
    def extended(model: Any, requested_experts: str | None) -> str:
        if requested_experts == NAME and not (_offer_to_parts(model.config) | _has_interface(type(model))):
            raise outside_error(model)
        return check(model, requested_experts)

    PreTrainedModel.get_correct_experts_implementation = extended


def _has_interface(model_class: type) -> bool:
    bases: list[Any] = [base for base in model_class.__mro__ if PreTrainedModel in base.__mro__[1:]]
    return any(base._can_set_experts_implementation() for base in bases)


def _offer_to_parts(config: Any) -> bool:
    """Whether any part of a composite model has the interface. Parts that lack it, such as a vision tower, opt out."""
    taken = False
    for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        model_class = MODEL_MAPPING.get(type(part), None)
        if _offer_to_parts(part) or (isinstance(model_class, type) and _has_interface(model_class)):
            taken = True
        elif model_class is not None and part._experts_implementation == NAME:
            part._experts_implementation = "eager"
    return taken
