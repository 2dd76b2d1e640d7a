"""Random inputs for the experts op, and the comparison with the oracle."""

from functools import partial

import torch

from sparsegate import functional
from tests.functional import oracle


def make(tokens=19, d=13, f=7, e=3, k=2, dtype=torch.float32, gated=True, bias=False, rank=0, device="cpu"):
    """Expert ids, which include "no expert", and the differentiable inputs by name."""
    width = 2 * f if gated else f
    shapes = {"x": (tokens, d), "up": (e, width, d), "down": (e, d, f)}
    if bias:
        shapes |= {"up_bias": (e, width), "down_bias": (e, d)}
    if rank:
        shapes |= {"up_a": (e, rank, d), "up_b": (e, width, rank), "down_a": (e, rank, f), "down_b": (e, d, rank)}
    tensors = {
        name: (torch.randn(shape) / (max(shape[-1], 1) ** 0.5 if len(shape) == 3 else 1)).to(device, dtype)
        for name, shape in shapes.items()
    }
    weights = torch.rand(tokens, k, dtype=torch.promote_types(dtype, torch.float32))
    return torch.randint(e + 1, (tokens, k)).to(device), tensors | {"weights": weights.to(device)}


def call(expert_ids, up_a=None, up_b=None, down_a=None, down_b=None, **arguments):
    if up_a is not None:
        arguments |= {"up_lora": (up_a, up_b), "down_lora": (down_a, down_b)}
    return functional.experts(expert_ids=expert_ids, **arguments)


def check(expert_ids, tensors, activation="swiglu", formula=None, dtype=None, **options):
    """Compare outputs and gradients with the oracle's, and return ours."""
    ours = partial(call, expert_ids, activation=activation, **options)
    reference = partial(oracle.experts, expert_ids, formula or oracle.ACTIVATIONS[activation])
    return oracle.assert_matches(ours, reference, tensors, dtype or tensors["x"].dtype)


def laid_out(tensor, layout):
    """The same values with other strides. What lies around them is NaN, or a bad id."""
    if layout == "plain":
        return tensor
    if layout == "transposed":
        return tensor.mT.contiguous().mT
    step = 2 if layout == "strided" else 1
    room = tensor.new_full([step * size + 3 for size in tensor.shape], torch.nan if tensor.is_floating_point() else -9)
    return room[tuple(slice(1, 1 + step * size, step) for size in tensor.shape)].copy_(tensor)
