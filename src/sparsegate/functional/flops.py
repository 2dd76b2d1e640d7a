"""What `torch.utils.flop_counter.FlopCounterMode` counts for our operators: their matmuls, as for torch's own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsegate.kernels.flow import Projection
from sparsegate.torch_internals import count_flops, is_faked

_FIELDS = len(Projection._fields)


def _pairs(expert_ids: Tensor, layer: Projection, bound: int) -> int:
    """The pairs that have an expert, or the bound on them where the ids are fake and have no values."""
    if type(expert_ids) is not Tensor or expert_ids.is_meta or is_faked():
        return bound
    return int((expert_ids.long() < len(layer.weight)).sum())


def _row_flops(layer: Projection, wanted: Sequence[bool] = (True,) * _FIELDS) -> int:
    """The FLOPs of one row through the wanted matrices. A matrix's gradient costs as much as its use."""
    matrices = [each for each, want in zip(layer, wanted, strict=True) if want and each is not None and each.dim() == 3]
    return sum(2 * each.shape[1:].numel() for each in matrices)


def _experts(x: Tensor, weights: Tensor, *arguments: Any) -> tuple[int, Projection, Projection]:
    *layers, expert_ids, rows, _, up_key, down_key, _, _ = arguments
    up, down = Projection.of_operands(layers[:_FIELDS], up_key), Projection.of_operands(layers[_FIELDS:], down_key)
    return _pairs(expert_ids, up, rows), up, down


def _linear(x: Tensor, *arguments: Any) -> tuple[int, Projection]:
    *tensors, expert_ids, key, _, _ = arguments
    layer = Projection.of_operands(tensors, key)
    return x.shape[0] if expert_ids is None else _pairs(expert_ids, layer, x.shape[0]), layer


def _experts_forward(*arguments: Any, out_val: Any) -> int:
    pairs, up, down = _experts(*arguments)
    return pairs * (_row_flops(up) + _row_flops(down))


def _experts_backward(wanted: list[bool], grad: Tensor, pre: Tensor, *arguments: Any, out_val: Any) -> int:
    pairs, up, down = _experts(*arguments)
    for_inputs = _row_flops(down) + wanted[0] * _row_flops(up)
    for_matrices = _row_flops(up, wanted[2 : 2 + _FIELDS]) + _row_flops(down, wanted[2 + _FIELDS :])
    return pairs * (for_inputs + for_matrices)


def _linear_forward(*arguments: Any, out_val: Any) -> int:
    rows, layer = _linear(*arguments)
    return rows * _row_flops(layer)


def _linear_backward(wanted: list[bool], grad: Tensor, *arguments: Any, out_val: Any) -> int:
    rows, layer = _linear(*arguments)
    return rows * (wanted[0] * _row_flops(layer) + _row_flops(layer, wanted[1:]))


count_flops(torch.ops.sparsegate.experts, _experts_forward)
count_flops(torch.ops.sparsegate.tracked_experts, _experts_forward)
count_flops(torch.ops.sparsegate.experts_backward, _experts_backward)
count_flops(torch.ops.sparsegate.linear, _linear_forward)
count_flops(torch.ops.sparsegate.tracked_linear, _linear_forward)
count_flops(torch.ops.sparsegate.linear_backward, _linear_backward)
