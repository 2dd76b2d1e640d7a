"""The backend's steps: tensors become launches."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from sparsegate.kernels.activations import Activation
from sparsegate.kernels.groups import Groups, Rows, Term
from sparsegate.kernels.quantization import QuantizedTensor, is_quantized, stored
from sparsegate.kernels.triton import epilogues, formulas, matmul, pairs, quantized, tiles
from sparsegate.kernels.triton.operands import (
    Matrix,
    Saved,
    Stack,
    is_mappable,
    launch,
    precision,
    ragged_map,
    tensor_map,
)
from sparsegate.kernels.triton.tiles import Tile

MAX_PAIRS = 2**30
"""Pairs and rows are counted in 32 bits, with room to round up."""

MAX_UNSORTED = pairs.FEW.value

_FEW_ROWS = 16
_HALVES = epilogues.HALVES.value


class TritonGroups(Groups):
    """Few pairs are sorted only once a step needs the tables, which in a forward pass none does."""

    reads_quantized = True

    def __init__(self, ids: Tensor, experts: int, rows: int, dtype: torch.dtype) -> None:
        if ids.numel() > MAX_PAIRS:
            raise ValueError(f"{ids.numel():,} pairs exceed the triton backend's {MAX_PAIRS:,}; split the tokens.")
        self.ids, self.device = ids.contiguous(), ids.device
        self.experts, self.rows, self.dtype = experts, rows, dtype
        self.tiles = tiles.choose(self.device, dtype.itemsize, rows / experts)
        self.few_rows = self.tiles.matmul.rows == _FEW_ROWS
        self.tables: pairs.Tables | None = None

    @classmethod
    def sort(cls, expert_ids: Tensor, num_experts: int, max_rows: int, dtype: torch.dtype) -> Groups:
        self = cls(expert_ids, num_experts, max_rows, dtype)
        if not (self.few_rows and expert_ids.numel() == max_rows <= MAX_UNSORTED):
            self._sorted()
        return self

    @classmethod
    def dense(cls, like: Tensor, dtype: torch.dtype) -> Groups:
        return cls.sort(like.new_zeros((), dtype=torch.int32).expand(len(like), 1), 1, len(like), dtype)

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
        self._multiply(self._tile("matmul", terms), terms, bias, epilogues.store, [out])
        return out

    def activate(
        self, terms: Sequence[Term], bias: Tensor | None, activation: Activation, keep: bool
    ) -> tuple[Tensor, Tensor | None]:
        columns, layout = terms[0][1].shape[1], epilogues.layout(activation)
        hidden = self._empty(columns // activation.inputs, self.dtype)
        pre = self._empty(columns, self.dtype) if keep else None
        outputs, parts = [hidden] if pre is None else [hidden, *_parts(pre, layout)], 1 + (layout == _HALVES)
        tile, formula = self._tile("activate", terms), formulas.value(activation)
        self._multiply(tile, terms, bias, epilogues.activate, outputs, None, formula, layout, parts)
        return hidden, pre

    def activate_backward(
        self, terms: Sequence[Term], pre: Tensor, activation: Activation, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        width, tile = terms[0][1].shape[1], self._tile("activate_backward", terms)
        d_pre, weighted = self._empty(pre.shape[1], self.dtype), self._empty(width, self.dtype)
        shares = self._empty(-(-width // tile.columns), torch.float32)
        formula, layout = formulas.value_and_slopes(activation), epilogues.layout(activation)
        if activation.interleaved:  # a strip reads and writes twice its columns
            tile = tile._replace(strip=tile.strip // 2)
        parts, outputs = _parts(pre, layout), [weighted, *_parts(d_pre, layout)]
        saved = Saved(Matrix.of(parts[0]), Matrix.of(parts[-1]), weights.contiguous(), Matrix.of(shares))
        self._multiply(tile, terms, None, epilogues.activate_backward, outputs, saved, formula, layout)
        return d_pre, weighted, shares.sum(1)

    def weight_gradient(self, left: Rows, right: Rows, dtype: torch.dtype) -> Tensor:
        height, width = left.tensor.shape[1], right.tensor.shape[1]
        tile, tables = self.tiles.weight_gradient, self._sorted()
        out = torch.empty(self.experts, height, width, dtype=dtype, device=self.device)
        # The gathered operand is the slower to fetch, so it gets the tile's short side.
        high, wide = (tile.columns, tile.rows) if right.by_token else (tile.rows, tile.columns)
        high, wide = tiles.fit(high, height), tiles.fit(wide, width)

        def operand(rows: Rows, side: int) -> tuple[Matrix, Any]:
            tensor = rows.tensor.to(self.dtype)
            return Matrix.of(tensor), ragged_map(tensor, [tile.depth, side]) if tile.tma and not rows.by_token else None

        launch(
            matmul.weight_gradient,
            self.experts * -(-height // high) * -(-width // wide),
            self.device,
            *(tables.offsets, tables.token_of_row, *operand(left, high), *operand(right, wide)),
            *(out, tensor_map(out, [1, high, wide]) if tile.tma_stores else None, left.by_token, right.by_token),
            *(high, wide, tile.depth, precision(self.dtype)),
            num_warps=tile.warps,
            # Triton shares the stages between a load and the load of its addresses.
            num_stages=2 * tile.stages - 1 if left.by_token or right.by_token else tile.stages,
        )
        return out

    def combine(self, rows: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
        return pairs.combine(rows, weights, self.ids, self.experts, self.tables, dtype)

    def dequantize(self, stack: QuantizedTensor) -> Tensor:
        return quantized.dequantize(stack, self.dtype)

    def _sorted(self) -> pairs.Tables:
        if self.tables is None:
            self.tables = pairs.sort(self.ids, self.experts, self.rows, self.tiles.matmul.rows)
        return self.tables

    def _empty(self, columns: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(self.rows, columns, dtype=dtype, device=self.device)

    def _stack(self, stack: Tensor) -> Tensor:
        """Few rows convert or decode the weights as they read them. Many repay a copy in their own dtype."""
        if self.few_rows:
            return stack
        return self.dequantize(stack) if is_quantized(stack) else stack.to(self.dtype)

    def _tile(self, step: str, terms: Sequence[Term]) -> Tile:
        stack = terms[0][1]
        if self.few_rows and is_quantized(stack):
            return tiles.QUANTIZED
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
        outputs: list[Tensor],
        saved: Saved | None = None,
        formula: Any = None,
        layout: int = 0,
        parts: int = 1,
    ) -> None:
        """Launch `matmul.multiply`. A tile takes an equal share of its columns from each of the stack's `parts`."""
        (rows, stack), *others = terms
        left, stack = rows.tensor.to(self.dtype), self._stack(stack)
        columns, wide = stack.shape[1] // parts, tile.columns // parts
        table = unpacking = None
        if is_quantized(stack):
            stack = stack if stack.blocks.stride(2) == 1 else stack.with_blocks(stack.blocks.contiguous())
            unpacking, table = quantized.unpacking(stack.format, self.device)
            left = quantized.rotated(left) if stack.format.rotated else left
        thin: tuple[Matrix | None, Stack | None] = None, None
        if others:
            ((thin_rows, thin_stack),) = others
            thin = Matrix.of(thin_rows.tensor), Stack.of(self._stack(thin_stack))

        left_map = stack_map = None
        by_columns, strip = tile.tma and stack.stride(2) != 1, min(tile.strip, wide)
        if tile.tma and not rows.by_token:
            left_map = tensor_map(left, [tile.rows, tile.depth])
        if by_columns:
            stack_map = tensor_map(stack.mT.unflatten(2, (parts, columns)), [1, tile.depth, parts, wide])
        elif tile.tma:
            stack_map = tensor_map(stack.unflatten(1, (parts, columns)), [1, parts, wide, tile.depth])
        maps = [
            ragged_map(each, [tile.rows, strip * each.shape[1] // columns])
            if tile.tma_stores and each.dtype == self.dtype and columns
            else None
            for each in outputs
        ]
        written = [*chain(*zip(map(Matrix.of, outputs), maps, strict=True)), *[None, None] * (3 - len(outputs))]
        # Only one loop over aligned operands gains, and only then is there shared memory to spare for the results.
        persistent = tile.persistent and not others and all([stack_map, *maps]) and is_mappable(left)

        tables = self.tables
        programs = (tables.slots.shape[0] // 3 if tables else self.rows) * -(-columns // wide)
        launch(
            matmul.multiply,
            min(programs, tiles.multiprocessors(self.device)) if persistent else programs,
            self.device,
            *((tables.slots, tables.token_of_row, None) if tables else (None, None, self.ids)),
            *(self.rows, self.ids.shape[1], self.experts),
            *(Matrix.of(left), left_map, Stack.of(stored(stack)), stack_map, table, *thin),
            *(None if bias is None else Matrix.of(bias), columns, saved, *written),
            *(epilogue, formula, layout, unpacking, tile.rows, tile.columns, tile.depth, strip),
            *(rows.by_token, parts, by_columns, persistent, precision(self.dtype)),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


def _parts(pre: Tensor, layout: int) -> Sequence[Tensor]:
    return pre.tensor_split(2, 1) if layout == _HALVES else [pre]
