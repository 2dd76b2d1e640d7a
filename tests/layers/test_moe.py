import math

import pytest
import torch
from torch.testing import assert_close

import sparsegate as sg
from tests.layers import reference
from tests.layers.builders import WIDTH, batch, small, step


@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 70), (2, 1, 3)])
def test_the_default_layer_takes_any_leading_shape(shape):
    moe, x = sg.MoE(d_model=WIDTH, d_expert=5, num_experts=8, top_k=2), torch.randn(*shape, WIDTH)
    assert (moe.router.weight.shape, moe.experts.up.shape) == ((8, WIDTH), (8, 10, WIDTH))
    assert moe.experts.down.shape == (8, WIDTH, 5)
    y, _, metrics = step(moe, x)
    routing = moe.route(x)
    assert y.shape == x.shape
    assert routing.expert_ids.shape == (math.prod(shape), 2)
    assert_close(routing.weights.sum(1), torch.ones(math.prod(shape)))
    assert sum(metrics[0]["load"]) == 2 * math.prod(shape)


def test_the_output_can_be_changed_in_place():
    moe, x = small("mixtral"), batch()[0]
    assert_close(step(moe, x, forward=lambda x: moe(x).add_(x)), step(moe, x, forward=lambda x: moe(x) + x))


def test_an_idle_expert_gets_a_zero_gradient():
    moe, x = small("mixtral"), torch.randn(WIDTH)
    used = step(moe, x)[1]["experts.up"].flatten(1).any(1)
    assert used.nonzero().flatten().tolist() == sorted(moe.route(x).expert_ids[0].tolist())


def test_expert_outputs_are_each_experts_own():
    moe, x = small("jacobs", num_experts=3), batch(2, 2)[0]
    outputs = moe.expert_outputs(x)
    assert_close(outputs[1, 0, 2], reference.expert(x[1, 0], moe.experts.up[2], moe.experts.down[2], "relu"))
    assert_close((moe.route(x).probabilities().view(2, 2, 3, 1) * outputs).sum(2), moe(x))


def test_expert_dropout_drops_hidden_units_in_training_only():
    moe = sg.MoE(8, 8, 1, 1, activation="relu", expert_dropout=0.4, backend="torch")
    for weight in (moe.experts.up, moe.experts.down):
        weight.data[0] = torch.eye(8)
    x = torch.ones(500, 8)
    y = moe(x)
    assert y.unique().tolist() == pytest.approx([0, 1 / 0.6])
    assert (y == 0).float().mean().item() == pytest.approx(0.4, abs=0.03)
    assert (y == 0).all(1).float().mean() < 0.01
    assert_close(moe.eval()(x), x)


def test_switch_starts_small_and_shazeer_starts_even():
    moe = sg.MoE.preset("switch", d_model=100, d_expert=40, num_experts=8)
    for weight, fan_in in ((moe.experts.up, 100), (moe.experts.down, 40), (moe.router.weight, 100)):
        std = math.sqrt(0.1 / fan_in)
        assert weight.abs().max() <= 2 * std
        assert weight.std().item() == pytest.approx(0.88 * std, rel=0.05)  # the deviation left after the cut
    assert not torch.equal(moe.experts.up[0], moe.experts.up[1])
    assert not any(weight.any() for weight in sg.MoE.preset("shazeer", d_model=4, d_expert=4).router.parameters())


def test_bad_input_is_refused_by_name():
    moe, (x, ids) = small("mixtral"), batch()
    with pytest.raises(ValueError, match=r"x has shape \[2, 20, 6\], but d_model=12"):
        moe(x[..., :6])
    with pytest.raises(TypeError, match="floating-point"):
        moe(x.long())
    with pytest.raises(ValueError, match=r"mask has shape \[20, 2\]"):
        moe(x, ids.T > 0)
    with pytest.raises(TypeError, match="booleans or integers"):
        moe(x, torch.zeros(2, 20))
