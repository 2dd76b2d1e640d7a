"""The backend's steps: tensors become launches of the kernels."""

from array import array
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from sparsegate.kernels.activations import Activation
from sparsegate.kernels.cpu import epilogues, isa, memory, pairs, quantized, tasks
from sparsegate.kernels.cpu.isa import Isa
from sparsegate.kernels.cpu.matrix import ABSENT, BY_ROW, Matrix
from sparsegate.kernels.cpu.runtime import fault_flag
from sparsegate.kernels.cpu.tasks import Buffers
from sparsegate.kernels.cpu.tensors import FORMAT_OF, contiguous, packed, strided, threads_for
from sparsegate.kernels.groups import Groups, Rows, Term, routing_error
from sparsegate.kernels.quantization import QuantizedTensor, is_quantized
from sparsegate.kernels.storage import address

_NO_TERM = tasks.Term(ABSENT, ABSENT, 0)
_NO_EPILOGUE = 0, Buffers()


class CpuGroups(Groups):
    token_of_row: Tensor

    def __init__(self, tokens: int, choices: int, experts: int, rows: int, dtype: torch.dtype) -> None:
        self.tokens, self.choices, self.experts, self.rows, self.dtype = tokens, choices, experts, rows, dtype
        self.isa, self.reads_quantized = isa.widest(), isa.for_integers() is not None
        self.offsets = array("q", bytes(8 * (experts + 2)))

    @classmethod
    def sort(cls, expert_ids: Tensor, num_experts: int, max_rows: int, dtype: torch.dtype) -> Groups:
        tokens, choices = expert_ids.shape
        self, fault = cls(tokens, choices, num_experts, max_rows, dtype), fault_flag()
        self.row_of_pair = memory.empty((tokens, choices), torch.int64)
        self.pair_of_row, self.token_of_row = (memory.empty((max_rows,), torch.int64) for _ in range(2))
        pairs.sort.launch(
            self.isa,
            1,
            tokens=tokens,
            choices=choices,
            experts=num_experts,
            rows=max_rows,
            expert_ids=contiguous(expert_ids, torch.int64),
            offsets=self.offsets,
            row_of_pair=self.row_of_pair,
            pair_of_row=self.pair_of_row,
            token_of_row=self.token_of_row,
            fault=fault,
        )
        if fault[0]:
            raise routing_error(expert_ids, num_experts, max_rows)
        return self

    @classmethod
    def dense(cls, like: Tensor, dtype: torch.dtype) -> Groups:
        self = cls(like.shape[0], 1, 1, like.shape[0], dtype)
        self.offsets[1] = self.rows
        return self

    def matmul(self, terms: Sequence[Term], bias: Tensor | None, dtype: torch.dtype) -> Tensor:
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
        buffers = Buffers(width=width, format=FORMAT_OF[self.dtype], hidden=hidden)
        epilogue = epilogues.forward.compiled(self.isa, activation).address, buffers
        self._project(columns // parts, parts, terms, bias, ABSENT if pre is None else packed(pre), epilogue)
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
            hidden=weighted,
            pre=contiguous(pre, self.dtype),
            d_pre=d_pre,
            weights=contiguous(weights, torch.float32),
            d_weights=d_weights,
        )
        epilogue = epilogues.backward.compiled(self.isa, activation).address, buffers
        self._project(width, 1, terms, None, ABSENT, epilogue)
        return d_pre, weighted, d_weights.sum(1)

    def weight_gradient(self, left: Rows, right: Rows, dtype: torch.dtype) -> Tensor:
        rows, columns = left.tensor.shape[1], right.tensor.shape[1]
        out = memory.empty((self.experts, rows, columns), dtype)
        term = tasks.Term(self._rows(left, transposed=True), self._rows(right, transposed=True), BY_ROW)
        target = packed(out, rows * columns * dtype.itemsize)
        self._launch(isa.for_matmul(self.dtype), rows, columns, 1, [term], ABSENT, target)
        return out

    def combine(self, rows: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
        out = memory.empty((self.tokens, rows.shape[1]), dtype)
        if weights is not None and weights.dtype not in FORMAT_OF:
            weights = weights.float()
        pairs.combine.launch(
            self.isa,
            threads_for(rows.numel()),
            tokens=self.tokens,
            choices=self.choices,
            rows=self.rows,
            columns=rows.shape[1],
            row_of_pair=self.row_of_pair,
            weights=ABSENT if weights is None else strided(weights),
            source=packed(rows),
            out=packed(out),
        )
        return out

    def dequantize(self, stack: QuantizedTensor) -> Tensor:
        return quantized.dequantize(stack, torch.bfloat16)

    def _project(
        self,
        columns: int,
        parts: int,
        terms: Sequence[Term],
        bias: Tensor | None,
        out: Matrix,
        epilogue: tuple[int, Buffers] = _NO_EPILOGUE,
    ) -> None:
        """Run a matmul of each expert's rows."""
        rows, stack = terms[0]
        if not is_quantized(stack):
            target = isa.for_matmul(torch.bfloat16 if stack.dtype == torch.bfloat16 else self.dtype)
            operands = [tasks.Term(self._rows(rows), _stack(stack), stack.shape[2]) for rows, stack in terms]
            self._launch(target, BY_ROW, columns, parts, operands, _bias(bias), out, epilogue)
            return
        # The integer kernel takes one term, so a low-rank one joins the bias.
        start = packed(self.matmul(terms[1:], bias, torch.float32)) if terms[1:] else _bias(bias)
        live = None if rows.by_token else self.offsets
        left = quantized.round_activations(contiguous(rows.tensor), stack.format, live)
        term = tasks.Term(
            left=left._replace(order=self.token_of_row if rows.by_token else None),
            right=_blocks(stack),
            depth=stack.shape[2],
        )
        target = isa.with_weights(cast(Isa, isa.for_integers()), stack.format)
        self._launch(target, BY_ROW, columns, parts, [term], start, out, epilogue)

    def _launch(
        self,
        target: Isa,
        rows: int,
        columns: int,
        parts: int,
        terms: list[tasks.Term],
        bias: Matrix,
        out: Matrix,
        epilogue: tuple[int, Buffers] = _NO_EPILOGUE,
    ) -> None:
        if columns == 0:
            return
        threads = threads_for(self.rows * columns * parts * max(rows, terms[0].depth))
        tasks.grouped_matmul.launch(
            target,
            threads,
            threads=threads,
            experts=self.experts,
            offsets=self.offsets,
            rows=rows,
            columns=columns,
            parts=parts,
            terms=len(terms),
            first=terms[0],
            second=terms[1] if len(terms) > 1 else _NO_TERM,
            bias=bias,
            out=out,
            epilogue=epilogue[0],
            buffers=epilogue[1],
        )

    def _rows(self, rows: Rows, transposed: bool = False) -> Matrix:
        return strided(rows.tensor, self.token_of_row if rows.by_token else None, transposed)


def _stack(stack: Tensor) -> Matrix:
    if 1 not in stack.stride()[1:]:
        stack = contiguous(stack)
    address(stack)
    (expert, row, column), size = stack.stride(), stack.itemsize
    transposed = row == 1 and column != 1
    return Matrix(
        stack, FORMAT_OF[stack.dtype], (column if transposed else row) * size, None, transposed, expert * size
    )


def _blocks(stack: QuantizedTensor) -> Matrix:
    blocks = stack.blocks if stack.blocks.stride(2) == 1 else contiguous(stack.blocks)
    address(blocks)
    return Matrix(blocks, stack.format.row_bytes(256), blocks.stride(1), None, False, blocks.stride(0))


def _bias(bias: Tensor | None) -> Matrix:
    if bias is None:
        return ABSENT
    rows = strided(bias)
    return rows._replace(stride=0, expert_stride=rows.stride)
