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
        x[:, ::32], x[:, 1::32] = 127, 0
        if name != "q8_0":
            x[0] = 127  # the largest sums
        assert error(functional.linear(x, weight), x.double() @ numbers.T) < 1e-5, rows


def test_an_outlier_coarsens_only_its_neighbours_among_the_activations_of_q8_0():
    (weight, numbers), x = random_weight("q8_0", 37, 128), torch.randn(3, 128)
    x[:, 0] = 1000
    outlier_alone = x.index_fill(1, torch.arange(64, 128), 0)
    x[:, 1:64] = outlier_alone[:, 1:64] = 0
    got = functional.linear(x, weight).double() - functional.linear(outlier_alone, weight)
    assert error(got, x[:, 64:].double() @ numbers[:, 64:].T) < 0.02
