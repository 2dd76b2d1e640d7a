import pytest
import torch

from sparsegate.functional import Activation


@pytest.mark.parametrize("function", ["silu", "gelu", "gelu_tanh", "relu", "relu2"])
@pytest.mark.parametrize(
    "bounds", [{}, {"gate_limit": 1.0, "up_limit": 2.0}, {"gate_soft_limit": 3.0, "sharpness": 2.0}]
)
def test_slopes_equal_autograd_kinks_included(function, bounds):
    if "gate_limit" in bounds and torch.__version__ < "2.15":
        pytest.skip("an older torch may pass a gradient through a clamp at its bound")
    activation = Activation(function, **bounds)
    gate = torch.arange(-4, 4.1, 0.25, dtype=torch.float64).requires_grad_()
    up = gate.detach().flip(0).requires_grad_()
    expected = torch.autograd.grad(activation.value(gate, up).sum(), (gate, up))
    torch.testing.assert_close(activation.value_and_slopes(gate, up)[1], list(expected))


def test_the_key_restores_the_description():
    activation = Activation("gelu", interleaved=True, up_limit=7.0, up_offset=1.0)
    assert Activation.from_key(activation.key) == activation


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"function": "tanh"}, "unknown function 'tanh'"),
        ({"up_limit": 0}, "up_limit=0 must be positive"),
        ({"gated": False, "interleaved": True}, "interleaved=True needs gate and up"),
    ],
)
def test_a_bad_description_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        Activation(**settings)
