"""What a decoder and its engine ask of a token mixer: the part of a layer through which tokens see each other."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsegate.kernels.paging import PagedState


class StateSpec(NamedTuple):
    """What a mixer keeps of a sequence between passes, as a page for each run of `PAGE` positions.

    Attributes:
        shape: of one layer's page.
        window: a token reads only the latest so many positions, so the pages before them are freed.
        recurrent: whether a page holds one state, that after the latest token, in place of an entry for each. A pass
            reads the page of the position before its first, if there is one, and writes that of its last. Such a
            state cannot be cut back, so a prefix is reused only where it has a snapshot.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    window: int | None = None
    recurrent: bool = False


class Positions:
    """Where a pass's tokens stand in their sequences: `index` is [L], or [B, L]."""

    def __init__(self, index: Tensor) -> None:
        self.index = index
        self._derived: dict[Hashable, Any] = {}

    def derive(self, kind: Any, *arguments: Hashable) -> Any:
        """`kind.at(index, *arguments)`, computed once for all the layers that ask."""
        key = kind, *arguments
        if key not in self._derived:
            self._derived[key] = kind.at(self.index, *arguments)
        return self._derived[key]


class Mixer(nn.Module, ABC):
    """Its `forward` changes nothing but its pages, so that a graph can stand in for it."""

    @abstractmethod
    def state_spec(self, dtype: torch.dtype, device: torch.device, narrow: bool) -> StateSpec:
        """For activations of that dtype. With `narrow`, the weights have 16 bits or fewer, and so may the state."""

    @abstractmethod
    def forward(self, x: Tensor, positions: Positions, state: PagedState | None = None) -> Tensor:
        """Map [B, L, D] to [B, L, D]. The rows are whole sequences or, given a state, its spans end to end."""
