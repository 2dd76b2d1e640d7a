from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsegate import functional
from tests.functional import cases, oracle

KINDS = {"int8": 0.008, "int4": 0.11}  # the relative error of normal weights


def error(got, expected):
    return (got.double() - expected).norm() / expected.norm()


def read_by_hand(row, width):
    """One row, from the documented layout."""
    data, size = row.blocks.tolist(), 130 if row.format.name == "int8" else 66
    hadamard = torch.ones(1, 1, dtype=torch.float64)
    signs, twin = torch.ones(1), torch.ones(1)
    for _ in range(7):
        hadamard = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), hadamard)
        signs, twin = torch.cat([signs, twin]), torch.cat([signs, -twin])
    numbers = []
    for start in range(0, len(data) - size + 1, size):
        *codes, low, high = data[start : start + size]
        scale = torch.tensor([0, 0, low, high], dtype=torch.uint8).view(torch.float32).item()
        levels = [c - 127.5 for c in codes] if size == 130 else [(c >> s & 15) - 7.5 for s in (0, 4) for c in codes]
        numbers.append(signs * (hadamard @ torch.tensor(levels).double()) * scale / 128**0.5)
    return torch.cat(numbers)[:width]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("width", [32, 128, 352])
def test_rows_follow_the_documented_layout_and_stay_near_the_weights(kind, width):
    weight = torch.randn(3, 20, width) * 1e-6
    quantized = functional.quantize(weight, kind)
    assert quantized.shape == weight.shape
    assert quantized.nbytes == 60 * -(-width // 128) * {"int8": 130, "int4": 66}[kind]
    assert error(functional.dequantize(quantized), weight) < KINDS[kind]
    assert error(functional.dequantize(quantized[1, 7]), read_by_hand(quantized[1, 7], width)) < 1e-6


@pytest.mark.parametrize("kind", KINDS)
def test_outliers_constants_and_zeros_survive(kind):
    spiky = torch.randn(50, 256).index_fill(1, torch.tensor([3]), 30)
    for weight in spiky, torch.ones(1, 128):
        assert error(functional.dequantize(functional.quantize(weight, kind)), weight) < KINDS[kind] * 1.2
    assert not functional.dequantize(functional.quantize(torch.zeros(2, 64), kind)).any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", ["torch", "cpu"])
@given(tokens=st.integers(0, 50), d=st.sampled_from([32, 160, 1152]), f=st.sampled_from([64, 96]), extras=st.booleans())
def test_experts_on_quantised_weights_match_the_oracle_on_their_numbers(kind, backend, tokens, d, f, extras):
    torch.manual_seed(tokens)
    ids, tensors = cases.make(tokens, d, f, e=2, bias=extras, rank=2 * extras)
    quantized = {name: functional.quantize(tensors.pop(name), kind) for name in ("up", "down")}
    numbers = {name: functional.dequantize(stack).double() for name, stack in quantized.items()}
    grad = torch.randn(tokens, d)
    got = oracle.results(partial(cases.call, ids, backend=backend, **quantized), tensors, grad)
    reference = partial(oracle.experts, ids, oracle.ACTIVATIONS["swiglu"], **numbers)
    for name, value in oracle.results(reference, {n: t.double() for n, t in tensors.items()}, grad).items():
        # The cpu backend rounds the input of each matmul to 8 bits.
        assert (got[name] - value).norm() <= (3e-2 if backend == "cpu" else 1e-5) * value.norm(), name


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [1, 40])
def test_the_largest_sums_do_not_overflow(kind, rows):
    weight = torch.zeros(5, 128).index_fill(1, torch.tensor([0]), 1)  # every code of a group is then the same
    quantized = functional.quantize(weight, kind)
    quantized.blocks[:, :-2] = 255
    x = weight[:1].repeat(rows, 1)
    # The inputs' bytes are then all 33 or 34, and round the same way by up to a half.
    assert error(functional.linear(x, quantized), x @ functional.dequantize(quantized).T) < 0.5 / 33


@pytest.mark.parametrize("rows", [1, 4, 40])
@pytest.mark.parametrize("pair", [(255, 255), (0, 0), (255, 128)])
def test_two_large_neighbours_do_not_saturate(rows, pair):
    quantized = functional.quantize(torch.ones(2, 128), "int8")
    quantized.blocks[0, :-2] = torch.tensor([*pair] + [127, 128] * 63)
    quantized.blocks[1, :-2] = 255
    x = functional.dequantize(quantized[:1]).repeat(rows, 1)  # once rotated, it is that pair and next to nothing else
    assert error(functional.linear(x, quantized), x @ functional.dequantize(quantized).T) < 1 / 64


@pytest.mark.parametrize("rows", [3, 40])
def test_nan_and_zero_inputs_stay_in_their_rows(rows):
    x = torch.randn(rows, 256)
    x[0, 200], x[1] = torch.nan, 0
    out = functional.linear(x, functional.quantize(torch.randn(9, 256), "int4"))
    assert out[0].isnan().all()
    assert not out[1].any()
    assert out[2:].isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("width", [96, 256])
def test_embedding_reads_quantised_rows(kind, width):
    quantized, ids = functional.quantize(torch.randn(11, width), kind), torch.randint(11, (2, 40))
    assert error(functional.embedding(ids, quantized), functional.dequantize(quantized)[ids]) < 1e-6


@pytest.mark.parametrize("bad", [-1, 11])
@pytest.mark.parametrize("weight", [torch.zeros(11, 32).bfloat16(), functional.quantize(torch.zeros(11, 32), "int8")])
def test_embedding_refuses_an_id_outside_the_vocabulary(bad, weight):
    with pytest.raises(IndexError):
        functional.embedding(torch.tensor([0, bad]), weight)


@pytest.mark.parametrize(
    ("weight", "kind", "message"),
    [
        (torch.zeros(4, 48), "int8", "multiple of 32"),
        (torch.zeros(4, 64), "int3", "unknown quantisation 'int3'"),
        (torch.full((4, 64), torch.inf), "int4", "NaN or infinity"),
    ],
)
def test_what_cannot_be_quantised_is_refused(weight, kind, message):
    with pytest.raises(ValueError, match=message):
        functional.quantize(weight, kind)


def test_plain_integers_are_refused():
    with pytest.raises(TypeError, match=r"weight is torch\.int8"):
        functional.linear(torch.zeros(2, 64), torch.zeros(3, 64, dtype=torch.int8))
