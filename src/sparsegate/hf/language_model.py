"""Any transformers causal language model, behind `sparsegate.models.interface.LanguageModel`."""

import copy
import warnings
from collections.abc import Collection
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import Any, Literal

import torch
from peft import PeftModel, get_peft_model
from torch import Tensor, nn
from transformers.generation.utils import ALL_CACHE_NAMES

from sparsegate.hf import introspection
from sparsegate.hf.backend import use_backend
from sparsegate.hf.balancing import Balancer
from sparsegate.hf.hooks import layers_of
from sparsegate.hf.linears import can_fuse_loss, fused_loss, use_fast_linears
from sparsegate.hf.lora import add_lora, lora_config, merged
from sparsegate.hf.meta_model import max_length_of, on_meta_device
from sparsegate.hf.quantization import is_quantized
from sparsegate.hf.saving import Origin, write_adapter, write_checkpoint
from sparsegate.models.generation import generate
from sparsegate.models.interface import IGNORE
from sparsegate.models.storage import output_folder, staged
from sparsegate.models.tokenizer import Tokenizer
from sparsegate.models.weights import check_same_model

_NO_LIMIT = 2**31


class CausalLM(nn.Module):
    """Takes over a transformers model, and runs its experts, its linear layers and its loss on our kernels.

    Attributes:
        model: the transformers model, inside a `peft.PeftModel` if it has adapters.
        has_experts: whether it has MoE layers behind the experts interface. If not, it runs its own code for them.
    """

    def __init__(self, model: nn.Module, tokenizer: Tokenizer | None = None, origin: Origin | None = None) -> None:
        super().__init__()
        self.model: Any = model
        self.tokenizer: Tokenizer | None = tokenizer
        self._origin, self._left_its_base = origin, False
        self.has_experts = any(map(introspection.is_experts, model.modules()))
        use_backend(model)
        use_fast_linears(model)
        accepted = signature(self._core.forward).parameters
        self._cache_name = next((name for name in ALL_CACHE_NAMES if name in accepted), "cache")
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        # Past these lengths LongRoPE takes other frequencies, so the cached keys are computed again.
        rope = getattr(self._core.config.get_text_config(), "rope_parameters", None) or {}
        self._rotary_switches = [
            each["original_max_position_embeddings"]
            for each in (rope, *rope.values())
            if isinstance(each, dict) and each.get("rope_type") == "longrope"
        ]
        self.train(model.training)

    @property
    def _core(self) -> Any:
        return introspection.pretrained(self.model)

    @property
    def max_length(self) -> int:
        """The longest sequence that the model was made for. Recurrent models state none."""
        return max_length_of(self.model.config) or _NO_LIMIT

    @property
    def vocab_size(self) -> int:
        return self._core.config.get_text_config().vocab_size

    @property
    def lora_rank(self) -> int | None:
        return self.model.active_peft_config.r if isinstance(self.model, PeftModel) else None

    def forward(self, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.model(input_ids=ids, attention_mask=mask, use_cache=False).logits

    def loss(self, ids: Tensor, targets: Tensor, mask: Tensor | None = None) -> Tensor:
        core = self._core
        if can_fuse_loss(core):
            return fused_loss(core, core.base_model(input_ids=ids, attention_mask=mask, use_cache=False)[0], targets)
        logits = self.forward(ids, mask).flatten(0, 1).float()
        return nn.functional.cross_entropy(logits, targets.flatten(), ignore_index=IGNORE)

    def next_logits(self, ids: Tensor, cache: tuple[Tensor, Any] | None = None) -> tuple[Tensor, tuple[Tensor, Any]]:
        """The logits after ids [B, L], which follow those of `cache`: all the ids so far, and the model's own cache."""
        before, held = cache or (ids[:, :0], None)
        whole = torch.cat([before, ids], 1)
        if held is None or any(before.shape[1] <= length < whole.shape[1] for length in self._rotary_switches):
            ids, held = whole, None
        # Mamba's scan over several tokens starts from an empty state.
        is_recurrent = any(hasattr(layer, "recurrent_states") for layer in getattr(held, "layers", ()))
        for part in ids.split(1, dim=1) if is_recurrent else [ids]:
            given = {} if held is None else {self._cache_name: held}
            outputs = self.model(input_ids=part, use_cache=True, **given, **self._last_only)
            held = outputs.get(self._cache_name)
        return outputs.logits[:, -1], (whole, held)

    def generate(self, ids: Tensor, max_new_tokens: int = 64, temperature: float = 0.0, **options: Any) -> Tensor:
        return generate(self, ids, max_new_tokens, temperature, **options)

    def prepare(self, lora: int | None = None, freeze: Collection[Literal["router", "experts"]] = ()) -> None:
        """Choose what fine-tuning trains. Call it before making the optimiser.

        Args:
            lora: the rank of adapters on the experts, or on every linear layer if it has none. A loaded adapter of
                this rank goes on training. With None every weight trains, after any adapter is merged.
            freeze: the parts that do not train.
        """
        if lora is not None and "experts" in freeze:
            raise ValueError("LoRA trains only the experts, so freezing them leaves nothing; choose one of the two.")
        if lora is None:
            if is_quantized(self.model) or getattr(self._core, "is_quantized", False):
                raise ValueError("The model's weights are quantised, so only adapters can train on it; give a rank.")
            if self.lora_rank is not None:
                self.model = merged(self.model)
            self.model.requires_grad_(True)
            self._left_its_base = True
            # Saving needs these, and must not be the first to find that they fail.
            self._check_savable()
            _ = self._origin and (self._origin.unloaded, self._origin.code)
        elif self.lora_rank == lora:
            self.model.set_adapter(self.model.active_adapter)
            self.model.active_peft_config.inference_mode = False
            self.model.base_model._mark_only_adapters_as_trainable(self._core)  # and the biases that `bias` names
        elif self.lora_rank is not None:
            raise ValueError(
                f"The model has an adapter of rank {self.lora_rank}, not {lora}; "
                f"go on with rank {self.lora_rank}, or start from its base model."
            )
        elif self._left_its_base:
            raise ValueError(
                "The model was prepared to train in full, so a new adapter would name a base that it no longer is; "
                "save it, and load that folder first."
            )
        elif self.has_experts:
            self.model = add_lora(self.model, lora)
        else:
            self.model = get_peft_model(self.model, lora_config(self.model, lora, target_modules="all-linear"))
        if freeze:
            introspection.freeze(self.model, *freeze)
        self.train()

    def balancer(self, optimizer: torch.optim.Optimizer, **settings: Any) -> Balancer | None:
        """A `Balancer` for the model. None if it has no experts, or (with a warning) routers that cannot be read."""
        if not self.has_experts:
            return None
        if not settings and any(layer.formula is None for layer in layers_of(self.model)):
            warnings.warn(f"The routers of {type(self._core).__name__} cannot be read, so go unbalanced.", stacklevel=2)
            return None
        return Balancer(self.model, optimizer, **settings)

    def save(self, folder: Path) -> None:
        """Write a transformers checkpoint or, for a model with adapters, a PEFT adapter that names its base."""
        self._check_savable()
        with output_folder(Path(folder)) as out, staged(out) as scratch:
            write = write_adapter if isinstance(self.model, PeftModel) else write_checkpoint
            write(self.model, self._origin, scratch)
            if (tokenizer := self.tokenizer) is not None:
                sampling = self._core.generation_config.to_diff_dict()
                is_as_loaded = self._origin is not None and sampling == self._origin.sampling
                (tokenizer if is_as_loaded else replace(tokenizer, sampling=sampling)).save(scratch)

    def _check_savable(self) -> None:
        if isinstance(self.model, PeftModel):
            held, active = list(self.model.peft_config), self.model.active_adapters
            if not held == active == ["default"]:
                raise ValueError(
                    f"The model has the adapters {held}, of which {active} are on, but a folder loads only one named "
                    "'default'; store them with model.model.save_pretrained."
                )
            return
        if getattr(self.model, "is_quantized", False):
            return
        if is_quantized(self.model):
            self.model.save_pretrained()  # which refuses, and says why
        with on_meta_device():
            described = type(self._core)(copy.deepcopy(self._core.config))
        check_same_model(self._core, described)
