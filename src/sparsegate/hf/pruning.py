"""What changes in a transformers checkpoint when its layers have fewer experts.

No family is described here. The model is built twice without weights, and the two are compared.
"""

import copy
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from sparsegate.checkpoints.families.base import Weights
from sparsegate.hf.introspection import find_blocks, is_experts
from sparsegate.hf.meta_model import EXPERT_COUNTS, MetaModel, groups_of

log = logging.getLogger(__name__)

_TOP_KS = ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "top_k_experts")
_MTP_LAYERS = re.compile(r"num_nextn_predict_layers|mtp_num_hidden_layers|num_mtp_layers|num_mtp_modules")
_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")
_LAYER = re.compile(r"mtp\w*\.|.*?\.\d+\.")


class PrunableModel:
    """An MoE of transformers, from its config.json.

    Attributes:
        groups: the equal runs of consecutive experts, of which a token may use `top_groups`.
        idle_experts: further choices of the router that have no weights, and always stay.
    """

    def __init__(self, stated: Mapping[str, Any]) -> None:
        self._stated, self._meta = stated, MetaModel(stated)
        model = self._meta.model
        self._family, self._options = model.config.model_type, model.config.get_text_config().to_dict()
        if not any(map(is_experts, model.modules())):
            raise self._refusal("it is dense, or its experts are outside transformers' experts interface")
        self._blocks = find_blocks(model)
        self.layers, self.experts = len(self._blocks), len(self._blocks[0].experts.down_proj)
        for block in self._blocks:
            if len(block.experts.down_proj) != self.experts:
                raise self._refusal("its layers have different numbers of experts")
            if block.router is not None and not all(each.is_floating_point() for each in block.router.buffers()):
                raise self._refusal(f"{block.name} is routed by a fixed table, so its tokens have no second choice")
        top_ks = [self._options[name] for name in _TOP_KS if self._options.get(name)]
        if not top_ks:
            raise self._refusal("its config does not say how many experts a token uses")
        self.top_k: int = max(top_ks[0]) if isinstance(top_ks[0], list) else top_ks[0]
        self.groups, self.top_groups = groups_of(self._blocks[0], model.config.get_text_config())
        self.idle_experts: int = self._options.get("zero_expert_num") or 0

    def config(self, experts: int, top_k: int) -> dict[str, Any]:
        """The config.json of the smaller model. All else in it stays as it was stated."""
        stated = copy.deepcopy(dict(self._stated))
        text = stated.get("text_config", stated)

        def change(options: tuple[str, ...], new: Callable[[int], int]) -> None:
            known = text if any(text.get(name) for name in options) else self._options
            for name in options:
                if old := known.get(name):
                    text[name] = list(map(new, old)) if isinstance(old, list) else new(old)

        change(EXPERT_COUNTS, lambda _: experts)
        change(_TOP_KS, lambda old: min(old, top_k))
        text.update({name: 0 for name in text if _MTP_LAYERS.fullmatch(name) and text[name]})
        return stated

    def without_drafting(self, stored: Weights) -> Weights:
        """Leave out the layers that draft further tokens: the model never runs them, so their experts have no score."""
        unused = [name for name in stored if self._meta.weight_name(name) is None]
        layers = tuple({match[0] for name in unused if ".experts." in name and (match := _LAYER.match(name))})
        if left_out := {name for name in unused if name.startswith(layers)}:
            log.warning("Leaving out the layers that only draft further tokens, such as that of %s.", min(left_out))
        return {name: tensor for name, tensor in stored.items() if name not in left_out}

    def cut(self, stored: Weights, kept: Tensor, top_k: int) -> Weights:
        """The stored tensors of the smaller model, which has the `kept` [layers, experts] experts."""
        experts, tensors = kept.shape[1], {}
        axes = self._axes(MetaModel(self.config(experts, top_k)), self.experts - experts)
        numbers = [{expert: number for number, expert in enumerate(layer)} for layer in kept.tolist()]
        for name, tensor in stored.items():
            if (target := self._meta.weight_name(name)) not in axes:
                tensors[name] = tensor
                continue
            layer, axis = axes[target]
            if not (expert := _NUMBER.search(name)):
                axis = self._stored_axis(name, tensor.spec.shape, target, axis)
                others = torch.arange(self.experts, tensor.spec.shape[axis])  # for shared experts, or for taking none
                tensors[name] = tensor.select(axis, torch.cat([kept[layer], others]))
            elif (number := numbers[layer].get(int(expert[0]))) is not None:
                tensors[_NUMBER.sub(str(number), name)] = tensor
        return tensors

    def _axes(self, smaller: MetaModel, removed: int) -> dict[str, tuple[int, int]]:
        """The layer and the axis of each weight that shrinks."""
        prefixes = [block.name.rpartition(".")[0] + "." for block in self._blocks]
        axes = {}
        for name, weight in self._meta.weights.items():
            losses = [old - new for old, new in zip(weight.shape, smaller.weights[name].shape, strict=True)]
            if any(losses):
                layers = [layer for layer, prefix in enumerate(prefixes) if name.startswith(prefix)]
                if len(layers) != 1 or [loss for loss in losses if loss] != [removed]:
                    raise self._refusal(f"{name} depends on the number of experts, and is not theirs one by one")
                axes[name] = layers[0], losses.index(removed)
        if any(f"{block.name}.down_proj" not in axes for block in self._blocks):
            raise self._refusal("its config states the number of experts in a way that sparsegate does not know")
        return axes

    def _stored_axis(self, name: str, shape: tuple[int, ...], target: str, axis: int) -> int:
        """A file may store matrices transposed, or an expert's apart, but it stacks experts as the model does."""
        loaded = self._meta.weights[target].shape
        if len(shape) == 2 and shape[::-1] == loaded and self._meta.is_converted(name):
            return 1 - axis
        if shape == loaded or (len(loaded) == len(shape) == 3 and shape[axis] == loaded[axis]):
            return axis
        raise self._refusal(f"{name} has shape {list(shape)}, where its config.json implies {list(loaded)}")

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"This {self._family} model cannot be pruned, because {reason}; choose another model.")
