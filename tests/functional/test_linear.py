from functools import partial

import pytest
import torch

from sparsegate import functional
from tests.functional.oracle import assert_matches


@pytest.mark.parametrize("backend", ["auto", "cpu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [(), (0,), (5,), (3, 150)])
def test_linear_matches_its_formula(backend, dtype, rows):
    tensors = {"x": torch.randn(*rows, 37), "weight": torch.randn(133, 37), "bias": torch.randn(133)}
    tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    ours = partial(functional.linear, backend=backend)
    assert_matches(ours, lambda x, weight, bias: x @ weight.T + bias, tensors, dtype)


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_grouped_linear_uses_the_matrix_of_each_row(backend):
    ids = torch.randint(4, (50,))

    def reference(x, weight):
        return torch.einsum("td,tnd->tn", x, torch.cat([weight, torch.zeros_like(weight[:1])])[ids])

    ours = partial(functional.grouped_linear, expert_ids=ids, backend=backend)
    assert_matches(ours, reference, {"x": torch.randn(50, 11), "weight": torch.randn(3, 6, 11)}, torch.float32)
