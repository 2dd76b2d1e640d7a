"""How much each expert contributes to a model's work on some text."""

import hashlib
import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsegate.data import Tokens, batches, total_loss
from sparsegate.models import LanguageModel
from sparsegate.routes import routed_layers, watch_routes

_PAIRS_AT_ONCE = 8192
_HELD_OUT_ONE_IN = 4

OnTokens = Callable[[int], None]
"""Called with the number of tokens in each batch that has been read."""


class Usage(NamedTuple):
    """Sums over the tokens that reach each expert, [layers, E]: of 1, of |weight x output|, and of its square."""

    visits: Tensor
    norms: Tensor
    squares: Tensor


CRITERIA: dict[str, Callable[[Usage], Tensor]] = {
    "energy": lambda usage: usage.squares,
    "contribution": lambda usage: usage.norms,
    "mean": lambda usage: usage.norms / usage.visits.clamp(min=1),
    "frequency": lambda usage: usage.visits,
}


def sample(windows: Iterable[Tokens], tokens: int, seed: int) -> tuple[list[Tokens], list[Tokens]]:
    """Draw about `tokens` evenly from all the windows, and part them into those to score on and those held out.

    The draw is by a hash of a window's content, so a repeated window is taken once, and is never on both sides.
    """
    drawn: dict[int, Tokens] = {}
    heap: list[int] = []
    total, salt = 0, str(seed).encode()
    for window in windows:
        key = int.from_bytes(hashlib.blake2b(salt + window.tobytes(), digest_size=8).digest())
        if key not in drawn:
            drawn[key], total = window.copy(), total + len(window)  # a view would keep its whole piece of text
            heapq.heappush(heap, key)
            while total - len(drawn[heap[0]]) >= tokens:
                total -= len(drawn.pop(heapq.heappop(heap)))
    rows, held = [drawn[key] for key in sorted(drawn)], len(drawn) // _HELD_OUT_ONE_IN
    return sorted(rows[held:], key=len), sorted(rows[:held], key=len)


def measure(model: LanguageModel, rows: Sequence[Tokens], on_tokens: OnTokens = lambda tokens: None) -> Usage:
    """Run the model on the rows, and each chosen expert again by itself, since a layer gives only their sum."""
    layers = routed_layers(model)
    sums = torch.zeros(len(layers), layers[0].num_experts, len(Usage._fields), dtype=torch.float64)
    mask: Tensor | None = None

    def on_routes(index: int, x: Tensor, expert_ids: Tensor, weights: Tensor) -> None:
        live = expert_ids < layers[index].num_experts
        if mask is not None:
            live &= mask.to(live.device).view(-1, 1)
        for pairs in live.nonzero().split(_PAIRS_AT_ONCE):
            token, choice = pairs.unbind(1)
            ids = expert_ids[token, choice]
            outputs = layers[index].experts(x[token], ids[:, None], weights[token, choice][:, None])
            norms = outputs.float().norm(dim=-1).cpu().double()
            sums[index].index_add_(0, ids.cpu(), torch.stack([torch.ones_like(norms), norms, norms.square()], 1))

    with watch_routes(model, on_routes):
        for batch in batches(rows):
            mask = batch.mask
            total_loss(model, batch)
            on_tokens(batch.tokens)
    return Usage(*sums.unbind(-1))


def mean_loss(model: LanguageModel, rows: Sequence[Tokens], on_tokens: OnTokens = lambda tokens: None) -> float:
    nats, scored = 0.0, 0
    for batch in batches(rows):
        nats, scored = nats + total_loss(model, batch), scored + batch.scored
        on_tokens(batch.tokens)
    return nats / scored


def best(saliency: Tensor, keep: int, groups: int = 1) -> Tensor:
    """The [layers, keep] experts with the highest saliency [layers, E], in order, and as many from each group."""
    ranked = saliency.unflatten(1, (groups, -1)).argsort(descending=True, stable=True)
    firsts = torch.arange(groups)[:, None] * ranked.shape[-1]
    return (ranked[..., : keep // groups] + firsts).flatten(1).sort().values
