"""A model's dense layers, its output head and its loss on our kernels."""

from contextlib import ExitStack
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from sparsegate import functional
from sparsegate.hf.introspection import pretrained, probing
from sparsegate.models.interface import IGNORE

# With any of these, the caller wants more of the model's own forward pass than the cross-entropy.
_BEYOND_THE_LOSS = ("output_router_logits", "logits_to_keep")
_READABLE = (nn.Parameter, functional.QuantizedTensor)


class Linear(nn.Linear):
    """`torch.nn.Linear` on `functional.linear`."""

    logit_scale: float | None = None
    """Set on an output head whose model only multiplies its output by this, and takes the plain cross-entropy."""

    def forward(self, input: Tensor) -> Tensor:
        if type(self.weight) not in _READABLE:  # sharded, or another library's: the subclass has matmuls of its own
            return super().forward(input)
        return functional.linear(input, self.weight, self.bias)


def use_fast_linears(model: nn.Module, *, loss: bool = True) -> None:
    """Run the model's `torch.nn.Linear` layers on our kernels. Weights, their names and saved files stay the same.

    Args:
        loss: also fuse a causal model's head with its loss. A call with `labels` in training mode then gives no logits.
            A model that does more to its logits than scale them keeps its own loss.
    """
    core = pretrained(model)
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
    head = core.get_output_embeddings()
    has_own_forward = "forward" not in vars(core) and not hasattr(core, "_unfused_class")
    if loss and type(head) is Linear and has_own_forward and not core.config.is_encoder_decoder:
        head.logit_scale = _logit_scale(core, head)
        if head.logit_scale is not None:
            core.__class__ = _fused_class(core.__class__)


def can_fuse_loss(core: Any) -> bool:
    """Whether `fused_loss` applies. An adapter put on the head since `use_fast_linears` ends that."""
    head = core.get_output_embeddings()
    return type(head) is Linear and head.logit_scale is not None and type(head.weight) in _READABLE


def fused_loss(core: Any, hidden: Tensor, targets: Tensor) -> Tensor:
    """The mean cross-entropy of the model's logits for `hidden` [B, L, D], given shifted `targets` [B, L]."""
    head = core.get_output_embeddings()
    hidden = hidden if head.logit_scale == 1 else hidden * head.logit_scale
    return functional.linear_cross_entropy(hidden, head.weight, targets.to(hidden.device))


@cache
def _fused_class(original: Any) -> type:
    """A subclass, because a method bound to the model would tie `DataParallel`'s replicas to it.

    transformers looks a model's class up by its name and module, so it keeps both.
    """

    def reduce(core: Any, protocol: int) -> tuple[Any, ...]:
        return _new_fused, (original,), core.__getstate__()

    members = {"forward": _with_fused_loss(original.forward), "__reduce_ex__": reduce, "_unfused_class": original}
    return type(original.__name__, (original,), {"__module__": original.__module__, **members})


def _new_fused(original: Any) -> Any:
    return object.__new__(_fused_class(original))


def _with_fused_loss(original: Any) -> Any:
    @wraps(original)  # Trainer reads the signature
    def forward(core: Any, *args: Any, **kwargs: Any) -> Any:
        options = (kwargs.get(name, getattr(core.config, name, None)) for name in _BEYOND_THE_LOSS)
        wants_more = any(isinstance(option, Tensor) or option for option in options)
        wants_loss = core.training and kwargs.get("labels") is not None and kwargs.get("return_dict") is not False
        if not wants_loss or wants_more or len(args) > 1 or not can_fuse_loss(core):
            return original(core, *args, **kwargs)
        labels, targets = kwargs.pop("labels"), kwargs.pop("shift_labels", None)
        if targets is None:
            targets = nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORE)
        total = kwargs.pop("num_items_in_batch", None)
        outputs = core.base_model(*args, **kwargs)
        loss = fused_loss(core, outputs[0], targets)
        if total is not None:  # the targets of all accumulated batches
            count = (targets != IGNORE).sum().to(loss.device)
            loss = loss.where(count > 0, 0) * (count / total)
        return CausalLMOutputWithPast(loss=loss, hidden_states=outputs.hidden_states, attentions=outputs.attentions)

    return forward


def _logit_scale(core: Any, head: Linear) -> float | None:
    """Find what the model does after its head, by giving it a head whose outputs are known and pass any soft cap."""
    if head.bias is not None or core.base_model is core:
        return None
    seen: dict[str, Tensor] = {}

    def substitute(_: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
        seen["input"] = args[0]
        seen["output"] = torch.linspace(-1e3, 1e3, output.numel(), device=output.device).view(output.shape)
        return seen["output"].clone()

    with probing(core) as ids, ExitStack() as hooks:
        hooks.enter_context(head.register_forward_hook(substitute))
        hooks.enter_context(core.base_model.register_forward_hook(lambda _, __, out: seen.update(hidden=out[0])))
        result = core(input_ids=ids, labels=ids, use_cache=False, return_dict=True)
    if len(seen) < 3 or result.logits.shape != seen["output"].shape or not torch.equal(seen["input"], seen["hidden"]):
        return None
    logits = result.logits.float()
    scale = float(logits[0, 0, 0] / seen["output"][0, 0, 0])
    plain = nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:].to(logits.device))
    same = torch.allclose(logits, seen["output"] * scale, atol=1e-4) and torch.allclose(result.loss, plain, rtol=1e-4)
    return scale if same else None
