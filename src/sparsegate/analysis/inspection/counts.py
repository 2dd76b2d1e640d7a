"""Counts of routes, in tables whose size does not depend on the length of the text."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from sparsegate.analysis.inspection.collector import LayerCall, Routes
from sparsegate.analysis.inspection.domains import EXCERPT_TOKENS
from sparsegate.analysis.inspection.vocabulary import KINDS, Vocabulary
from sparsegate.data import Batch

Counts = NDArray[np.int64]

SAMPLE_TOKENS = 512
"""The tokens of a domain from which the chance of sharing an expert is estimated."""
TOKEN_CELLS = 1 << 26
"""Counters of (layer, token, expert). Where the text's vocabulary needs more, its rarest tokens go without."""


class Labels(NamedTuple):
    """What is known of each of T tokens before it is routed."""

    half: Counts
    """0 or 1: the half of its domain."""
    position: Counts
    """Its range of positions in the window: 0, 1, 2 to 3, 4 to 7, and so on."""
    kind: Counts
    rank: Counts
    """Its place in the vocabulary, by frequency."""


class DomainCounts(NamedTuple):
    """One domain in one layer."""

    halves: Counts
    """[2, E] tokens that run each expert."""
    firsts: Counts
    """[E] tokens that choose each first."""
    sizes: Counts
    """[E + 1] tokens that run 0, 1, 2, ... experts."""
    neighbours: Counts
    """Pairs of neighbours: all, those with the same first choice, and those with an expert in common."""


class LayerCounts(NamedTuple):
    """All domains in one layer. The last axis is the expert."""

    by_position: Counts
    by_kind: Counts
    by_token: NDArray[np.int32]
    pairs: Counts
    """Each pair of a token's experts is counted once, on either side of the diagonal."""


class LayerCounter:
    """Everything that is kept of one layer's routes."""

    def __init__(self, call: LayerCall, domains: int, positions: int, tokens: int) -> None:
        def zeros(*shape: int) -> Counts:
            return np.zeros(shape, np.int64)

        count = call.num_experts
        self.call = call
        self.counts = LayerCounts(
            zeros(positions, count), zeros(len(KINDS), count), np.zeros((tokens, count), np.int32), zeros(count, count)
        )
        self.domains = [DomainCounts(zeros(2, count), zeros(count), zeros(count + 1), zeros(3)) for _ in range(domains)]
        self.samples: list[list[Counts]] = [[] for _ in range(domains)]
        """For each domain, blocks of the [n, K] ids of its sampled tokens."""
        self.openings: list[list[Routes]] = [[] for _ in range(domains)]
        self.others = zeros(count)
        """Tokens that run each expert in the other checkpoint."""
        self.agreed = zeros(2)
        """The choices, and the first choices, that it makes too."""


