import copy
import io
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sparsegate as sg
from sparsegate.functional import QuantizedTensor, dequantize, is_quantized, linear, quantize
from sparsegate.kernels.quantization import FORMATS

ON_ROWS = {
    "select": lambda w: w[1, 2],
    "slice": lambda w: w[:, 1::2],
    "index": lambda w: w[torch.tensor([2, 0])],
    "index_select": lambda w: w.index_select(-2, torch.tensor([3, 3])),
    "iterate": lambda w: torch.stack(list(w), 1),
    "cat": lambda w: torch.cat([w[None], w[None].clone()]),
    "flatten": lambda w: w.flatten(0, 1).detach(),
    "to": lambda w: w.to("cpu", copy=True).contiguous(),
}
ON_NUMBERS = {
    "columns": lambda w: w[..., :100],
    "a column": lambda w: w[:, :, torch.tensor([3])],
    "mask": lambda w: w[dequantize(w) > 0] if is_quantized(w) else w[w > 0],
    "transpose": lambda w: w.mT,
    "cat": lambda w: torch.cat([w, w], -1),
    "flatten": lambda w: w.flatten(),
    "arithmetic": lambda w: 2 * w + w.abs().sum(),
    "linear": lambda w: nn.functional.linear(torch.ones(2, 160), w[0]),
    "embedding": lambda w: nn.functional.embedding(torch.tensor([[3, 0]]), w[0]),
}


@pytest.fixture
def weight():
    return quantize(torch.randn(3, 4, 160), "int4")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("table", "name"), [(table, name) for table in (ON_ROWS, ON_NUMBERS) for name in table])
def test_torch_sees_its_numbers_and_whole_rows_stay_quantised(weight, table, name, mode):
    with mode():
        result = table[name](weight)
    assert is_quantized(result) == (table is ON_ROWS)
    assert_close(dequantize(result) if table is ON_ROWS else result, table[name](dequantize(weight)))


def test_it_carries_its_format_and_shape(weight):
    assert (weight.format, weight.shape, weight.nbytes) == (FORMATS["int4"], (3, 4, 160), 3 * 4 * 2 * 66)
    assert repr(weight) == "QuantizedTensor(int4, shape=[3, 4, 160], device='cpu')"


def quantized_layer():
    layer = sg.MoE(d_model=32, d_expert=64, num_experts=3, top_k=2).eval()
    for name, kind in ("up", "int4"), ("down", "int8"):
        setattr(layer.experts, name, nn.Parameter(quantize(getattr(layer.experts, name), kind), requires_grad=False))
    return layer


def through_a_state_dict(layer, **options):
    torch.save(layer.state_dict(), file := io.BytesIO())
    other = quantized_layer()
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())), **options)
    return other


@pytest.mark.parametrize(
    "move",
    [
        copy.deepcopy,
        lambda layer: pickle.loads(pickle.dumps(layer)),
        through_a_state_dict,
        lambda layer: through_a_state_dict(layer, assign=True),
        lambda layer: layer.to("cpu").double().float(),
        lambda layer: layer.share_memory(),
        pytest.param(partial(torch.compile, fullgraph=True, backend="aot_eager"), marks=pytest.mark.compiles),
    ],
)
def test_a_module_keeps_its_quantised_weights(move):
    layer, x = quantized_layer(), torch.randn(5, 32, requires_grad=True)
    expected = layer(x)
    moved = move(layer)
    assert [each.format.name for each in moved.experts.parameters()] == ["int4", "int8"]
    got = moved(x)
    assert torch.equal(got, expected)
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (got, expected)))


def test_a_copy_has_its_own_blocks_and_a_cast_rounds_nothing(weight):
    copy.deepcopy(weight).blocks.zero_()
    assert weight.blocks.any()
    assert torch.equal(weight.bfloat16().blocks, weight.blocks)
    assert weight.to("meta").blocks.is_meta


def test_floats_that_are_copied_in_are_rounded_once(weight):
    before, other = weight.blocks.clone(), torch.randn(weight.shape)
    assert torch.equal(weight.copy_(dequantize(weight)).blocks, before)
    assert torch.equal(weight.copy_(other).blocks, quantize(other, "int4").blocks)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda w: w.mul_(2), TypeError, "cannot change"),
        (lambda w: quantize(w, "int8"), TypeError, "quantised already"),
        (lambda w: linear(torch.ones(160), nn.Parameter(w[0])), ValueError, "cannot have one"),
        (lambda w: linear(torch.ones(192), w[0]), ValueError, r"has shape \[1, 4, 160\]"),
        (lambda w: QuantizedTensor(w.blocks, w.format, 288), ValueError, "takes 198 bytes"),
    ],
)
def test_misuse_is_refused(weight, misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(weight)
