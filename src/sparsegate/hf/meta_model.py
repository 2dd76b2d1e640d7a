"""A transformers model without its weights, from its config.json."""

import copy
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from sparsegate.checkpoints.families.rotary import context_length
from sparsegate.hf.introspection import Block

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
"""The names under which families state E."""


@contextmanager
def on_meta_device() -> Iterator[None]:
    """Build on the meta device. Any fault is a ValueError, and transformers' advice on running the model is dropped."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), torch.device("meta"):
            yield
    except Exception as error:  # a bad value fails wherever a family's code first meets it
        reason = " ".join(str(error).split())
        raise ValueError(f"transformers cannot build a model of this config.json ({reason:.300})") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def config_of(stated: Mapping[str, Any]) -> Any:
    """Read a config.json, with transformers' defaults for all that it leaves out."""
    if (model_type := str(stated.get("model_type"))) not in transformers.CONFIG_MAPPING:
        why = "needs custom code, which sparsegate never runs" if "auto_map" in stated else "is not known"
        raise ValueError(f"model_type {model_type!r:.60} {why}; a later transformers may have it")
    kind = transformers.CONFIG_MAPPING[model_type]
    with on_meta_device():
        return kind.from_dict(kind._decode_special_floats(copy.deepcopy(dict(stated))))  # JSON has no infinity


def max_length_of(config: Any) -> int | None:
    """The longest sequence that a model was made for. Recurrent models state none."""
    text = config.get_text_config()
    stated = getattr(text, "max_position_embeddings", None)
    return context_length(text.to_dict() | {"max_position_embeddings": stated}) if stated and stated > 0 else None


def options_of(block: Block, config: Any) -> dict[str, Any]:
    """A layer's settings, wherever its family keeps them."""
    return {**vars(config), **vars(block.module), **vars(block.router or block.module)}


def groups_of(block: Block, config: Any) -> tuple[int, int]:
    """How many equal runs of consecutive experts a layer has, and how many of them a token may use."""
    options = options_of(block, config)
    is_limited = options.get("num_group") and options.get("topk_group") and options.get("topk_method") != "greedy"
    return (options["num_group"], options["topk_group"]) if is_limited else (1, 1)


class MetaModel:
    """A causal language model on the meta device: which weights it has, and which a stored tensor belongs to."""

    def __init__(self, stated: Mapping[str, Any]) -> None:
        config = config_of(stated)
        with on_meta_device():
            self.model: Any = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        self.weights: dict[str, torch.Tensor] = self.model.state_dict()
        rules = get_model_conversion_mapping(self.model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def weight_name(self, stored: str) -> str | None:
        """The weight that `from_pretrained` loads a stored tensor into, if any."""
        for rules in ((self._renamings, self._converters), ([], [])):
            name, _ = rename_source_key(stored, *rules, self.model.base_model_prefix, self.weights)
            if name in self.weights:
                return name
        return None

    def is_converted(self, stored: str) -> bool:
        """Whether loading changes more of a stored tensor than its name."""
        return rename_source_key(stored, self._renamings, self._converters)[1] is not None
