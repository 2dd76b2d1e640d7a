"""A model as sizes: all that its costs depend on."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from sparsegate.analysis.sizing.routing import EvenRouting
from sparsegate.kernels.quantization import FORMATS


def all_precisions() -> list[str]:
    return ["float32", "bfloat16", *FORMATS]


def activation_bytes(precision: str) -> int:
    return 4 if precision == "float32" else 2


class Held(NamedTuple):
    """A tensor in a model of some precision. `kind` is its own precision, which may be wider."""

    kind: str
    nbytes: int


class Weight(NamedTuple):
    """One stored tensor.

    Attributes:
        parameters: 0 for a buffer.
        held: by each precision that the model can take.
        uses: how often a token meets it. 0 for a table that is only looked up.
        kept: the numbers that one token's matmul with it leaves for the backward pass.
        routing: set for routed experts.
    """

    parameters: int
    held: Mapping[str, Held]
    uses: int
    kept: float
    routing: EvenRouting | None

    @property
    def active(self) -> float:
        return self.parameters * self.routing.top_k / self.routing.experts if self.routing else self.parameters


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
        return list(self.weights[0].held)

    def weight_bytes(self, precision: str, devices: int = 1) -> int:
        """On each of `devices` that share the routed experts, and all hold the rest."""
        return sum(weight.held[precision].nbytes // (devices if weight.routing else 1) for weight in self.weights)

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
