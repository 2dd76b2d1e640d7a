import copy

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from sparsegate import Balancer
from sparsegate.models import Decoder
from sparsegate.training import Batch, Settings, TrainStep


def build(small, **settings):
    return Decoder(Settings.of(small | settings).decoder_config(50, 16))


def rows(*lengths):
    return [np.random.default_rng(length).integers(50, size=length) for length in lengths]


@pytest.mark.parametrize("clip_norm", [0.05, 100])
def test_steps_equal_those_of_a_plain_loop_with_explicit_clipping(small, clip_norm):
    model = build(small)
    plain = copy.deepcopy(model)
    step = TrainStep(model, weight_decay=0.0, clip_norm=clip_norm)
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-3, (0.9, 0.95), weight_decay=0.0)
    balancer = Balancer(plain, optimizer)
    for batch in (Batch.of(rows(17, 16)), Batch.of(rows(3))):
        loss = plain.loss(*batch)
        balancer.attach(loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        assert step([batch], 1e-3) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    # AdamW's update hides a gradient's scale, but its first moment does not.
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        expected = optimizer.state[theirs]["exp_avg"]
        assert (step.optimizer.state[ours]["exp_avg"] - expected).norm() <= 1e-3 * expected.norm()
        assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


def test_unequal_micro_batches_give_the_gradient_of_the_whole_batch(small):
    model = build(small, preset="dense")
    batch = rows(17, 3, 9)
    whole = TrainStep(copy.deepcopy(model))([Batch.of(batch)], 1e-3)
    assert TrainStep(model)([Batch.of(batch[:1]), Batch.of(batch[1:])], 1e-3) == pytest.approx(whole, rel=1e-5)


def test_the_balance_loss_reaches_the_router(small):
    def router_moment(coefficient):
        torch.manual_seed(0)
        step = TrainStep(build(small, moe={"balance_loss": coefficient}), clip_norm=1e9)
        step([Batch.of(rows(17))], 1e-3)
        return step.optimizer.state[step.model.blocks[0].feed_forward.router.weight]["exp_avg"]

    none, once, twice = map(router_moment, (0.0, 1.0, 2.0))
    assert (once - none).norm() > 0.1 * none.norm()
    assert_close(twice - none, 2 * (once - none), rtol=1e-3, atol=1e-6)


def test_a_gradient_that_is_not_finite_leaves_the_model_as_it_was(small):
    model = build(small, preset="deepseek-v3")
    before = copy.deepcopy(model.state_dict())
    model.norm.weight.register_hook(lambda gradient: gradient * float("inf"))
    with pytest.raises(FloatingPointError):
        TrainStep(model)([Batch.of(rows(17))], 1e-3)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_bfloat16_products_give_nearly_the_same_step_on_float32_weights(small):
    model, batch = build(small), [Batch.of(rows(17, 17))]
    exact = TrainStep(copy.deepcopy(model))(batch, 1e-3)
    mixed = TrainStep(model, precision=torch.bfloat16)(batch, 1e-3)
    assert mixed != exact
    assert mixed == pytest.approx(exact, rel=0.05)
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
