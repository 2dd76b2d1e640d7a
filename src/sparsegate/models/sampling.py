"""From logits to tokens."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

_GREEDY_BELOW = 1e-6
_BLOCK = 512


class SamplingOptions(TypedDict, total=False):
    """The keywords that every way of generating takes beside the temperature. `Sampling` describes them."""

    top_p: float
    seed: int | None


@dataclass(frozen=True)
class Sampling:
    """How a token is chosen.

    Attributes:
        temperature: 0 takes the likeliest token; 1 samples from the model's distribution.
        top_p: sample among the likeliest tokens that hold this share of the probability.
        seed: makes sampling repeatable. Without it, torch's global generator gives one.
    """

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(
                f"temperature={self.temperature} is not allowed; choose 0 for the likeliest token, or more."
            )
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p={self.top_p} is not a share; choose a value above 0 and at most 1.")

    def randoms(self, prompts: Sequence[list[int]]) -> list[Random]:
        """Each prompt's own random numbers, the same in any batch. A repeated prompt gets others each time."""
        seed = self.seed
        if seed is None and self.temperature >= _GREEDY_BELOW:
            seed = int(torch.randint(2**62, (), device="cpu"))
        repeats = Counter[str]()
        randoms = []
        for prompt in map(str, prompts):
            randoms.append(Random(f"{seed} {repeats[prompt]} {prompt}"))
            repeats[prompt] += 1
        return randoms

    def choose(self, logits: Tensor, randoms: Sequence[Random]) -> list[int]:
        """A token for each row of logits [B, V]."""
        if not logits.is_cpu:
            return self._choose_by_sorting(logits.float(), randoms)
        rows = (logits if logits.dtype == torch.float32 else logits.float()).numpy(force=True)
        return [self._choose_by_rejection(row, random) for row, random in zip(rows, randoms, strict=True)]

    def _choose_by_rejection(self, logits: np.ndarray, random: Random) -> int:
        """Draw from the whole distribution. If that lands past `top_p`, draw again among the likelier tokens.

        A CPU sorts a vocabulary in about the time of the model's step. This takes one round with probability `top_p`,
        and each round halves the mass on average.
        """
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise _not_finite()
        if self.temperature < _GREEDY_BELOW:
            return best
        weights = logits - logits[best]
        weights *= 1 / self.temperature
        np.exp(weights, out=weights)
        starts, nucleus = np.arange(0, len(weights), _BLOCK), None
        while True:
            sums = np.add.reduceat(weights, starts).cumsum(dtype=np.float64)
            first = _BLOCK * _draw(sums, random)
            token = first + _draw(weights[first : first + _BLOCK].cumsum(dtype=np.float64), random)
            if self.top_p == 1 or token == best:
                return token
            nucleus = nucleus or self.top_p * sums[-1]
            weights *= weights > weights[token]
            if weights.sum() < nucleus:
                return token

    def _choose_by_sorting(self, logits: Tensor, randoms: Sequence[Random]) -> list[int]:
        """For an accelerator, which sorts a batch at once and should be waited for only once."""
        tops, tokens = logits.max(-1, keepdim=True)
        if self.temperature >= _GREEDY_BELOW:
            probs, order = ((logits - tops) / self.temperature).softmax(-1).sort(descending=True)
            sums = probs.cumsum(-1)
            last = (sums[:, :-1] < self.top_p * sums[:, -1:]).sum(-1, keepdim=True)
            draws = sums.gather(-1, last) * sums.new_tensor([[random.random()] for random in randoms])
            tokens = order.gather(-1, (sums < draws).sum(-1, keepdim=True).minimum(last))
        chosen = tokens.where(tops.isfinite(), -1)[:, 0].tolist()
        if -1 in chosen:
            raise _not_finite()
        return chosen


def _draw(sums: np.ndarray, random: Random) -> int:
    """An index, given the running sums of the weights. One of weight 0 is never drawn."""
    return int(sums.searchsorted((1 - random.random()) * sums[-1]))


def _not_finite() -> FloatingPointError:
    return FloatingPointError("The model's logits are not finite; its weights are damaged or overflow their dtype.")
