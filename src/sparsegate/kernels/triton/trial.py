"""A small layer, held to the torch backend. Triton needs a C compiler and a card that it knows, and may lack either."""

import logging
import math
from functools import cache

import torch
from torch import Tensor

from sparsegate.kernels import flow
from sparsegate.kernels.activations import Activation
from sparsegate.kernels.groups import Groups
from sparsegate.kernels.torch import TorchGroups
from sparsegate.kernels.triton import tiles
from sparsegate.kernels.triton.groups import TritonGroups

log = logging.getLogger(__name__)

_EXPERTS, _WIDTH = 2, 256
_WANTED = [True, True, *[True, False, False, False] * 2]  # x, the routing weights and both stacks


def passes(device: torch.device | str, dtype: torch.dtype, rows: float) -> bool:
    """Whether the kernels for so many rows per expert work here, forward and backward. Each tile is tried once."""
    device = torch.device(device)
    return _passes(device, dtype, tiles.choose(device, dtype.itemsize, rows).matmul.rows)


@cache
def _passes(device: torch.device, dtype: torch.dtype, tile_rows: int) -> bool:
    expected = _step(TorchGroups, device, dtype, tile_rows)
    try:
        for ours, theirs in zip(_step(TritonGroups, device, dtype, tile_rows), expected, strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0.05 * theirs.abs().max().item())
    except Exception as error:
        log.warning("The Triton kernels fail on %s, so experts run on torch, which is slower: %s", device, error)
        return False
    return True


def _step(backend: type[Groups], device: torch.device, dtype: torch.dtype, tile_rows: int) -> list[Tensor]:
    generator, tokens = torch.Generator().manual_seed(0), _EXPERTS * tile_rows - 3

    def draw(*shape: int) -> Tensor:
        return (torch.randn(shape, generator=generator, device="cpu") / math.sqrt(shape[-1])).to(device, dtype)

    x, up, down = 16 * draw(tokens, _WIDTH), draw(_EXPERTS, 2 * _WIDTH, _WIDTH), draw(_EXPERTS, _WIDTH, _WIDTH)
    groups = backend.sort((torch.arange(tokens, device=device)[:, None] % 3).sign(), _EXPERTS, tokens, dtype)
    layer = x, draw(tokens, 1), flow.Projection(up), flow.Projection(down), Activation()
    out, pre = flow.forward(groups, *layer, keep=True)
    assert pre is not None
    return [out, *(each for each in flow.backward(groups, x, pre, *layer, _WANTED) if each is not None)]
