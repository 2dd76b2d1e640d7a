"""LoRA on experts, as thin products inside the op.

The adapters are PEFT's: it makes, saves, loads, switches and merges them. Only their forward pass is ours: PEFT's
builds W + BA for the whole stack of experts on every call, and keeps it and its gradient for backward.
"""

from pathlib import Path
from typing import Any
from warnings import catch_warnings, filterwarnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import layer
from torch import Tensor, nn

from sparsegate.hf.anatomy import find_blocks, is_experts
from sparsegate.hf.backend import NAME, use_backend
from sparsegate.hf.linears import use_fast_linears
from sparsegate.hf.quantization import has_quantized_experts, unquantized_shapes

_KEYWORDS = {"gate_up_proj": "up_lora", "up_proj": "up_lora", "down_proj": "down_lora"}


def add_lora(model: nn.Module, rank: int = 8, alpha: float | None = None, **options: Any) -> PeftModel:
    """Freeze the model, and give both projections of every expert an adapter.

    Args:
        rank: of each expert's adapters.
        alpha: scales an adapter's output by `alpha / rank`. The default is `2 * rank`.
        options: more fields of `peft.LoraConfig`, such as `target_modules=["q_proj", "v_proj"]`.
    """
    targets = {
        f"{block.name.rpartition('.')[2]}.{name}"
        for block in find_blocks(model)
        for name in _KEYWORDS
        if hasattr(block.experts, name)
    }
    options = {"target_modules": [], "target_parameters": sorted(targets), **options}
    config = lora_config(model, rank, alpha, **options)
    with unquantized_shapes(model):
        adapted = fuse_lora(get_peft_model(model, config))
    use_fast_linears(adapted, loss=False)  # with the experts frozen, the dense layers would take most of a step
    return adapted


def lora_config(model: Any, rank: int, alpha: float | None = None, **options: Any) -> LoraConfig:
    if rank < 1:
        raise ValueError(f"The LoRA rank is {rank}; choose 1 or more, such as 8.")
    if isinstance(model, PeftModel):
        raise ValueError("The model already has adapters; train those, or merge them first with merge_and_unload().")
    options = {"task_type": "CAUSAL_LM" if model.can_generate() else None, **options}
    return LoraConfig(r=rank, lora_alpha=2 * rank if alpha is None else alpha, **options)


def load_lora(model: nn.Module, adapter: str | Path, *, trainable: bool = False) -> PeftModel:
    """Add a saved PEFT adapter, from a folder or a hub id, and fuse whatever part of it is on experts."""
    with catch_warnings(), unquantized_shapes(model):
        # PEFT would only warn, and leave those adapters untrained.
        filterwarnings("error", "Found missing adapter keys")
        try:
            adapted = PeftModel.from_pretrained(model, str(adapter), is_trainable=trainable)
        except UserWarning as error:
            raise ValueError(f"{adapter} does not fit this model; load it on its own base. {error!s:.200}") from None
    _fuse(adapted)
    return adapted


def fuse_lora(model: PeftModel) -> PeftModel:
    """Run the adapters that a PEFT model has on its experts inside the op. The model is changed in place."""
    if not _fuse(model):
        raise ValueError(
            "The model has no LoRA adapter on its experts; use add_lora, or give its LoraConfig "
            "target_parameters=['experts.gate_up_proj', 'experts.down_proj']."
        )
    return model


def _fuse(model: nn.Module) -> bool:
    modules: list[Any] = [each for each in model.modules() if isinstance(each, layer.ParamWrapper)]
    wrappers = [each for each in modules if each.parameter_name in _KEYWORDS and is_experts(each.get_base_layer())]
    for wrapper in wrappers:
        wrapper.__class__ = ParamWrapper
        use_backend(wrapper)
    return bool(wrappers)


class ParamWrapper(layer.ParamWrapper):  # type: ignore[misc]
    """Hands its factors down to the backend. PEFT knows the class by its name, which must therefore stay."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        names = [name for name in self.active_adapters if name in self.lora_A]
        on_backend = self.get_base_layer().config._experts_implementation == NAME
        if not (names and on_backend) or self.disable_adapters or self.merged or "adapter_names" in kwargs:
            return super().forward(x, *args, **kwargs)
        a, b = zip(*map(self._factors, names), strict=True)
        factors = (a[0], b[0]) if len(names) == 1 else (torch.cat(a, 1), torch.cat(b, 2))
        return self.base_layer(x, *args, **kwargs, **{_KEYWORDS[self.parameter_name]: factors})

    def merge(self, *args: Any, **kwargs: Any) -> None:
        if has_quantized_experts(self):
            raise ValueError("An adapter cannot merge into quantised experts; load it on the unquantised model first.")
        super().merge(*args, **kwargs)

    def _factors(self, name: str) -> tuple[Tensor, Tensor]:
        """A [E, rank, in] and the scaled B [E, out, rank], from PEFT's [E * rank, in] and [out, rank * E]."""
        a, b, experts = self.lora_A[name].weight, self.lora_B[name].weight, self.num_experts
        b = b.reshape(-1, experts).mT.contiguous().view(experts, b.shape[0], -1)
        return a.view(experts, -1, a.shape[1]), b * self.scaling[name]
