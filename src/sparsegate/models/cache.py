"""What a decoder keeps of the tokens that it has read."""

import math
from copy import copy
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sparsegate import functional
from sparsegate.functional.attention import CACHE_BLOCK
from sparsegate.models.attention import LayerCache, Rotation
from sparsegate.models.config import DecoderConfig
from sparsegate.models.memory import free_memory, gibibytes
from sparsegate.models.stepping import Stepper

_WORTH_CHECKING = 64 << 20

Past = tuple[Rotation, list[LayerCache]]
"""What the layers need to read more tokens: their positions, and each layer's keys and values."""


class Cache:
    """The keys and values of B sequences, which need not be equally long.

    Attributes:
        stepper: runs the passes of one token. Its recording ends with anything that moves the cache.
    """

    def __init__(self, config: DecoderConfig, sequences: int, dtype: torch.dtype, device: torch.device) -> None:
        self.config, self.dtype, self.device = config, dtype, device
        self._lengths = np.zeros(sequences, np.int64)  # kernels take these as addresses, so only methods set them
        self.room = 0
        self._stores: list[Tensor] = []
        self.stepper: Stepper | None = Stepper()

    @property
    def lengths(self) -> list[int]:
        """The tokens that each sequence holds."""
        return self._lengths.tolist()

    def advance(self, tokens: int) -> None:
        """Count the tokens that a pass has added to each sequence."""
        self._lengths += tokens

    def truncate(self, sequence: int, tokens: int) -> None:
        """Forget all but a sequence's first tokens."""
        if not 0 <= tokens <= (held := self._lengths[sequence]):
            raise ValueError(f"tokens={tokens}, but the sequence holds {held}; keep 0 to {held}.")
        self._lengths[sequence] = tokens

    def reserve(self, tokens: int) -> None:
        """Make room for so many tokens in each sequence. Room at least doubles, so growing costs little in all."""
        if tokens <= self.room:
            return
        config, used = self.config, -(-int(self._lengths.max()) // CACHE_BLOCK) * CACHE_BLOCK
        if tokens <= config.max_length:
            tokens = max(tokens, min(2 * used, config.max_length))
        sizes = len(self._lengths), config.num_kv_heads, tokens, config.head_dim
        size = 2 * config.num_layers * self.dtype.itemsize * math.prod(sizes)
        if size > _WORTH_CHECKING and size > (free := free_memory(self.device)):
            raise MemoryError(
                f"A cache for {len(self._lengths)} x {tokens:,} tokens takes {gibibytes(size)}, but {gibibytes(free)} "
                "is free; ask for fewer new tokens, or give fewer or shorter prompts."
            )
        stores = [functional.attention_cache(*sizes, self.dtype, self.device) for _ in range(config.num_layers)]
        for new, old in zip(stores, self._stores, strict=False):
            new[:, :, :, :used] = old[:, :, :, :used]
        self._stores, self.room = stores, stores[0].shape[3]
        self._rotation = Rotation.at(torch.arange(self.room, device=self.device), config)
        self.restart()

    def restart(self) -> None:
        """Drop the recording, so that the next step sees the model as it is then."""
        self.stepper = self.stepper and Stepper()

    def part(self, first: int, stop: int) -> Self:
        """Some of the sequences, in place, to read their prompts into. Reserve their room beforehand."""
        part = copy(self)
        part._lengths, part._stores = self._lengths[first:stop], [store[first:stop] for store in self._stores]
        part.stepper = None
        return part

    def remove(self, sequence: int) -> None:
        """Give a sequence's place to the last one."""
        last = len(self._lengths) - 1
        used = -(-int(self._lengths[last]) // CACHE_BLOCK) * CACHE_BLOCK
        if sequence != last:
            self._lengths[sequence] = self._lengths[last]
            for store in self._stores:
                store[sequence, :, :, :used] = store[last, :, :, :used]
        self._lengths, self._stores = self._lengths[:last], [store[:last] for store in self._stores]
        self.restart()

    def next_pass(self, length: int) -> Past:
        """For `length` more tokens."""
        starts = torch.frombuffer(self._lengths, dtype=torch.int64)  # a replay reads the lengths as they are then
        positions = starts[:, None] if length == 1 else starts[:, None] + torch.arange(length)
        positions = positions.to(self.device)
        rotation = Rotation(*(torch.nn.functional.embedding(positions, table) for table in self._rotation))
        return rotation, [LayerCache(store, starts) for store in self._stores]
