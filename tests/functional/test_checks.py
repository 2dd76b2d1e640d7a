import pytest
import torch

from sparsegate import functional
from tests.functional import cases


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(1, 19, 13)}, ValueError, r"x has shape \[1, 19, 13\], but must be \[T, D\]"),
        ({"x": torch.zeros(19, 12)}, ValueError, r"down has shape \[3, 13, 7\], but must be \[E, D, F\] = \[any, 12"),
        ({"x": torch.zeros(19, 13).half()}, TypeError, "x is torch.float16 but up is torch.float32"),
        ({"x": torch.zeros(19, 13).to_sparse()}, TypeError, "x has layout torch.sparse_coo"),
        ({"expert_ids": torch.zeros(19, 2)}, TypeError, "expert_ids is torch.float32; cast it"),
        ({"expert_ids": torch.zeros(18, 2, dtype=torch.long)}, ValueError, r"must be \[T, K\] = \[19, any\]"),
        ({"weights": torch.zeros(19, 3)}, ValueError, r"weights has shape \[19, 3\]"),
        ({"weights": torch.zeros(19, 2, device="meta")}, ValueError, "weights is on meta but x is on cpu"),
        ({"up": torch.zeros(3, 7, 13)}, ValueError, r"up must be \[E, 2F, D\]"),
        ({"up": torch.zeros(2, 14, 13)}, ValueError, r"up has shape \[2, 14, 13\]"),
        ({"up": torch.zeros(0, 14, 13), "down": torch.zeros(0, 13, 7)}, ValueError, "holds no experts"),
        ({"down_bias": torch.zeros(13)}, ValueError, "down's bias has shape"),
        ({"up_lora": (torch.zeros(3, 2, 13), torch.zeros(3, 14, 4))}, ValueError, "up's LoRA B has shape"),
        ({"up_lora": (torch.zeros(3, 2, 13), None)}, ValueError, "up's LoRA needs both A and B"),
        ({"activation": "swish"}, ValueError, "unknown activation 'swish'; choose one of swiglu"),
        ({"backend": "gpu"}, ValueError, "unknown backend 'gpu'; choose one of auto"),
        ({"max_rows": -1}, ValueError, "max_rows=-1 is negative"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    ids, tensors = cases.make()
    with pytest.raises(error, match=message):
        functional.experts(**{"expert_ids": ids} | tensors | change)


def test_float64_goes_to_the_torch_backend_unless_cpu_is_named():
    ids, tensors = cases.make(dtype=torch.float64, bias=True, rank=2)
    cases.check(ids, tensors)
    with pytest.raises(ValueError, match=r"the cpu backend does not compute in torch\.float64"):
        cases.call(ids, **tensors, backend="cpu")


def test_a_float64_bias_beside_float32_weights_is_refused():
    ids, tensors = cases.make(bias=True)
    with pytest.raises(TypeError, match=r"up's bias or LoRA is torch\.float64"):
        cases.call(ids, **tensors | {"up_bias": tensors["up_bias"].double()})


def test_freed_storage_is_refused_before_it_is_read():
    ids, tensors = cases.make()
    tensors["up"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has had its storage freed"):
        cases.call(ids, **tensors, backend="cpu")


def test_weights_swapped_before_backward_are_refused():
    ids, tensors = cases.make()
    out = cases.call(ids, **tensors | {"up": tensors["up"].requires_grad_()})
    tensors["up"].data = torch.zeros(3, 2, 13)
    with pytest.raises(ValueError, match="up has shape"):
        out.sum().backward()


def test_a_second_derivative_is_refused():
    ids, tensors = cases.make()
    x = tensors["x"].requires_grad_()
    (gradient,) = torch.autograd.grad(cases.call(ids, **tensors).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        gradient.sum().backward()


def test_a_forward_mode_derivative_is_refused():
    ids, tensors = cases.make()
    x = tensors.pop("x")
    with pytest.raises(NotImplementedError, match="reverse mode"):
        torch.func.jvp(lambda x: cases.call(ids, x=x, **tensors), (x,), (x,))


def test_the_operator_keeps_the_contract_of_torch_library():
    ids, tensors = cases.make(bias=True)
    x, up, down, up_bias, down_bias, weights = (tensor.requires_grad_() for tensor in tensors.values())
    up = cases.laid_out(up.detach(), "transposed").requires_grad_()
    projections = up, up_bias, None, None, down, down_bias, None, None
    settings = ids.numel(), functional.Activation.of("swiglu").key, "", "", "auto", torch.float32
    outcome = torch.library.opcheck(
        torch.ops.sparsegate.tracked_experts, (x, weights, *projections, ids % 3, *settings)
    )
    assert set(outcome.values()) == {"SUCCESS"}
