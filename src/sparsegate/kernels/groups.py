"""What a backend provides: five steps over (token, expert) pairs that it has sorted by expert.

Shapes: T tokens, K choices per token, E experts. The pairs that have an expert become *rows*, at most R of them, in
order of expert and then of token. Rows past the last live one hold anything, and no step reads them.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsegate.kernels.activations import Activation
from sparsegate.kernels.quantization import QuantizedTensor, dequantize


class Rows(NamedTuple):
    """A matrix with a row per pair: [R, N] as it stands, or [T, N] read through each row's token."""

    tensor: Tensor
    by_token: bool = False


Term = tuple[Rows, Tensor]
"""Rows [R, M] and a stack [E, N, M]: each row times the transpose of its expert's matrix, as in a linear layer."""


class Groups(ABC):
    """One call's pairs, sorted by expert. Sums are in fp32 or wider, and their order depends on the inputs alone.

    Attributes:
        dtype: the precision of the matmuls' operands and of the rows that pass between steps.
        pair_of_row: [R], each row's index into the flattened [T, K]; 0 for an unused row.
        row_of_pair: [T, K], each pair's row; R for a pair with no expert.
    """

    dtype: torch.dtype
    pair_of_row: Tensor
    row_of_pair: Tensor
    reads_quantized = False  # whether a term may hold a quantised stack

    @classmethod
    @abstractmethod
    def sort(cls, expert_ids: Tensor, num_experts: int, max_rows: int, dtype: torch.dtype) -> "Groups":
        """Group the pairs of `expert_ids` [T, K] into R = `max_rows` rows."""

    @classmethod
    @abstractmethod
    def dense(cls, like: Tensor, dtype: torch.dtype) -> "Groups":
        """One expert that takes every row of `like`, in order. Serves `matmul` and `weight_gradient`."""

    @abstractmethod
    def matmul(self, terms: Sequence[Term], bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        """[R, N]: the sum of the terms and of `bias` [E, N]."""

    @abstractmethod
    def activate(
        self, terms: Sequence[Term], bias: Tensor | None, activation: Activation, keep: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The activation [R, F] of a matmul and, if `keep`, the matmul itself."""

    @abstractmethod
    def activate_backward(
        self, terms: Sequence[Term], pre: Tensor, activation: Activation, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Back through `weights[:, None] * activation(pre)`, whose gradient [R, F] is the sum of the terms.

        Returns:
            The gradient of `pre`, the weighted activation [R, F], and the gradient of `weights` [R].
        """

    @abstractmethod
    def weight_gradient(self, left: Rows, right: Rows, dtype: torch.dtype) -> Tensor:
        """[E, M, N]: the outer products of `left` [R, M] and `right` [R, N], summed over each expert's rows."""

    @abstractmethod
    def combine(self, rows: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
        """[T, N]: the sum of each token's `rows` [R, N], times `weights` [T, K] if given."""

    @property
    def sum_dtype(self) -> torch.dtype:
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    @property
    def addend_dtype(self) -> torch.dtype:
        """The precision of the rows that `combine` sums. On a GPU, writing them wide would cost too much traffic."""
        return self.sum_dtype

    def dequantize(self, stack: QuantizedTensor) -> Tensor:
        """A quantised stack, as floats."""
        return dequantize(stack)

    def to_rows(self, values: Tensor) -> Tensor:
        """[T, K] -> [R]."""
        return values.reshape(-1).index_select(0, self.pair_of_row)

    def to_pairs(self, values: Tensor) -> Tensor:
        """[R] -> [T, K], with zero for a pair that has no expert."""
        padded = torch.nn.functional.pad(values, (0, 1))
        return padded.index_select(0, self.row_of_pair.flatten()).view(self.row_of_pair.shape)  # MPS has no `take`


def routing_error(expert_ids: Tensor, num_experts: int, max_rows: int) -> ValueError:
    """Say why `expert_ids` could not be sorted."""
    expert_ids = expert_ids.long()
    bad = ((expert_ids < 0) | (expert_ids > num_experts)).nonzero()
    if len(bad):
        place = bad[0].tolist()
        return ValueError(
            f"expert_ids{place} is {expert_ids[tuple(place)].item()}, but there are {num_experts} experts; "
            f"use 0 to {num_experts - 1}, or {num_experts} for no expert."
        )
    live = int((expert_ids < num_experts).sum())
    return ValueError(f"{live} pairs have an expert, which exceeds max_rows={max_rows}; raise it or leave it out.")
