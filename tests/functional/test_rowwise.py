from functools import partial

import pytest
import torch
from torch.nn import functional as F

from sparsegate import functional
from tests.functional.oracle import assert_matches

DTYPES = [torch.float32, torch.bfloat16, torch.float64]  # float64 takes torch's path


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(5,), (3, 64), (2, 350, 77), (0, 8)])
def test_rms_norm_matches_its_formula(shape, dtype):
    tensors = {"x": (torch.randn(shape) * 0.1).to(dtype), "weight": torch.randn(shape[-1]).to(dtype)}

    def reference(x, weight):
        return x / (x.square().mean(-1, keepdim=True) + 1e-3).sqrt() * weight

    assert_matches(partial(functional.rms_norm, eps=1e-3), reference, tensors, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("head_dim", "pairs", "heads"), [(64, 32, 3), (6, 3, 4), (22, 11, 0), (43, 5, 3)])
def test_rotary_multiplies_by_a_phase(head_dim, pairs, heads, dtype):
    angles = torch.randn(37, pairs, dtype=torch.promote_types(dtype, torch.float32))

    def reference(x):
        turned = torch.complex(*x[:, :, :heads, : 2 * pairs].chunk(2, -1)) * torch.exp(1j * angles.double())[:, None]
        whole = torch.cat([turned.real, turned.imag, x[:, :, :heads, 2 * pairs :]], -1)
        return torch.cat([whole, x[:, :, heads:]], 2)

    ours = partial(functional.rotary, cos=angles.cos(), sin=angles.sin(), heads=heads)
    assert_matches(ours, reference, {"x": torch.randn(2, 37, 4, head_dim).to(dtype)}, dtype)


def test_rotary_refuses_angles_of_another_shape():
    with pytest.raises(ValueError, match=r"cos \[4, 4\]"):
        functional.rotary(torch.zeros(5, 2, 8), torch.zeros(4, 4), torch.zeros(4, 4), 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("vocabulary", [3, 64, 1001])
@pytest.mark.parametrize("offset", [0, -20])
def test_linear_cross_entropy_matches_torch(vocabulary, offset, dtype):
    targets = torch.randint(vocabulary, (2, 40))
    targets[0, :7] = -100
    x, weight = torch.randn(2, 40, 16, dtype=dtype), torch.randn(vocabulary, 16, dtype=dtype)
    x[..., 0], weight[:, 0] = 1, offset  # moves every logit

    def reference(x, weight):
        return F.cross_entropy((x @ weight.T).flatten(0, 1), targets.flatten())

    assert_matches(
        partial(functional.linear_cross_entropy, targets=targets), reference, {"x": x, "weight": weight}, dtype
    )


def test_linear_cross_entropy_is_fp32_under_autocast():
    x, weight, targets = torch.randn(9, 16), torch.randn(50, 16), torch.randint(50, (9,))
    with torch.autocast("cpu", torch.bfloat16):
        loss = functional.linear_cross_entropy(x, weight, targets)
    torch.testing.assert_close(loss, F.cross_entropy(x @ weight.T, targets), rtol=1e-2, atol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_spoils_the_loss(bad):
    weight = torch.ones(20, 4)
    weight[11] = bad
    assert not functional.linear_cross_entropy(torch.ones(1, 4), weight, torch.tensor([0])).isfinite()


def test_a_target_outside_the_vocabulary_is_named():
    with pytest.raises(ValueError, match="the target 5 is not in the vocabulary"):
        functional.linear_cross_entropy(torch.ones(2, 4), torch.ones(5, 4), torch.tensor([0, 5]))
