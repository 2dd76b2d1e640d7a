"""ggml's formats, against the `gguf` package's reading of the same blocks."""

import gguf
import pytest
import torch

from sparsegate import functional
from sparsegate.kernels.quantization import FORMATS, writable_formats

NAMES = [name for name in FORMATS if name not in writable_formats()]


def random_weight(name, rows, width):
    """Random blocks whose scales are of a sane size, and the numbers that they stand for."""
    format, kind = FORMATS[name], gguf.GGMLQuantizationType[name.upper()]
    assert gguf.GGML_QUANT_SIZES[kind] == (format.block, format.block_bytes)
    blocks = torch.randint(256, (rows, width // format.block, format.block_bytes), dtype=torch.uint8)
    if name == "mxfp4":
        blocks[..., 0] = blocks[..., 0] % 4 + 120
    else:
        for place in {"q4_k": [1, 3], "q5_k": [1, 3], "q6_k": [209]}.get(name, [1]):
            blocks[..., place] = blocks[..., place] & 0x87 | 0x10
    blocks = blocks.flatten(1)
    numbers = torch.from_numpy(gguf.dequantize(blocks.numpy(), kind))
    return functional.QuantizedTensor(blocks, format, width), numbers.double()


def error(got, expected):
    return (got.double() - expected).norm() / expected.norm()


@pytest.mark.parametrize("name", NAMES)
def test_blocks_stand_for_the_same_numbers(name):
    weight, numbers = random_weight(name, 9, 512)
    assert torch.equal(functional.dequantize(weight).double(), numbers)


@pytest.mark.parametrize("name", ["q8_0", "q4_k"])  # each compiles a matmul of its own
def test_the_matmul_is_exact_for_activations_that_round_exactly(name):
    width = 5 * FORMATS[name].block
    weight, numbers = random_weight(name, 37, width)
    for rows in 1, 2, 29:
        x = torch.randint(-7, 8, (rows, width)).float()
        x[:, ::128], x[:, 1::128] = 127, 0
        if name != "q8_0":
            x[0] = 127  # the largest sums
        assert error(functional.linear(x, weight), x.double() @ numbers.T) < 1e-5, rows
