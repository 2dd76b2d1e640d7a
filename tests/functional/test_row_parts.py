import copy

import pytest
import torch
from torch import nn

from sparsegate import functional
from sparsegate.functional.row_parts import RowParts
from tests.checkpoints.samples import distance
from tests.functional import cases, oracle


def holder(weight, rows):
    module = nn.Module()
    module.up = nn.Parameter(weight)
    RowParts.replace(module, "up", map(nn.Parameter, weight.split(rows, -2)))
    return module


@pytest.mark.parametrize("with_grad", [False, True])
@pytest.mark.parametrize(("activation", "rows"), [("swiglu", [7, 7]), ("swiglu", [3, 11]), ("geglu", [7, 7])])
def test_experts_in_parts_match_the_oracle(activation, rows, with_grad):
    ids, tensors = cases.make(bias=True, rank=2)
    wide = {name: each.double().requires_grad_() for name, each in tensors.items()}
    wanted, parts = oracle.experts(ids, oracle.ACTIVATIONS[activation], **wide), holder(tensors["up"], rows).up
    with torch.set_grad_enabled(with_grad):
        got = cases.call(ids, activation=activation, **tensors | {"up": parts})
    assert distance(got, wanted) < 1e-5
    if with_grad:
        (got.square().sum() + wanted.square().sum()).backward()
        assert distance(torch.cat([part.grad for part in parts], 1), wide["up"].grad) < 1e-5


def test_parts_follow_their_module_when_it_is_copied_and_cast():
    x, weight, bias = torch.randn(2, 3, 8).double(), torch.randn(9, 8), torch.randn(9).double()
    module = holder(weight, [2, 3, 4])
    wide = copy.deepcopy(module).double()
    assert (module.up.dtype, list(wide.state_dict())) == (torch.float32, ["up_0", "up_1", "up_2"])
    assert distance(functional.linear(x, wide.up, bias), x @ weight.double().T + bias) < 1e-12
