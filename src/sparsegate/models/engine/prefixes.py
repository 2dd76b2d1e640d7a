"""Pages that outlive their request, for later ones that begin with the same tokens."""

from array import array
from collections import OrderedDict
from collections.abc import Hashable, Sequence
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

    def matches(self, keys: Sequence[Key]) -> list[tuple[int, Key]]:
        """Each stored key that shares tokens with a sequence, and up to which position, longest first."""
        numbers, found = {key.before: number for number, key in enumerate(keys)}, []
        for key in dict.fromkeys(key for key, _ in self.entries if key.before in numbers):
            number = numbers[key.before]
            pairs = zip(key.tokens, keys[number].tokens, strict=False)
            most = min(len(key.tokens), len(keys[number].tokens))
            if shared := next((i for i, (one, other) in enumerate(pairs) if one != other), most):
                found.append((number * PAGE + shared, key))
        return sorted(found, key=lambda match: (-match[0], len(match[1].tokens)))

    def put(self, key: Key, kind: Hashable, tensor: Tensor) -> None:
        """An earlier tensor stays, so that a prompt meets the same bits each time."""
        self.entries.setdefault((key, kind), tensor)
        self.entries.move_to_end((key, kind))

    def trim(self, limit: int) -> None:
        excess = sum(tensor.nbytes for tensor in self.entries.values()) - limit
        while excess > 0:
            excess -= self.evict()

    def evict(self) -> int:
        """Drop the oldest tensor, and give its size."""
        return self.entries.popitem(last=False)[1].nbytes
