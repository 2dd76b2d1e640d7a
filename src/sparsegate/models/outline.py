"""A model as sizes: all that its costs depend on, whether it runs in our decoder or in transformers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from sparsegate.models.tensors import TensorSpec


def precision_of(spec: TensorSpec) -> str:
    """Its quantised format, or else its width: float16 is sized as bfloat16."""
    return spec.kind if spec.format or spec.dtype == torch.float32 else "bfloat16"


def activation_bytes(precision: str) -> int:
    return 4 if precision == "float32" else 2


class EvenRouting(NamedTuple):
    """One MoE layer's routing on average, when tokens choose independently and every expert is equally likely.

    With groups, a token takes `top_groups` of them, and its experts among theirs.

    Attributes:
        top_k: the mean number of experts for a token, which need not be whole under expert choice.
        width: of the tokens that the experts take and give.
    """

    experts: int
    top_k: float
    width: int
    groups: int = 1
    top_groups: int = 1

    @property
    def share(self) -> float:
        """Of the experts, for one token."""
        return self.top_k / self.experts

    def experts_hit(self, tokens: int) -> float:
        return self.experts * (1 - (1 - self.share) ** tokens)

    def rows(self, tokens: int) -> float:
        """The tokens of each expert that is hit."""
        return tokens * self.top_k / self.experts_hit(tokens)

    def devices_reached(self, devices: int) -> float:
        """How many of `devices`, each with a run of consecutive experts, hold one or more of a token's."""
        groups, top = self.groups, self.top_groups
        if groups % devices and devices % groups:  # devices cut across groups, which are then left out
            groups = top = 1
        size, held = self.experts // groups, max(groups // devices, 1)
        each = min(self.experts // devices, size)
        ways = {
            kept: math.comb(held, kept) * math.comb(groups - held, top - kept) for kept in range(min(held, top) + 1)
        }
        missed = sum(
            count / math.comb(groups, top) * _chance_of_none(kept * each, top * size, self.top_k)
            for kept, count in ways.items()
        )
        return devices * (1 - missed)


def _chance_of_none(marked: int, among: int, draws: float) -> float:
    """That `draws` different experts of `among` include none of the `marked`."""
    if (spare := among - draws - marked + 1) <= 0:
        return 0.0
    logs = math.lgamma(among - draws + 1) + math.lgamma(among - marked + 1)
    return math.exp(logs - math.lgamma(spare) - math.lgamma(among + 1))


class Weight(NamedTuple):
    """A tensor of the state dict. Tied ones appear once.

    Attributes:
        specs: what it is in a model of each precision, which may be narrower than its own.
        parameters: 0 for a buffer.
        uses: how often a token meets it. 0 for a table that is only looked up, and outside the language model.
        routing: set for routed experts, which are [E, outputs, inputs].
    """

    name: str
    specs: Mapping[str, TensorSpec]
    parameters: int
    uses: int
    routing: EvenRouting | None
    is_head: bool

    @property
    def active(self) -> float:
        return self.parameters * self.routing.top_k / self.routing.experts if self.routing else self.parameters

    @property
    def saved_activations(self) -> float:
        """For each token. A matmul saves its input and its output; the experts op, only what lies between its two."""
        shape = self.specs["float32"].shape
        if len(shape) < 2 or self.is_head or self.name.endswith("bias"):
            return 0
        if "down" in self.name.rpartition(".")[2]:
            return shape[-2]
        return math.prod(shape) / self.routing.width * self.routing.share if self.routing else shape[-2] + shape[-1]


class Cached(NamedTuple):
    """One tensor of a sequence's cache: `numbers` for each token, up to `limit` tokens. A recurrent state's is 1."""

    numbers: int
    least_itemsize: int
    limit: int | None


class Attention(NamedTuple):
    """One attention layer: the FLOPs of one query with one key and its value, and the most keys that a query sees."""

    flops: int
    window: int | None


@dataclass(frozen=True)
class Outline:
    """What cannot be known is None.

    Attributes:
        precision: the one that the weights are stored in.
        routings: one for each MoE layer that a token passes.
        is_decoder: False for an encoder and a decoder, where the cost of "a token" has no one meaning.
        in_transformers: whether `load` would run it there, and not in our decoder.
    """

    architecture: str
    layers: int
    max_length: int | None
    precision: str
    weights: list[Weight]
    embedding_parameters: int
    routings: list[EvenRouting]
    cache: list[Cached] | None
    attention: list[Attention] | None
    is_decoder: bool = True
    in_transformers: bool = False
    notes: tuple[str, ...] = ()

    @cached_property
    def total_parameters(self) -> int:
        return sum(weight.parameters for weight in self.weights)

    @cached_property
    def routed_parameters(self) -> int:
        return sum(weight.parameters for weight in self.weights if weight.routing)

    @cached_property
    def active_parameters(self) -> int:
        return sum(round(weight.active) for weight in self.weights)

    @property
    def precisions(self) -> list[str]:
        return list(self.weights[0].specs)

    def weight_bytes(self, precision: str, devices: int = 1) -> int:
        """On each of `devices` that share the routed experts, and all hold the rest."""
        return sum(weight.specs[precision].nbytes // (devices if weight.routing else 1) for weight in self.weights)

    def cache_bytes(self, precision: str, context: int) -> int | None:
        """Of one sequence of `context` tokens."""
        if self.cache is None:
            return None
        size = activation_bytes(precision)
        return sum(numbers * max(least, size) * min(context, limit or context) for numbers, least, limit in self.cache)

    @cached_property
    def weight_flops(self) -> float:
        """Of one token's forward pass."""
        return 2 * sum(weight.active * weight.uses for weight in self.weights)

    def attention_flops(self, context: int) -> float:
        """Of the last of `context` tokens. 0 if they are unknown."""
        return sum(flops * min(context, window or context) for flops, window in self.attention or ())

    def mean_attention_flops(self, context: int) -> float:
        """Of the average token in a causal sequence of `context`. 0 if they are unknown."""
        spans = ((flops, min(context, window or context)) for flops, window in self.attention or ())
        return sum(flops * span * (1 - (span - 1) / (2 * context)) for flops, span in spans)

    def exchanged_bytes(self, precision: str, devices: int) -> float:
        """What crosses between devices for one token's forward pass.

        It goes once to each device that it reaches, with an int32 id and an fp32 weight for each choice, and back.
        """
        reached = {routing: routing.devices_reached(devices) for routing in set(self.routings)}
        visits = (
            (2 * each.width * activation_bytes(precision) + 8 * each.top_k, reached[each]) for each in self.routings
        )
        return sum(nbytes * count for nbytes, count in visits) * (devices - 1) / devices
