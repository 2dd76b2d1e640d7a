"""A matrix that is held in several pieces, as a GGUF file has it.

Such a file often has its values in a finer format than its queries and keys, and all its gates before their experts.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from sparsegate.torch_internals import member_tables


class RowParts:
    """Stands in for a module's weight [..., N, D] as consecutive runs of its rows, each multiplied as it is stored.

    The parts of `qkv` are the module's own parameters `qkv_0`, `qkv_1` and so on.
    """

    def __init__(self, table: Mapping[str, Tensor], names: list[str]) -> None:
        self._table, self.names = table, names

    @classmethod
    def replace(cls, module: nn.Module, name: str, parts: Iterable[Tensor]) -> None:
        """Put some parameters in the place of a module's parameter `name`."""
        named = {f"{name}_{index}": part for index, part in enumerate(parts)}
        _, parameters, _ = member_tables(module)
        delattr(module, name)
        for attribute, value in {name: cls(parameters, list(named)), **named}.items():
            setattr(module, attribute, value)

    def __iter__(self) -> Iterator[Tensor]:
        return (self._table[name] for name in self.names)

    @staticmethod
    def make_up(parts: Sequence[Tensor], whole: Tensor) -> bool:
        """Whether these have the shapes of runs of its rows."""
        others = {(part.ndim, part.shape[:-2], part.shape[-1:]) for part in (*parts, whole)}
        return len(others) == 1 and joined_shape([part.shape for part in parts]) == whole.shape

    @property
    def shape(self) -> torch.Size:
        return torch.Size(joined_shape([part.shape for part in self]))

    @property
    def dtype(self) -> torch.dtype:
        return next(iter(self)).dtype

    @property
    def device(self) -> torch.device:
        return next(iter(self)).device

    def is_floating_point(self) -> bool:
        return all(part.is_floating_point() for part in self)

    def split(self, tensor: Tensor | None, dim: int) -> list[Tensor | None]:
        """Each part's share of a tensor, such as a bias, that has an entry along `dim` for each row."""
        return (
            [None] * len(self.names) if tensor is None else list(tensor.split([part.shape[-2] for part in self], dim))
        )


def joined_shape(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    return (*shapes[0][:-2], sum(shape[-2] for shape in shapes), shapes[0][-1])


def whole_name(name: str) -> str:
    """The name of the weight that a state dict's entry is, or is a part of."""
    return re.sub(r"(\.qkv|\.up)_\d+$", r"\1", name)


def by_whole_name[T](weights: Mapping[str, T]) -> dict[str, list[T]]:
    """For each weight in a state dict, its parts in order, or else itself."""
    found: dict[str, list[T]] = {whole_name(name): [] for name in weights}
    for name in sorted(weights):
        found[whole_name(name)].append(weights[name])
    return found
