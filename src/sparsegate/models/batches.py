"""Sequences that a model continues together. Each has a number, and none is padded, so none affects another."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from sparsegate.models.cache import Cache
from sparsegate.models.interface import LanguageModel
from sparsegate.models.running import device_of, inference


class Batch(ABC):
    """A model's memory of some sequences.

    Attributes:
        rows: the numbers of the sequences still in the batch, in the order of the logits that it gives.
    """

    def __init__(self, model: LanguageModel, count: int) -> None:
        self.model, self.device, self.rows = model, device_of(model), list(range(count))

    @staticmethod
    def of(model: LanguageModel, count: int) -> "Batch":
        return (_SharedCache if hasattr(model, "new_cache") else _CachePerLength)(model, count)

    def reserve(self, tokens: int) -> None:  # noqa: B027
        """Make room for so many tokens a sequence, if the model's cache lets it be done beforehand."""

    @abstractmethod
    def begin(self, prompts: Mapping[int, list[int]]) -> Tensor:
        """The logits after each prompt. What a sequence has read already is kept where the prompt agrees with it."""

    @abstractmethod
    def advance(self, tokens: Mapping[int, int]) -> Tensor:
        """The logits after one more token of each sequence. Here and in `begin`, one that is left out is over."""

    @abstractmethod
    def unread(self, prompts: Mapping[int, list[int]]) -> int:
        """How many tokens `begin` would read."""

    def _read(self, ids: Sequence[list[int]], cache: Any) -> tuple[Tensor, Any]:
        with inference(self.model):
            return self.model.next_logits(torch.tensor(ids, device=self.device), cache)


class _SharedCache(Batch):
    """For our decoder, whose cache holds sequences of any lengths: a step is one pass."""

    def __init__(self, model: Any, count: int) -> None:
        super().__init__(model, count)
        self.cache: Cache = model.new_cache(count)
        self.held: dict[int, list[int]] = {row: [] for row in self.rows}  # the cache has as many as its lengths say

    def reserve(self, tokens: int) -> None:
        self.cache.reserve(tokens)

    def unread(self, prompts: Mapping[int, list[int]]) -> int:
        return sum(len(prompt) - self._kept(row, prompt) for row, prompt in prompts.items())

    def begin(self, prompts: Mapping[int, list[int]]) -> Tensor:
        self._keep(prompts)
        self.cache.restart()
        self.cache.reserve(max(map(len, prompts.values())))
        unread = []
        for place, row in enumerate(self.rows):
            self.cache.truncate(place, kept := self._kept(row, prompts[row]))
            self.held[row] = list(prompts[row])
            unread.append(prompts[row][kept:])
        logits, first = [], 0
        for _, equally_long in groupby(unread, len):
            ids = list(equally_long)
            logits.append(self._read(ids, self.cache.part(first, first + len(ids)))[0])
            first += len(ids)
        return torch.cat(logits)

    def advance(self, tokens: Mapping[int, int]) -> Tensor:
        if len(tokens) < len(self.rows):
            self._keep(tokens)
        for row, token in tokens.items():
            self.held[row].append(token)
        return self._read([[tokens[row]] for row in self.rows], self.cache)[0]

    def _kept(self, row: int, prompt: list[int]) -> int:
        """The last token is always read, for its logits."""
        held = self.held[row]
        most = min(self.cache.lengths[self.rows.index(row)], len(prompt) - 1) if held else 0
        return next((i for i in range(most) if held[i] != prompt[i]), most)

    def _keep(self, wanted: Mapping[int, object]) -> None:
        for place in reversed(range(len(self.rows))):
            if self.rows[place] not in wanted:
                self.cache.remove(place)
                self.rows[place] = self.rows[-1]
                self.rows.pop()


@dataclass
class _Group:
    held: dict[int, list[int]]
    cache: Any = None


class _CachePerLength(Batch):
    """For any other model. Its cache is opaque, so a step is a pass for each length of prompt."""

    def __init__(self, model: LanguageModel, count: int) -> None:
        super().__init__(model, count)
        self.groups: list[_Group] = []

    def unread(self, prompts: Mapping[int, list[int]]) -> int:
        return sum(map(len, prompts.values())) - self._kept(prompts)

    def begin(self, prompts: Mapping[int, list[int]]) -> Tensor:
        if not (kept := self._kept(prompts)):
            by_length = defaultdict[int, dict[int, list[int]]](dict)
            for row, prompt in prompts.items():
                by_length[len(prompt)][row] = []
            self.groups = list(map(_Group, by_length.values()))
        return self._extend({row: prompt[kept:] for row, prompt in prompts.items()})

    def advance(self, tokens: Mapping[int, int]) -> Tensor:
        return self._extend({row: [token] for row, token in tokens.items()})

    def _kept(self, prompts: Mapping[int, list[int]]) -> int:
        """An opaque cache cannot be cut, so it serves only a lone prompt that continues all of it."""
        if len(prompts) > 1 or [group.held.keys() for group in self.groups] != [prompts.keys()]:
            return 0
        (held,), (prompt,) = self.groups[0].held.values(), prompts.values()
        return len(held) if prompt[:-1][: len(held)] == held else 0

    def _extend(self, unread: Mapping[int, list[int]]) -> Tensor:
        groups = [group for group in self.groups if not unread.keys().isdisjoint(group.held)]
        self.groups, self.rows, parts = [], [], []  # an interrupted pass may leave its cache half written
        for group in groups:
            ids = [unread.get(row, held[-1:]) for row, held in group.held.items()]  # one that is over idles along
            logits, group.cache = self._read(ids, group.cache)
            for held, new in zip(group.held.values(), ids, strict=True):
                held += new
            live = {place: row for place, row in enumerate(group.held) if row in unread}
            parts.append(logits if len(live) == len(ids) else logits[list(live)])
            self.rows += live.values()
        self.groups = groups
        return torch.cat(parts)
