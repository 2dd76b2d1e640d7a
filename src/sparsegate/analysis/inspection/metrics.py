"""From one layer's counts to its figures."""

from collections.abc import Sequence
from itertools import combinations
from math import comb

import numpy as np
import torch

from sparsegate.analysis.inspection.counts import Counts, DomainCounts, LayerCounter, RouteCounter
from sparsegate.analysis.inspection.results import (
    MIN_COUNT,
    DomainRoutes,
    Layer,
    Pair,
    Repeats,
    Saturation,
    TokenCount,
    mean_of,
)
from sparsegate.analysis.inspection.vocabulary import KINDS, Vocabulary
from sparsegate.routes import describe_load

TOP_TOKENS = 6
TOP_PAIRS = 8

_NO_NEIGHBOURS = Repeats(None, None, None, None, None, None)


def describe_layer(
    layer: LayerCounter, counter: RouteCounter, names: list[str], positions: list[str], *, compared: bool
) -> Layer:
    """`names` are those of the domains, and `positions` those of the ranges of positions."""
    counts = layer.counts.by_kind.sum(0)
    load = describe_load(counts.tolist())
    domains = _describe_domains(layer, counter.sizes, names)
    unrouted = sum(int(each.sizes[0]) for each in layer.domains)
    pair_counts = layer.counts.pairs
    pair_counts += pair_counts.T
    top_tokens, loyal_tokens = _top_tokens(torch.from_numpy(layer.counts.by_token), counter.vocabulary)
    return Layer(
        **vars(_pooled(list(domains.values()), [int(each.neighbours[0]) for each in layer.domains])),
        **layer.call._asdict(),
        experts_per_token=int(counts.sum()) / counter.tokens,
        unrouted=unrouted / counter.tokens,
        counts=counts.tolist(),
        **load,
        entropy=float(torch.special.entr(torch.tensor(load["load"], dtype=torch.float64)).sum()),
        domains=domains,
        domain_distance=mean_of([domains[one].distances[other] for one, other in combinations(names, 2)]),
        halves_distance=mean_of([each.halves_distance for each in domains.values()]),
        use_by_position=_uses(positions, layer.counts.by_position, counter.positions),
        use_by_kind=_uses(KINDS, layer.counts.by_kind, counter.kinds),
        top_tokens=top_tokens,
        loyal_tokens=loyal_tokens,
        top_pairs=_top_pairs(pair_counts, counts),
        saturation=_saturation(layer, counts, counter.tokens, counter.tokens - unrouted) if compared else None,
        pair_counts=pair_counts,
    )


def _describe_domains(layer: LayerCounter, sizes: list[int], names: list[str]) -> dict[str, DomainRoutes]:
    totals = {name: counts.halves.sum(0) for name, counts in zip(names, layer.domains, strict=True)}
    return {
        name: DomainRoutes(
            **vars(_repeats(counts, np.concatenate(sample), size)),
            use=(totals[name] / size).tolist(),
            halves=(counts.halves / [[max(size // 2, 1)], [size - size // 2]]).tolist(),
            halves_distance=_distance(*counts.halves),
            distances={other: _distance(totals[name], totals[other]) for other in names if other != name},
        )
        for name, counts, sample, size in zip(names, layer.domains, layer.samples, sizes, strict=True)
    }


def _distance(first: Counts, second: Counts) -> float | None:
    """The total variation distance of two loads."""
    if not (first.any() and second.any()):
        return None
    return float(np.abs(first / first.sum() - second / second.sum()).sum() / 2)


def _repeats(counts: DomainCounts, sample: Counts, tokens: int) -> Repeats:
    neighbours, same_first, overlapping = counts.neighbours.tolist()
    if not neighbours:
        return _NO_NEIGHBOURS
    num_experts, firsts = len(counts.firsts), counts.firsts / tokens
    sizes = {size: count / tokens for size, count in enumerate(counts.sizes.tolist()) if count}
    # With K experts for every token, this is 1 - C(E - K, K) / C(E, K).
    overlap_if_even = sum(
        sizes[one] * sizes[other] * (1 - comb(num_experts - one, other) / comb(num_experts, other))
        for one in sizes
        for other in sizes
    )
    return Repeats(
        same_first / neighbours,
        float(firsts.sum()) ** 2 / num_experts,
        float(firsts @ firsts),
        overlapping / neighbours,
        overlap_if_even,
        _overlap_among(sample, num_experts),
    )


def _overlap_among(expert_ids: Counts, num_experts: int) -> float:
    """The share of all pairs of these [n, K] tokens that have an expert in common. The loads alone do not tell it."""
    count = len(expert_ids)
    ids = torch.from_numpy(expert_ids).clamp(0, num_experts)
    runs = torch.zeros(count, num_experts + 1).scatter_(1, ids, 1)[:, :-1]
    return np.count_nonzero((runs @ runs.T).fill_diagonal_(0).numpy() > 0) / (count * (count - 1))


def _pooled(domains: Sequence[Repeats], neighbours: list[int]) -> Repeats:
    """Weigh the domains' figures by their pairs. That neighbours share a domain must not count as beating chance."""
    rows = [[getattr(each, name) or 0.0 for name in Repeats.__dataclass_fields__] for each in domains]
    return Repeats(*np.average(rows, 0, neighbours).tolist()) if any(neighbours) else _NO_NEIGHBOURS


def _uses(names: Sequence[str], counts: Counts, tokens: Counts) -> dict[str, list[float]]:
    return {name: (row / total).tolist() for name, row, total in zip(names, counts, tokens, strict=True) if total}


def _top_tokens(counts: torch.Tensor, vocabulary: Vocabulary) -> tuple[list[list[TokenCount]], ...]:
    """Rank [tokens, E] counts for each expert: by count, and by share. Of equals, the commoner token comes first."""
    occurrences, ids = vocabulary.occurrences[: len(counts)], vocabulary.ids.tolist()
    totals = occurrences.tolist()

    def best(scores: torch.Tensor) -> list[list[TokenCount]]:
        order = scores.T * len(scores) - torch.arange(len(scores))
        ranks = order.topk(min(TOP_TOKENS, len(scores))).indices
        return [
            [TokenCount(vocabulary.text(ids[r]), n, n / totals[r]) for r, n in zip(*row, strict=True) if n]
            for row in zip(ranks.tolist(), counts.T.gather(1, ranks).tolist(), strict=True)
        ]

    common = torch.from_numpy(occurrences[occurrences >= MIN_COUNT])
    return best(counts.long()), best((counts[: len(common)].long() << 32) // common[:, None])


def _top_pairs(pair_counts: Counts, counts: Counts) -> list[Pair]:
    experts, partners = np.nonzero(pair_counts)
    shares = np.where(counts[experts] >= MIN_COUNT, pair_counts[experts, partners] / counts[experts], 0)
    best = np.argsort(-shares, kind="stable")[:TOP_PAIRS]
    return [Pair(int(experts[i]), int(partners[i]), float(shares[i])) for i in best if shares[i]]


def _saturation(layer: LayerCounter, counts: Counts, tokens: int, routed: int) -> Saturation:
    choices, (agreed, same_first), other_use = int(counts.sum()), layer.agreed.tolist(), layer.others / tokens
    if not choices:
        return Saturation(None, None, float(other_use.mean()), None)
    return Saturation(
        agreed / choices, same_first / routed, float(other_use.mean()), float(counts @ other_use) / choices
    )
