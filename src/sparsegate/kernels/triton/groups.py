"""The backend's steps: tensors become launches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsegate.kernels.activations import Activation
from sparsegate.kernels.groups import Groups, Rows, Term
from sparsegate.kernels.triton import epilogues, formulas, matmul, pairs, tiles
from sparsegate.kernels.triton.operands import Matrix, Stack, launch, precision, tensor_map
from sparsegate.kernels.triton.tiles import Tile

MAX_PAIRS = 2**30
"""Pairs and rows are counted in 32 bits, with room to round up."""

MAX_UNSORTED = pairs.FEW.value

_FEW_ROWS = 16


class TritonGroups(Groups):
    """Few pairs are sorted only once a step needs the tables, which in a forward pass none does."""

    def __init__(self, ids: Tensor, experts: int, rows: int, dtype: torch.dtype) -> None:
        if ids.numel() > MAX_PAIRS:
            raise ValueError(f"{ids.numel():,} pairs exceed the triton backend's {MAX_PAIRS:,}; split the tokens.")
        self.ids, self.experts, self.rows, self.dtype, self.device = ids, experts, rows, dtype, ids.device
        self.tiles = tiles.choose(self.device, dtype.itemsize, rows / experts)
        self.few_rows = self.tiles.matmul.rows == _FEW_ROWS
        self.tables: pairs.Tables | None = None

    @classmethod
    def sort(cls, expert_ids: Tensor, num_experts: int, max_rows: int, dtype: torch.dtype) -> Groups:
        self = cls(expert_ids.contiguous(), num_experts, max_rows, dtype)
        if not (self.few_rows and expert_ids.numel() == max_rows <= MAX_UNSORTED):
            self._sorted()
        return self

    @classmethod
    def dense(cls, like: Tensor, dtype: torch.dtype) -> Groups:
        self = cls(like.new_zeros((), dtype=torch.int32).expand(len(like), 1), 1, len(like), dtype)
        self.tables = pairs.in_order(self.rows, self.tiles.matmul.rows, self.device)
        return self

    @property
    def row_of_pair(self) -> Tensor:  # type: ignore[override]
        return self._sorted().row_of_pair

    @property
    def pair_of_row(self) -> Tensor:  # type: ignore[override]
        return self._sorted().pair_of_row

    @property
    def addend_dtype(self) -> torch.dtype:
        return self.dtype

    def matmul(self, terms: Sequence[Term], bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        out = self._empty(terms[0][1].shape[1], dtype)
        self._multiply(self._tile("matmul", terms), terms, bias, epilogues.store, (out,))
        return out

    def activate(
        self, terms: Sequence[Term], bias: Tensor | None, activation: Activation, keep: bool
    ) -> tuple[Tensor, Tensor | None]:
        columns, layout = terms[0][1].shape[1], epilogues.layout(activation)
        width = columns // activation.inputs
        hidden, pre = self._empty(width, self.dtype), self._empty(columns, self.dtype) if keep else None
        buffers = (hidden, width, pre) if keep else (hidden, width)
        tile, paired = self._tile("activate", terms), layout == epilogues.HALVES.value
        self._multiply(tile, terms, bias, epilogues.activate, buffers, formulas.value(activation), layout, paired)
        return hidden, pre

    def activate_backward(
        self, terms: Sequence[Term], pre: Tensor, activation: Activation, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        width, tile = terms[0][1].shape[1], self._tile("activate_backward", terms)
        d_pre, weighted = self._empty(pre.shape[1], self.dtype), self._empty(width, self.dtype)
        shares = self._empty(-(-width // tile.columns), torch.float32)
        buffers = pre.contiguous(), weights.contiguous(), d_pre, weighted, shares
        formula, layout = formulas.value_and_slopes(activation), epilogues.layout(activation)
        self._multiply(tile, terms, None, epilogues.activate_backward, buffers, formula, layout)
        return d_pre, weighted, shares.sum(1)

    def weight_gradient(self, left: Rows, right: Rows, dtype: torch.dtype) -> Tensor:
        height, width = left.tensor.shape[1], right.tensor.shape[1]
        tile, tables = self.tiles.weight_gradient, self._sorted()
        out = torch.empty(self.experts, height, width, dtype=dtype, device=self.device)
        high, wide = tiles.fit(tile.rows, height), tiles.fit(tile.columns, width)
        launch(
            matmul.weight_gradient,
            self.experts * -(-height // high) * -(-width // wide),
            self.device,
            tables.offsets,
            *(Matrix.of(left.tensor.to(self.dtype)), tables.token_of_row if left.by_token else None),
            *(Matrix.of(right.tensor.to(self.dtype)), tables.token_of_row if right.by_token else None),
            *(out, height, width, high, wide, tile.depth, precision(self.dtype)),
            num_warps=tile.warps,
            # Triton shares the stages between a load and the load of its addresses.
            num_stages=2 * tile.stages - 1 if left.by_token or right.by_token else tile.stages,
        )
        return out

    def combine(self, rows: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
        return pairs.combine(rows, weights, self.ids, self.experts, self.tables, dtype)

    def _sorted(self) -> pairs.Tables:
        if self.tables is None:
            self.tables = pairs.sort(self.ids, self.experts, self.rows, self.tiles.matmul.rows)
        return self.tables

    def _empty(self, columns: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(self.rows, columns, dtype=dtype, device=self.device)

    def _stack(self, stack: Tensor) -> Tensor:
        """Under autocast, few rows convert the weights as they read them. Many repay a converted copy."""
        return stack if self.few_rows else stack.to(self.dtype)

    def _tile(self, step: str, terms: Sequence[Term]) -> Tile:
        stack = terms[0][1]
        wider = self.few_rows and stack.itemsize > self.dtype.itemsize
        tile: Tile = getattr(tiles.choose(self.device, stack.itemsize, _FEW_ROWS) if wider else self.tiles, step)
        columns = tiles.fit(tile.columns, stack.shape[1])
        return tile if columns == tile.columns else tile._replace(columns=columns)

    def _multiply(
        self,
        tile: Tile,
        terms: Sequence[Term],
        bias: Tensor | None,
        epilogue: Any,
        buffers: tuple[Any, ...],
        formula: Any = None,
        layout: int = 0,
        paired: bool = False,
    ) -> None:
        """Launch `matmul.multiply`. If `paired`, half of a tile's columns come from each half of the stack."""
        (rows, stack), *others = terms
        left, stack = rows.tensor.to(self.dtype), self._stack(stack)
        columns, wide = stack.shape[1] // (1 + paired), tile.columns // (1 + paired)
        thin: tuple[Matrix | None, Stack | None] = None, None
        if others:
            ((thin_rows, thin_stack),) = others
            thin = Matrix.of(thin_rows.tensor), Stack.of(self._stack(thin_stack))

        left_map = stack_map = None
        by_columns = tile.tma and stack.stride(2) != 1
        if tile.tma and not rows.by_token:
            left_map = tensor_map(left, [tile.rows, tile.depth])
        if by_columns and not (paired and columns * stack.itemsize % 16):  # a block starts on 16 bytes
            stack_map = tensor_map(stack.mT, [1, tile.depth, wide])
        elif tile.tma:
            stack_map = tensor_map(stack, [1, wide, tile.depth])

        tables = self.tables
        count = tables.slots.shape[0] if tables else self.rows
        launch(
            matmul.multiply,
            count * -(-columns // wide) if self.rows else 0,
            self.device,
            *((tables.slots, tables.token_of_row, None) if tables else (None, None, self.ids)),
            *(count, self.ids.shape[1], self.experts),
            *(Matrix.of(left), left_map, Stack.of(stack), stack_map, *thin),
            *(None if bias is None else Matrix.of(bias), columns, buffers, epilogue, formula, layout),
            *(tile.rows, wide, tile.depth, rows.by_token, paired, by_columns, precision(self.dtype)),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
