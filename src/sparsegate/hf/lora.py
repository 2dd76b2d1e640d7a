"""LoRA on experts, as thin matmuls inside the op.

The adapters are PEFT's: it makes, saves, loads, switches and merges them. Only their forward pass is ours: PEFT's
builds W + BA for the whole stack of experts on every call, and keeps it and its gradient for backward.
"""

import dataclasses
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from peft import MODEL_TYPE_TO_PEFT_MODEL_MAPPING, LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import layer
from torch import Tensor, nn

from sparsegate.checkpoints import Source
from sparsegate.checkpoints.adapters import KEY_PREFIX, Adapter
from sparsegate.hf.backend import NAME, use_backend
from sparsegate.hf.introspection import find_blocks, is_experts
from sparsegate.hf.linears import use_fast_linears
from sparsegate.hf.quantization import is_quantized

_KEYWORDS = {"gate_up_proj": "up_lora", "up_proj": "up_lora", "down_proj": "down_lora"}
# These subtract from the base what depends on data or on chance. PEFT repeats "pissa" and "olora" as it loads.
_UNREPEATABLE_STARTS = ("astra", "corda", "loftq", "lora_ga", "pissa_niter")
# With the embeddings, PEFT saves what it has trained in them once more, under names that it does not read.
_SECOND_COPIES = (".modules_to_save.", ".token_adapter.")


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
    return apply_adapter(model, Adapter(Source(str(adapter))), trainable=trainable)


def read_lora_config(adapter: Adapter) -> LoraConfig:
    """An adapter's options. Where PEFT would only warn of one, and give other logits, this refuses it."""
    known = {field.name for field in dataclasses.fields(LoraConfig)}
    if unknown := [name for name, value in adapter.options.items() if value and name not in known]:
        raise ValueError(
            f"{adapter.name} has {unknown[0]}={adapter.options[unknown[0]]!r:.60}, an option that this PEFT does not "
            "know; upgrade PEFT, or remove the option if it changes nothing."
        )
    if str(start := adapter.options.get("init_lora_weights")).startswith(_UNREPEATABLE_STARTS):
        raise ValueError(
            f"{adapter.name} has init_lora_weights={start!r}, so it was trained on a changed base. Save it again with "
            "PEFT's path_initial_model_for_weight_conversion or, if it names that changed base, set the option to true."
        )
    return LoraConfig(**{name: value for name, value in adapter.options.items() if name in known})


def apply_adapter(model: Any, adapter: Adapter, *, trainable: bool = False) -> PeftModel:
    config = read_lora_config(adapter)
    _fit_vocabulary(model, adapter)
    config.inference_mode = not trainable
    misfit = f"{adapter.name} does not fit this model; load it on its own base."
    adapted = MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(config.task_type, PeftModel)(model, config)
    try:
        report = adapted.load_adapter(
            str(adapter.folder),
            adapted.active_adapter,
            is_trainable=trainable,
            strict_adapter_check="ignore",
        )
    except (RuntimeError, KeyError) as error:
        raise ValueError(f"{misfit} {' '.join(str(error).split()):.300}") from None
    if report.missing_keys:
        raise ValueError(f"{misfit} It lacks {report.missing_keys[0]}.")
    if unused := [key for key in report.unexpected_keys if not any(part in key for part in _SECOND_COPIES)]:
        raise ValueError(f"{misfit} Its {unused[0]} has no place.")
    _fuse(adapted)
    return adapted


def _fit_vocabulary(model: Any, adapter: Adapter) -> None:
    """An adapter that was trained with added tokens brings embeddings of its own size."""
    embedding = model.get_input_embeddings()
    prefix = next(f"{KEY_PREFIX}{name}." for name, module in model.named_modules() if module is embedding)
    for key, tensor in adapter.tensors.items():
        is_embedding = key.startswith(prefix) and key.endswith(".weight") and "lora_" not in key
        if is_embedding and len(tensor) != len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(len(tensor), mean_resizing=False)


def fuse_lora(model: PeftModel) -> PeftModel:
    """Run the adapters that a PEFT model has on its experts inside the op. The model is changed in place."""
    if not _fuse(model):
        raise ValueError(
            "The model has no LoRA adapter on its experts; use add_lora, or give its LoraConfig "
            "target_parameters=['experts.gate_up_proj', 'experts.down_proj']."
        )
    return model


def merged(model: PeftModel) -> nn.Module:
    """The base with its adapter added in. Shared weights whose updates may differ are first given a copy each."""
    base, seen = model.get_base_model(), set()
    ends = [base.get_input_embeddings(), base.get_output_embeddings()]
    parted = base.base_model.modules() if model.active_peft_config.layer_replication else iter(())
    if any(isinstance(each, layer.LoraLayer) for each in ends):
        parted = chain(parted, *(each.modules() for each in ends))
    for module in dict.fromkeys(parted):
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight in seen:
                setattr(module, name, nn.Parameter(weight.detach().clone()))
            seen.add(weight)
    base = model.merge_and_unload()  # which notes in the config if the head is no longer tied
    head = base.get_output_embeddings()
    head.out_features, head.in_features = head.weight.shape  # PEFT swaps them in a head that it has tied
    return base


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
        if is_quantized(self):
            raise ValueError("An adapter cannot merge into quantised experts; load it on the unquantised model first.")
        super().merge(*args, **kwargs)

    def _factors(self, name: str) -> tuple[Tensor, Tensor]:
        """A [E, rank, in] and the scaled B [E, out, rank], from PEFT's [E * rank, in] and [out, rank * E]."""
        a, b, experts = self.lora_A[name].weight, self.lora_B[name].weight, self.num_experts
        b = b.reshape(-1, experts).mT.contiguous().view(experts, b.shape[0], -1)
        return a.view(experts, -1, a.shape[1]), b * self.scaling[name]
