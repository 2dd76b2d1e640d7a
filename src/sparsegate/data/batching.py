"""Rows of tokens as batches.

Tokens are int32 arrays. A token that the model reads but is not scored on, such as one of a user's message, is stored
as ~id, which is negative.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparsegate.models.interface import IGNORE, LanguageModel
from sparsegate.models.running import device_of, inference

Tokens = NDArray[np.int32]

_BATCH_TOKENS = 2048


class Batch(NamedTuple):
    """The arguments of `LanguageModel.loss`."""

    ids: Tensor
    targets: Tensor
    mask: Tensor | None = None

    @classmethod
    def of(cls, rows: Sequence[Tokens]) -> Self:
        """Pad rows on the right. A row of n tokens gives n - 1 positions."""
        lengths = torch.tensor([len(row) for row in rows])
        padded = np.full((len(rows), int(lengths.max())), ~0, dtype=np.int64)
        for target, row in zip(padded, rows, strict=True):
            target[: len(row)] = row
        inputs, targets = torch.from_numpy(padded[:, :-1]), torch.from_numpy(padded[:, 1:])
        mask = torch.arange(inputs.shape[1]) < lengths[:, None] - 1
        return cls(
            inputs.where(inputs >= 0, ~inputs), targets.where(targets >= 0, IGNORE), None if mask.all() else mask
        )

    @classmethod
    def idle(cls) -> Self:
        """For a rank with no rows, which must still serve the others' tokens. Its loss is finite, and means nothing."""
        ids = torch.zeros(1, 1, dtype=torch.int64)
        return cls(ids, ids, ids.bool())

    def to(self, device: torch.device) -> Self:
        return type(self)(
            self.ids.to(device), self.targets.to(device), None if self.mask is None else self.mask.to(device)
        )

    @property
    def tokens(self) -> int:
        """How many tokens the model reads."""
        return self.ids.numel() if self.mask is None else int(self.mask.sum())

    @property
    def scored(self) -> int:
        """How many positions have a loss."""
        return int((self.targets != IGNORE).sum())


def batches(rows: Iterable[Tokens], tokens: int = _BATCH_TOKENS) -> Iterator[Batch]:
    """Group rows into batches of at most `tokens` positions, padding included, or of one row."""
    group: list[Tokens] = []
    longest = 0
    for row in rows:
        longest = max(longest, len(row) - 1)
        if group and longest * (len(group) + 1) > tokens:
            yield Batch.of(group)
            group, longest = [], len(row) - 1
        group.append(row)
    if group:
        yield Batch.of(group)


def total_loss(model: LanguageModel, batch: Batch) -> float:
    """Sum the cross-entropy of a batch, with causal routing."""
    with inference(model):
        return float(model.loss(*batch.to(device_of(model)))) * batch.scored
