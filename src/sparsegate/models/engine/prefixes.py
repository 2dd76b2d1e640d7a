"""Pages that outlive their request, for later ones that begin with the same tokens."""

from array import array
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from hashlib import sha256
from typing import NamedTuple

from torch import Tensor

from sparsegate.kernels.paging import PAGE


class Key(NamedTuple):
    """Names a page by all the tokens that it depends on. The last page of a sequence may have fewer than `PAGE`."""

    before: bytes  # a digest of the tokens of the pages before it
    tokens: tuple[int, ...]


def keys_of(tokens: Sequence[int]) -> list[Key]:
    keys, before = [], b""
    for first in range(0, len(tokens), PAGE):
        keys.append(Key(before, tuple(tokens[first : first + PAGE])))
        before = sha256(before + array("q", keys[-1].tokens).tobytes()).digest()
    return keys


class PrefixCache:
    """Tensors by their key and their kind. The least recently used go first."""

    def __init__(self) -> None:
        self.entries: OrderedDict[tuple[Key, Hashable], Tensor] = OrderedDict()
        self._sorted: list[Key] = []  # the key of each entry
        self._nbytes = 0

    def matches(self, keys: Sequence[Key]) -> Iterator[tuple[int, Key]]:
        """The positions up to which stored keys share a sequence's tokens, longest first, and the nearest such keys."""
        latest = None
        for number, key in reversed(list(enumerate(keys))):
            for shared in range(len(key.tokens), 0, -1):
                start = Key(key.before, key.tokens[:shared])
                place = bisect_left(self._sorted, start)
                for found in self._sorted[place : place + 1]:
                    if found != latest and (found.before, found.tokens[:shared]) == start:
                        latest = found
                        yield number * PAGE + shared, found

    def put(self, key: Key, kind: Hashable, tensor: Tensor) -> None:
        """An earlier tensor stays, so that a prompt meets the same bits each time."""
        if (key, kind) not in self.entries:
            insort(self._sorted, key)
            self.entries[key, kind] = tensor
            self._nbytes += tensor.nbytes
        self.entries.move_to_end((key, kind))

    def trim(self, limit: int) -> None:
        while self.entries and self._nbytes > limit:
            self.evict()

    def evict(self) -> None:
        (key, _), tensor = self.entries.popitem(last=False)
        self._nbytes -= tensor.nbytes
        del self._sorted[bisect_left(self._sorted, key)]
