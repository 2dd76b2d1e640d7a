"""The functions that call kernels directly must stay right wherever torch does something unusual."""

import pytest
import torch
from torch._subclasses import fake_tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from sparsegate import functional
from tests.functional import cases

# Later releases of torch have a second one, in C++.
FAKE_MODES = [
    getattr(fake_tensor, name) for name in ("FakeTensorMode", "CppFakeTensorMode") if hasattr(fake_tensor, name)
]


def norm(x, weight):
    return functional.rms_norm(x, weight, 1e-6)


def test_a_gradient_of_lazy_zeros_is_read_as_zeros():
    x = torch.randn(4, 8, requires_grad=True)
    norm(x, torch.ones(8)).sgn().sum().backward()
    assert not x.grad.any()


def test_a_lazily_negated_input_keeps_its_sign():
    x = torch.randn(4, 8)
    assert torch.equal(norm(torch._neg_view(x), torch.ones(8)), -norm(x, torch.ones(8)))


@pytest.mark.parametrize("transform", [torch.func.functionalize, lambda f: make_fx(f)(torch.ones(4, 8), torch.ones(8))])
def test_tracing_sees_the_whole_computation(transform):
    x, weight = torch.randn(4, 8), torch.randn(8)
    torch.testing.assert_close(transform(norm)(x, weight), F.rms_norm(x, (8,), weight, 1e-6))


@pytest.mark.parametrize("mode", FAKE_MODES)
def test_fake_tensors_leave_nothing_behind(mode):
    ids, quantized = torch.tensor([1, 2]), functional.quantize(torch.randn(5, 64), "int8")
    expected = functional.dequantize(quantized)
    with mode(allow_non_fake_inputs=True):
        assert functional.embedding(ids, quantized).shape == (2, 64)
        assert norm(torch.randn(4, 8), torch.ones(8)).shape == (4, 8)
    assert torch.equal(functional.dequantize(quantized), expected)


def test_vmap_over_the_experts_is_refused():
    ids, tensors = cases.make()
    x = tensors.pop("x")
    with pytest.raises(NotImplementedError, match=r"not under torch\.func"):
        torch.vmap(lambda x: cases.call(ids, x=x, **tensors))(x[None])


def test_a_norm_after_no_expert_gives_no_nan():
    ids, tensors = cases.make()
    x = tensors["x"].requires_grad_()
    out = cases.call(ids, **tensors, post=lambda y, _: y / y.norm(dim=-1, keepdim=True))
    assert out.isfinite().all()
    assert torch.autograd.grad(out.sum(), x)[0].isfinite().all()
