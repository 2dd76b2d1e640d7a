"""A small layer, held to the torch backend. Triton needs a C compiler and a card that it knows, and may lack either."""

import logging
from functools import cache

import torch
from torch import Tensor

from sparsegate.kernels import flow
from sparsegate.kernels.activations import Activation
from sparsegate.kernels.groups import Groups
from sparsegate.kernels.quantization import quantize
from sparsegate.kernels.torch import TorchGroups
from sparsegate.kernels.triton import tiles
from sparsegate.kernels.triton.groups import TritonGroups

log = logging.getLogger(__name__)

_EXPERTS, _WIDTH = 2, 256


def passes(device: torch.device | str, dtype: torch.dtype, rows: float, quantized: bool) -> bool:
    """Whether the kernels for so many rows per expert work here, forward and backward. Each tile is tried once."""
    device = torch.device(device)
    return _passes(device, dtype, tiles.choose(device, dtype.itemsize, rows), quantized)


@cache
def _passes(device: torch.device, dtype: torch.dtype, entry: tiles.Tiles, quantized: bool) -> bool:
    turns = tiles.multiprocessors(device) if entry.matmul.persistent else 1  # so that a program makes several tiles
    problem = device, dtype, _EXPERTS * turns * entry.matmul.rows - 3, quantized
    expected = _step(TorchGroups, *problem)
    try:
        for ours, theirs in zip(_step(TritonGroups, *problem), expected, strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0.05 * theirs.abs().max().item())
    except torch.OutOfMemoryError:
        raise  # which is no verdict, and so is not remembered
    except Exception as error:
        log.warning("The Triton kernels fail on %s, so experts run on torch, which is slower: %s", device, error)
        return False
    return True


def _step(
    backend: type[Groups], device: torch.device, dtype: torch.dtype, tokens: int, quantized: bool
) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    stacks = [draw(_EXPERTS, height, _WIDTH) * _WIDTH**-0.5 for height in (2 * _WIDTH, _WIDTH)]
    up, down = (flow.Projection(quantize(each, "int4") if quantized else each) for each in stacks)
    groups = backend.sort((torch.arange(tokens, device=device)[:, None] % 3).sign(), _EXPERTS, tokens, dtype)
    layer = (x := draw(tokens, _WIDTH)), draw(tokens, 1), up, down, Activation()
    out, pre = flow.forward(groups, *layer, keep=True)
    assert pre is not None
    wanted = [True, True, *[not quantized, False, False, False] * 2]  # x, the routing weights and both stacks
    return [out, *(each for each in flow.backward(groups, x, pre, *layer, wanted) if each is not None)]
