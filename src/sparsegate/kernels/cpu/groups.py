"""The backend's steps: tensors become jobs for the kernels."""

from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from sparsegate.kernels.activations import Activation
from sparsegate.kernels.cpu import codes, epilogues, isa, memory, pairs, tasks, workspace
from sparsegate.kernels.cpu.epilogues import Buffers
from sparsegate.kernels.cpu.isa import Isa
from sparsegate.kernels.cpu.matrix import ABSENT, BY_ROW, ENCODED_BYTES
from sparsegate.kernels.cpu.runtime import address_of, fault_flag
from sparsegate.kernels.cpu.tensors import FORMAT_OF, Fields, contiguous, packed, threads_for
from sparsegate.kernels.groups import Groups, Rows, Term, routing_error
from sparsegate.kernels.quantization import GROUP, is_quantized
from sparsegate.kernels.storage import address

_NO_TERM = (*ABSENT, *ABSENT, 0)


class CpuGroups(Groups):
    tables: Tensor  # `row_of_pair`, `pair_of_row` and each row's token, end to end
    row_table: int
    token_table: int

    def __init__(self, tokens: int, choices: int, experts: int, rows: int, dtype: torch.dtype) -> None:
        self.tokens, self.choices, self.experts, self.rows, self.dtype = tokens, choices, experts, rows, dtype
        self.isa, self.reads_codes = isa.widest(), isa.for_codes() is not None
        self.offsets = array("q", bytes(8 * (experts + 2)))
        self.held: list[Tensor] = []

    @classmethod
    def sort(cls, expert_ids: Tensor, num_experts: int, max_rows: int, dtype: torch.dtype) -> Groups:
        tokens, choices = expert_ids.shape
        self = cls(tokens, choices, num_experts, max_rows, dtype)
        self.tables = memory.empty((tokens * choices + 2 * max_rows,), torch.int64)
        self.row_table = self.tables.data_ptr()
        pair_table = self.row_table + 8 * tokens * choices
        self.token_table = pair_table + 8 * max_rows
        ids, fault = self._contiguous(expert_ids, torch.int64), fault_flag()
        tables = ids, address_of(self.offsets), self.row_table, pair_table, self.token_table, address_of(fault)
        pairs.sort.run(self.isa, (0, tokens, choices, num_experts, max_rows, *tables), threads=1)
        if fault[0]:
            raise routing_error(expert_ids, num_experts, max_rows)
        return self

    @classmethod
    def dense(cls, like: Tensor, dtype: torch.dtype) -> Groups:
        self = cls(like.shape[0], 1, 1, like.shape[0], dtype)
        self.offsets[1] = self.rows
        return self

    @cached_property
    def row_of_pair(self) -> Tensor:  # type: ignore[override]
        return self.tables[: self.tokens * self.choices].view(self.tokens, self.choices)

    @cached_property
    def pair_of_row(self) -> Tensor:  # type: ignore[override]
        return self.tables[self.tokens * self.choices :][: self.rows]

    def product(self, terms: Sequence[Term], bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        columns = terms[0][1].shape[1]
        out = memory.empty((self.rows, columns), dtype)
        self._project(columns, 1, terms, bias, packed(out))
        return out

    def activate(
        self, terms: Sequence[Term], bias: Tensor | None, activation: Activation, keep: bool
    ) -> tuple[Tensor, Tensor | None]:
        columns = terms[0][1].shape[1]
        width, parts = columns // activation.inputs, 1 if activation.interleaved else activation.inputs
        hidden = memory.empty((self.rows, width), self.dtype)
        pre = memory.empty((self.rows, columns), self.dtype) if keep else None
        job = array("q", (0, width, FORMAT_OF[self.dtype], hidden.data_ptr(), 0, 0, 0, 0))
        epilogue = epilogues.forward.compiled(self.isa, activation).address, address_of(job)
        out = ABSENT if pre is None else packed(pre)
        self._project(columns // parts, parts, terms, bias, out, epilogue)
        return hidden, pre

    def activate_backward(
        self, terms: Sequence[Term], pre: Tensor, activation: Activation, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        width = terms[0][1].shape[1]
        weighted, d_pre = memory.empty((self.rows, width), self.dtype), memory.empty(pre.shape, self.dtype)
        d_weights = weights.new_zeros(self.rows, -(-width // tasks.STRIP))
        buffers = Buffers(
            width=width,
            format=FORMAT_OF[self.dtype],
            hidden=weighted.data_ptr(),
            pre=self._contiguous(pre, self.dtype),
            d_pre=d_pre.data_ptr(),
            weights=self._contiguous(weights, torch.float32),
            d_weights=d_weights.data_ptr(),
        )
        job = array("q", (0, *buffers))
        epilogue = epilogues.backward.compiled(self.isa, activation).address, address_of(job)
        self._project(width, 1, terms, None, ABSENT, epilogue)
        return d_pre, weighted, d_weights.sum(1)

    def outer(self, left: Rows, right: Rows, dtype: torch.dtype) -> Tensor:
        rows, columns = left.tensor.shape[1], right.tensor.shape[1]
        out = memory.empty((self.experts, rows, columns), dtype)
        term = (*self._rows(left, transposed=1), *self._rows(right, transposed=1), BY_ROW)
        target = packed(out, rows * columns * dtype.itemsize)
        self._run(isa.for_products(self.dtype), rows, columns, 1, [term], ABSENT, target)
        return out

    def combine(self, rows: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
        columns = rows.shape[1]
        out, threads = memory.empty((self.tokens, columns), dtype), threads_for(self.rows * columns)
        scales = 0 if weights is None else self._contiguous(weights, torch.float32)
        sizes = self.tokens, self.choices, self.rows, columns
        job = (0, 0, 0, workspace.reserve(threads), *sizes, self.row_table, scales, *packed(rows), *packed(out))
        pairs.combine.run(self.isa, job, threads)
        return out

    def decode(self, stack: Tensor) -> Tensor:
        return codes.decode(stack, torch.bfloat16)

    def _project(
        self,
        columns: int,
        parts: int,
        terms: Sequence[Term],
        bias: Tensor | None,
        out: Fields,
        epilogue: Fields = (0, 0),
    ) -> None:
        """Run a product of each expert's rows."""
        rows, stack = terms[0]
        if not is_quantized(stack):
            target = isa.for_products(torch.bfloat16 if stack.dtype == torch.bfloat16 else self.dtype)
            fields = [(*self._rows(rows), *self._stack(stack), stack.shape[2]) for rows, stack in terms]
            self._run(target, BY_ROW, columns, parts, fields, self._bias(bias), out, epilogue)
            return
        # The integer kernel takes one term, so a low-rank one joins the bias.
        start = packed(self._hold(self.product(terms[1:], bias, torch.float32))) if terms[1:] else self._bias(bias)
        live = 0 if rows.by_token else address_of(self.offsets) + 8 * self.experts
        encoded, left = codes.encode(self._hold(contiguous(rows.tensor)), live)
        self._hold(encoded)
        right = self._stack(stack if stack.stride(2) == 1 else self._hold(contiguous(stack)))
        depth = left.stride // ENCODED_BYTES * GROUP
        term = (*left._replace(order=self.token_table if rows.by_token else 0), *right, depth)
        self._run(cast(Isa, isa.for_codes()), BY_ROW, columns, parts, [term], start, out, epilogue)

    def _run(
        self,
        target: Isa,
        rows: int,
        columns: int,
        parts: int,
        terms: list[Fields],
        bias: Fields,
        out: Fields,
        epilogue: Fields = (0, 0),
    ) -> None:
        """Run a `tasks.Products` job."""
        if columns == 0:
            return
        threads = threads_for(self.rows * columns * parts * max(rows, terms[0][-1]))
        job = (
            *(0, 0, 0, threads, workspace.reserve(threads), self.experts, address_of(self.offsets)),
            *(rows, columns, parts, len(terms), *terms[0], *(terms[1] if len(terms) > 1 else _NO_TERM)),
            *bias,
            *out,
            *epilogue,
        )
        tasks.products.run(target, job, threads)
        self.held.clear()

    def _rows(self, rows: Rows, transposed: int = 0) -> Fields:
        tensor = rows.tensor if rows.tensor.stride(1) == 1 else self._hold(contiguous(rows.tensor))
        index = self.token_table if rows.by_token else 0
        return address(tensor), FORMAT_OF[tensor.dtype], tensor.stride(0) * tensor.itemsize, index, transposed, BY_ROW

    def _stack(self, stack: Tensor) -> Fields:
        expert, row, column = stack.stride()
        if column != 1 and row != 1:
            stack = self._hold(contiguous(stack))
            (expert, row, _), column = stack.stride(), 1
        stride, size = row if column == 1 else column, stack.itemsize
        return address(stack), FORMAT_OF[stack.dtype], stride * size, 0, column != 1, expert * size

    def _bias(self, bias: Tensor | None) -> Fields:
        if bias is None:
            return ABSENT
        bias = bias if bias.stride(1) == 1 else self._hold(contiguous(bias))
        return address(bias), FORMAT_OF[bias.dtype], 0, 0, 0, bias.stride(0) * bias.itemsize

    def _contiguous(self, tensor: Tensor, dtype: torch.dtype) -> int:
        return self._hold(contiguous(tensor, dtype)).data_ptr()

    def _hold(self, tensor: Tensor) -> Tensor:
        """Keep what may be a copy alive until its job has run."""
        self.held.append(tensor)
        return tensor
