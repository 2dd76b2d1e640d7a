"""A format is a row of the table and its unpacking. Two made-up ones, unlike ours in every way, get nothing else."""

import hashlib
import itertools
import struct
from pathlib import Path

import pytest
import torch

import sparsegate as sg
from sparsegate import functional
from sparsegate.kernels.quantization.formats import FORMATS, Format, Unpacked
from sparsegate.layers import MoEConfig
from sparsegate.models import Decoder, DecoderConfig

LEVELS = (0, 40, 66, 86, 101, 112, 120, 126, 130, 136, 144, 155, 170, 190, 216, 255)
POWERS = [2 ** (byte / 8 - 28) for byte in range(256)]
VERSION = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]  # Numba's cache knows a format by its name


def unpack_small(block):
    """Two bytes of logarithmic scales, then 32 indices of uneven levels."""
    pairs = block.bytes(2, 16)
    return Unpacked([pairs & 15, pairs >> 4], [block.look_up(block.bytes(i, 1), POWERS) for i in range(2)])


def pack_small(numbers):
    runs, powers = numbers.unflatten(-1, (2, 16)), torch.tensor(POWERS)
    scales = torch.searchsorted(powers, runs.abs().amax(-1) / 127)
    codes = ((runs / powers[scales, None] + 128)[..., None] - torch.tensor(LEVELS)).abs().argmin(-1)
    return torch.cat([scales, codes[..., 0, :] | codes[..., 1, :] << 4], -1).byte()


def read_small(data):
    return [(LEVELS[byte >> 4 * half & 15] - 128) * POWERS[data[half]] for half in range(2) for byte in data[2:]]


def unpack_large(block):
    """An fp16 scale and a bf16 minimum, a byte of 4-bit factors for each run, and 256 codes of 2 + 1 bits."""
    scale, minimum, high = block.number(0, torch.float16), block.number(2, torch.bfloat16), block.bytes(76, 32)
    factors = [block.bytes(4 + run, 1) for run in range(8)]
    return Unpacked(
        [block.bytes(12 + run // 4 * 32, 32) >> run % 4 * 2 & 3 | (high >> run & 1) << 2 for run in range(8)],
        [scale * block.look_up(each & 15, range(16)) for each in factors],
        [minimum * block.look_up(each >> 4, range(16)) for each in factors],
    )


def read_large(data):
    (scale,), (minimum,) = struct.unpack("<e", bytes(data[:2])), struct.unpack("<f", bytes([0, 0, *data[2:4]]))
    return [
        (data[12 + run // 4 * 32 + i] // 4 ** (run % 4) % 4 + data[76 + i] // 2**run % 2 * 4 - 1)
        * (scale * (data[4 + run] % 16))
        - minimum * (data[4 + run] // 16)
        for run in range(8)
        for i in range(32)
    ]


SMALL = Format(f"small-{VERSION}", 32, 18, 16, 8, 128, unpack_small, pack_small, levels=LEVELS)
LARGE = Format(f"large-{VERSION}", 256, 108, 32, 3, 1, unpack_large, has_minimums=True)


@pytest.fixture(autouse=True)
def _added(monkeypatch):
    for format in SMALL, LARGE:
        monkeypatch.setitem(FORMATS, format.name, format)


def random_weight(format, rows, width):
    """Random blocks, each row followed by bytes that read as NaN, and the numbers that they stand for."""
    blocks = torch.randint(256, (rows, -(-width // format.block), format.block_bytes), dtype=torch.uint8)
    if format is SMALL:
        blocks[..., :2] = blocks[..., :2] % 16 + 200
    else:
        blocks[..., 1], blocks[..., 3] = 0x2C, 0x3D  # the exponents
    read = read_small if format is SMALL else read_large
    numbers = torch.tensor([[*itertools.chain(*map(read, row))] for row in blocks.tolist()], dtype=torch.float64)
    spaced = torch.nn.functional.pad(blocks.flatten(1), (0, 61), value=255)
    return functional.QuantizedTensor(spaced[:, :-61], format, width), numbers[:, :width]


def error(got, expected):
    return (got.double() - expected).norm() / expected.norm()


@pytest.mark.parametrize(("format", "width"), [(SMALL, 32), (SMALL, 1184), (LARGE, 256), (LARGE, 1312)])
def test_the_kernels_follow_from_a_row(format, width):
    weight, numbers = random_weight(format, 37, width)
    ids = torch.randint(37, (3, 5))
    assert error(functional.dequantize(weight), numbers) < 1e-6
    assert error(functional.embedding(ids, weight), numbers[ids]) < 1e-6
    for rows, backend in itertools.product((1, 2, 5, 29), ("cpu", "torch")):
        # Rounding to bytes leaves these exact: of each 128, one pair sets the scale, and the others are small.
        # Its sum does so for codes of 8 bits, and its largest number for narrower ones.
        x = torch.randint(-7, 8, (rows, width)).float()
        x[:, ::128], x[:, 1::128] = (100, -27) if format is SMALL else (127, -27)
        out = functional.linear(x.requires_grad_(), weight, backend=backend)
        assert error(out, x.double() @ numbers.T) < 1e-5, (rows, backend)
        out.backward(grad := torch.randn_like(out))
        assert error(x.grad, grad.double() @ numbers) < (1e-2 if backend == "cpu" else 1e-5)  # through bf16


def test_quantize_load_and_size_follow_from_a_row(tmp_path):
    moe = MoEConfig(d_model=64, d_expert=96, num_experts=4, top_k=4)
    config = DecoderConfig(vocab_size=32, max_length=16, d_model=64, num_layers=1, num_heads=2, d_ff=32, moe=moe)
    original, ids = Decoder(config).eval(), torch.randint(32, (2, 9))
    original.save(tmp_path / "original")
    model = sg.load(sg.quantize(tmp_path / "original", tmp_path / "small", SMALL.name))

    up = model.blocks[0].feed_forward.experts.up
    assert (up.format, up.shape, up.nbytes) == (SMALL, (4, 192, 64), 4 * 192 * 2 * 18)
    assert error(functional.dequantize(up), original.blocks[0].feed_forward.experts.up) < 0.15
    assert torch.equal(model(ids), sg.load(tmp_path / "original", quantize=SMALL.name)(ids))
    assert error(model(ids), original(ids)) < 0.1
    assert model.generate(ids, 3).shape == (2, 12)
    held = sum(each.nbytes for each in model.state_dict().values())
    assert sg.size(tmp_path / "original").weight_bytes[SMALL.name] == held
    with pytest.raises(ValueError, match="can be read but not made"):
        functional.quantize(torch.zeros(2, 256), LARGE.name)
