"""Taking experts out of a stored model. The result computes what the model does with their router logits masked."""

import logging
import math
import re
from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from sparsegate.checkpoints import Checkpoint, Source
from sparsegate.checkpoints.families.base import Weights
from sparsegate.layers import MoEConfig
from sparsegate.layers.validation import validate
from sparsegate.models.lazy_checkpoint import LazyCheckpoint
from sparsegate.models.tokenizer_files import TokenizerFiles
from sparsegate.surgery.checkpoints import float_tensors, lazy_checkpoint

log = logging.getLogger(__name__)

_QUARTER = 0.25
# Our weights that have a row for each expert. A hierarchical router's others have one for each group.
_PER_EXPERT = re.compile(r"blocks\.(\d+)\.feed_forward\.(experts\.\w+|router\.(weight|noise_weight|bias|threshold))")


class Cut(ABC):
    """A checked plan to leave `keep` of the `experts` in each of a model's MoE `layers`, as many in each group."""

    top_k: int

    def __init__(self, layers: int, experts: int, groups: int, keep: int | None, remove: float | None) -> None:
        self.layers, self.experts, self.groups = layers, experts, groups
        self.keep = _count(experts, groups, keep, remove)

    @abstractmethod
    def check_weights(self) -> None:
        """Read the headers of the weights, and refuse any that cannot be cut."""

    @abstractmethod
    def apply(self, kept: Tensor) -> LazyCheckpoint:
        """The model with the [layers, keep] experts that stay, which are in order."""


def plan_cut(source: Source, keep: int | None, remove: float | None, *, native: bool = False) -> Cut:
    """Refuse a model or a size that cannot be done, having fetched no weights."""
    if keep is not None and remove is not None:
        raise ValueError(f"keep={keep} and remove={remove} both set the size; give one of them.")
    if remove is not None and not 0 < remove < 1:
        raise ValueError(f"remove={remove} is not a share of the experts; choose between 0 and 1, such as 0.25.")
    return _OurCut(source, keep, remove, native) if source.is_ours else _TheirCut(source, keep, remove)


def _count(experts: int, groups: int, keep: int | None, remove: float | None) -> int:
    """Routers need groups of equal size, and rate a group by its best two experts."""
    asked = f"keep={keep}"
    if keep is None:
        share = remove or _QUARTER
        keep = experts - groups * math.floor(share * experts / groups + 0.5)
        asked = f"remove={share} leaves {keep}, which"
    if keep % groups or not 2 * groups <= keep < experts:
        if experts == 2 * groups or experts == groups:
            raise ValueError(f"The model has {experts} experts in {groups} group(s), and needs them all to route.")
        steps = f", in steps of {groups} so that its {groups} groups stay equal" if groups > 1 else ""
        raise ValueError(
            f"{asked} does not suit a model of {experts} experts; keep from {2 * groups} to {experts - groups}{steps}."
        )
    return keep


def _top_k(top_k: int, within_reach: int) -> int:
    if top_k > within_reach:
        log.warning("A token can reach only %d experts after pruning, so top_k falls from %d.", within_reach, top_k)
    return min(top_k, within_reach)


class _OurCut(Cut):
    def __init__(self, source: Source, keep: int | None, remove: float | None, native: bool) -> None:
        self._checkpoint, self._native = Checkpoint(source), native
        old, moe = self._checkpoint.config, self._checkpoint.config.moe
        self._depths = list(old.sparse_layers)
        if moe is None:
            raise ValueError(f"{source.name} is dense, so it has no experts to remove; give an MoE.")
        if len(set(old.sparse_layers.values())) > 1:
            raise ValueError(f"The MoE layers of {source.name} differ in their settings; give a model with one kind.")
        if moe.router == "hash":
            raise ValueError(f"{source.name} routes by token id, so its tokens have no second choice; give another.")
        super().__init__(len(self._depths), moe.num_experts, moe.num_groups, keep, remove)
        self.top_k = _top_k(moe.top_k, self.keep // moe.num_groups * moe.top_groups)
        smaller = {"num_experts": self.keep, "top_k": self.top_k, "num_devices": math.gcd(moe.num_devices, self.keep)}
        self._config = old.with_blocks(dict.fromkeys(self._depths, validate(MoEConfig, dict(moe) | smaller)))

    def check_weights(self) -> None:
        self._checkpoint.weights()

    def apply(self, kept: Tensor) -> LazyCheckpoint:
        weights = self._checkpoint.weights()
        for name, weight in weights.items():
            if match := _PER_EXPERT.fullmatch(name):
                weights[name] = weight.select(0, kept[self._depths.index(int(match[1]))])
        return lazy_checkpoint(self._config, weights, self._checkpoint.tokenizer, native=self._native)


class _TheirCut(Cut):
    def __init__(self, source: Source, keep: int | None, remove: float | None) -> None:
        from sparsegate.hf.pruning import PrunableModel

        self._source, self._model = source, (model := PrunableModel(source.config))
        super().__init__(model.layers, model.experts, model.groups, keep, remove)
        self.top_k = _top_k(model.top_k, self.keep // model.groups * model.top_groups + model.idle_experts)

    @cached_property
    def _stored(self) -> Weights:
        return self._model.without_drafting(float_tensors(self._source))

    def check_weights(self) -> None:
        self.apply(torch.arange(self.keep).expand(self.layers, -1))  # which reads no numbers until it is written

    def apply(self, kept: Tensor) -> LazyCheckpoint:
        config, tensors = self._model.config(self.keep, self.top_k), self._model.cut(self._stored, kept, self.top_k)
        return LazyCheckpoint(config, tensors, TokenizerFiles.read(self._source.folder))
