"""What an inspection finds. Shares run from 0 to 1, and a share of nothing is None.

A token's first choice is the expert that it weighs most. An expert's use is the share of some tokens that run it, so
the uses of a layer's experts sum to the experts per token.
"""

from dataclasses import dataclass, field, is_dataclass
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

MIN_COUNT = 10
"""A share of fewer occurrences is not ranked: a token seen once goes to its experts every time."""


@dataclass(frozen=True)
class Repeats:
    """How often neighbours in a window have the same first choice, or any expert in common (Mixtral, table 5).

    Each stands beside its chance if experts were drawn evenly, and its chance at the load that the text has.
    """

    first_choice_repeat: float | None
    first_choice_chance_even: float | None
    first_choice_chance_observed: float | None
    any_choice_repeat: float | None
    any_choice_chance_even: float | None
    any_choice_chance_observed: float | None


@dataclass(frozen=True)
class DomainRoutes(Repeats):
    """One domain in one layer. A distance is the share of one load that must move to make it the other."""

    use: list[float]
    halves: list[list[float]]
    """The use in the first half of its tokens, and in the second."""
    halves_distance: float | None
    distances: dict[str, float | None]
    """To each other domain."""


@dataclass(frozen=True)
class TokenCount:
    text: str
    count: int
    share: float
    """Of the token's occurrences."""


@dataclass(frozen=True)
class Pair:
    """`share` of the tokens that run `expert` run `partner` too (OLMoE, eq. 6)."""

    expert: int
    partner: int
    share: float


@dataclass(frozen=True)
class Saturation:
    """The share of the choices, and of the first choices, that another checkpoint makes too (OLMoE, eq. 5)."""

    share: float | None
    first_choice: float | None
    chance_even: float
    chance_observed: float | None


@dataclass(frozen=True)
class Layer(Repeats):
    """One MoE layer, over all domains. Lists that are not described have an entry for each expert."""

    layer: int
    """The number of its block in the model."""
    visit: int
    """0, unless a looped model comes to the layer again."""
    num_experts: int
    experts_per_token: float
    unrouted: float
    """The share of tokens that run no expert."""
    counts: list[int]
    load: list[float]
    """`counts` as shares."""
    max_vio: float
    entropy: float
    """Of the load, in nats."""
    dead_experts: int
    domains: dict[str, DomainRoutes]
    domain_distance: float | None
    """The mean distance between two domains."""
    halves_distance: float | None
    """Its control: the mean distance between the halves of one domain."""
    use_by_position: dict[str, list[float]]
    use_by_kind: dict[str, list[float]]
    top_tokens: list[list[TokenCount]]
    """The tokens that the expert takes most often."""
    loyal_tokens: list[list[TokenCount]]
    """The tokens that go to it in the largest share of their occurrences, of which they have at least MIN_COUNT."""
    top_pairs: list[Pair]
    """The strongest co-activations of experts that ran at least MIN_COUNT times."""
    saturation: Saturation | None
    pair_counts: NDArray[np.int64] = field(repr=False, compare=False)
    """[E, E] tokens that run both of two different experts."""

    @property
    def name(self) -> str:
        return f"{self.layer} ({self.visit + 1})" if self.visit else str(self.layer)

    @property
    def co_activation(self) -> NDArray[np.float64]:
        """[E, E], the share of the tokens of the row's expert that run the column's too. The diagonal is 0."""
        return self.pair_counts / np.maximum(self.counts, 1)[:, None]


@dataclass(frozen=True)
class Excerpt:
    """The start of a domain, with its routes."""

    spans: list[tuple[str, int, int]]
    """Text, and the range of the tokens that spell it: one, several for a split character, none between documents."""
    experts: list[list[list[int]]]
    """By layer and token, the heaviest first."""


@dataclass(frozen=True)
class Inspection:
    """`domains`, `positions` and `kinds` each divide the `tokens`, and hold the counts."""

    model: str
    against: str | None
    context: int
    tokens: int
    domains: dict[str, int]
    positions: dict[str, int]
    kinds: dict[str, int]
    token_coverage: float
    """The share of the text that `top_tokens` and `loyal_tokens` draw on: all, or its commonest tokens."""
    layers: list[Layer] = field(repr=False)
    excerpts: dict[str, Excerpt] = field(repr=False)

    def mean(self, figure: str) -> float | None:
        """Average a field of `Layer` over the layers that have it."""
        return mean_of([getattr(layer, figure) for layer in self.layers])

    def to_dict(self) -> dict[str, Any]:
        """Give everything but the excerpts and the whole matrices of pairs, in the types of JSON."""
        return _plain(self)


def mean_of(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _plain(value: Any) -> Any:
    if isinstance(value, TokenCount):  # most of what there is
        return dict(vars(value))
    if isinstance(value, list):
        return list(value) if value and isinstance(value[0], int | float) else [_plain(each) for each in value]
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if is_dataclass(value):
        return {name: _plain(each) for name, each in vars(value).items() if name not in ("excerpts", "pair_counts")}
    return value