class RouteCounter:
    """Counts the routes of domains of the given `sizes` in tokens. Each domain's batches must come in order."""

    def __init__(self, calls: list[LayerCall], sizes: list[int], context: int, vocabulary: Vocabulary) -> None:
        self.sizes, self.vocabulary = sizes, vocabulary
        self.tracked = min(len(vocabulary.ids), TOKEN_CELLS // sum(call.num_experts for call in calls))
        self.positions, self.kinds = np.zeros((context - 1).bit_length() + 1, np.int64), np.zeros(len(KINDS), np.int64)
        self.layers = [LayerCounter(call, len(sizes), len(self.positions), self.tracked) for call in calls]
        self._done = [0] * len(sizes)
        draw = np.random.default_rng(0).choice
        self._sampled = [np.sort(draw(size, min(size, SAMPLE_TOKENS), replace=False)) for size in sizes]

    @property
    def tokens(self) -> int:
        return sum(self._done)

    def add(self, domain: int, batch: Batch, routes: list[Routes], others: list[Routes] | None = None) -> None:
        """Count a batch's routes, and compare them with those of another checkpoint."""
        done, sampled = self._done[domain], self._sampled[domain]
        labels = self._label(batch, self.sizes[domain] // 2 - done)
        self._done[domain] += len(labels.half)
        self.positions += np.bincount(labels.position, minlength=len(self.positions))
        self.kinds += np.bincount(labels.kind, minlength=len(self.kinds))
        sampled = sampled[(sampled >= done) & (sampled < self._done[domain])] - done
        for index, (layer, choices) in enumerate(zip(self.layers, routes, strict=True)):
            _count(choices, labels, layer.domains[domain], layer.counts)
            if len(sampled):
                layer.samples[domain].append(choices.expert_ids[sampled])
            if done < EXCERPT_TOKENS:
                rest = slice(EXCERPT_TOKENS - done)
                layer.openings[domain].append(Routes(choices.expert_ids[rest].copy(), choices.weights[rest].copy()))
            if others is not None:
                _compare(choices, others[index], layer.others, layer.agreed)

    def _label(self, batch: Batch, first_half: int) -> Labels:
        ids = batch.ids.numpy()
        real = np.ones(ids.shape, bool) if batch.mask is None else batch.mask.numpy()
        _, ranges = np.frexp(np.arange(ids.shape[1]))  # the bit length of each position
        positions = np.broadcast_to(ranges.astype(np.int64), ids.shape)[real]
        half = (np.arange(len(positions)) >= first_half).astype(np.int64)
        return Labels(half, positions, self.vocabulary.kinds(ids)[real], self.vocabulary.ranks[ids[real]])


def _compiled(function: Callable[..., None]) -> Callable[..., None]:
    try:
        return njit(function, cache=True)
    except RuntimeError:  # there is nowhere to keep it
        return njit(function)


@njit(inline="always")  # type: ignore[untyped-decorator]
def _first_choice(routes: Routes, token: int, num_experts: int) -> int:
    """The heaviest expert, the earlier of equals, or -1."""
    expert_ids, weights = routes
    first, heaviest = -1, np.float32(-np.inf)
    for choice in range(expert_ids.shape[1]):
        if 0 <= expert_ids[token, choice] < num_experts and weights[token, choice] > heaviest:
            first, heaviest = expert_ids[token, choice], weights[token, choice]
    return first


@_compiled
def _count(routes: Routes, labels: Labels, domain: DomainCounts, layer: LayerCounts) -> None:
    expert_ids, num_experts = routes.expert_ids, len(domain.firsts)
    last_token = np.full(num_experts, -2)  # that ran each expert
    running = np.empty(num_experts, np.uint64)  # unsigned, which spares each index a test for wrapping around
    previous_first = -1
    for token in range(len(expert_ids)):
        size, overlaps = 0, False
        for choice in range(expert_ids.shape[1]):
            expert = expert_ids[token, choice]
            if 0 <= expert < num_experts and last_token[expert] != token:
                overlaps |= last_token[expert] == token - 1
                last_token[expert], running[size] = token, expert
                size += 1
        half, position, kind, rank = labels.half[token], labels.position[token], labels.kind[token], labels.rank[token]
        for place in range(size):
            one = running[place]
            domain.halves[half, one] += 1
            layer.by_position[position, one] += 1
            layer.by_kind[kind, one] += 1
            if rank < len(layer.by_token):
                layer.by_token[rank, one] += 1
            for earlier in range(place):
                layer.pairs[one, running[earlier]] += 1
        domain.sizes[size] += 1
        first = _first_choice(routes, token, num_experts)
        if size:
            domain.firsts[first] += 1
        if position:
            domain.neighbours[0] += 1
            domain.neighbours[1] += size > 0 and first == previous_first
            domain.neighbours[2] += overlaps
        previous_first = first


@_compiled
def _compare(routes: Routes, other: Routes, others: Counts, agreed: Counts) -> None:
    expert_ids, num_experts = routes.expert_ids, len(others)
    last_token = np.full(num_experts, -1)  # that ran each expert in the other checkpoint
    for token in range(len(expert_ids)):
        for expert in other.expert_ids[token]:
            if 0 <= expert < num_experts and last_token[expert] != token:
                last_token[expert] = token
                others[expert] += 1
        for expert in expert_ids[token]:
            if 0 <= expert < num_experts and last_token[expert] == token:
                last_token[expert] = -1
                agreed[0] += 1
        first = _first_choice(routes, token, num_experts)
        agreed[1] += first >= 0 and first == _first_choice(other, token, num_experts)
