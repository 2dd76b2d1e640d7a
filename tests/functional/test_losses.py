import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from sparsegate import functional


def top(probs, k=1):
    return probs.topk(k).indices


def test_padding_is_absent_from_the_balance_loss():
    probs = torch.tensor([[0.75, 0.25], [0.25, 0.75], [0.75, 0.25], [0.75, 0.25]])
    assert functional.balance_loss(probs, top(probs)).item() == pytest.approx(1.125)
    assert functional.balance_loss(probs, top(probs), torch.tensor([1, 1, 0, 0])).item() == pytest.approx(1.0)


@pytest.mark.parametrize("top_k", [1, 2, 4])
def test_uniform_probabilities_score_one_for_every_k(top_k):
    probs = torch.full((5, 8), 1 / 8)
    assert functional.balance_loss(probs, top(probs, top_k)).item() == pytest.approx(1.0)


def test_the_uniform_score_is_not_a_lower_bound():
    probs = torch.tensor([[0.51, 0.49], [0.51, 0.49], [0.0, 1.0]])
    assert functional.balance_loss(probs, top(probs)).item() == pytest.approx(0.8933, abs=1e-4)


def test_sequences_that_collapse_differently_are_balanced_only_when_pooled():
    probs = torch.tensor([[[0.9, 0.1]] * 3, [[0.1, 0.9]] * 3, [[0.5, 0.5]] * 3])
    mask = torch.tensor([[True] * 3, [True] * 3, [False] * 3])
    assert functional.balance_loss(probs, top(probs), mask).item() == pytest.approx(1.0)
    assert functional.balance_loss(probs, top(probs), mask, per_sequence=True).item() == pytest.approx(1.8)


def test_the_device_loss_sees_only_imbalance_between_devices():
    within, across = (
        torch.tensor([[0.9, 0, 0.1, 0], [0.1, 0, 0.9, 0]]),
        torch.tensor([[0.9, 0, 0.1, 0], [0, 0.9, 0.1, 0]]),
    )
    assert functional.device_loss(within, top(within), 2).item() == pytest.approx(1.0)
    assert functional.device_loss(across, top(across), 2).item() == pytest.approx(1.8)


def test_zero_logits_give_the_squared_log_of_the_expert_count():
    assert functional.z_loss(torch.zeros(3, 8, dtype=torch.bfloat16)).item() == pytest.approx(math.log(8) ** 2)


def test_cv_squared_uses_the_population_variance():
    assert functional.cv_squared(torch.tensor([1, 3])).item() == pytest.approx(0.25)


def test_the_competitive_loss_teaches_experts_by_their_posterior():
    logits = torch.randn(1, 3, dtype=torch.float64, requires_grad=True)
    outputs = torch.randn(1, 3, 2, dtype=torch.float64, requires_grad=True)
    target = torch.randn(1, 2, dtype=torch.float64)
    loss = functional.competitive_loss(logits, outputs, target)
    loss.backward()
    gates, errors = logits.softmax(-1), target[:, None] - outputs
    joint = gates * torch.exp(-0.5 * errors.square().sum(-1))
    posterior = joint / joint.sum()
    assert_close(loss, -joint.sum().log())
    assert_close(outputs.grad, -posterior[..., None] * errors)
    assert_close(logits.grad, gates - posterior)


def test_the_competitive_loss_is_finite_far_from_the_target():
    loss = functional.competitive_loss(torch.zeros(1, 2), torch.full((1, 2, 1), 100.0), torch.zeros(1, 1))
    assert loss.item() == pytest.approx(5000)


LOSSES = {
    "balance": lambda values, ids, mask: functional.balance_loss(values, ids, mask),
    "device": lambda values, ids, mask: functional.device_loss(values, ids, 2, mask),
    "z": lambda values, ids, mask: functional.z_loss(values, mask),
    "importance": lambda values, ids, mask: functional.importance_loss(values[:, :2], ids, 4, mask),
    "competitive": lambda values, ids, mask: functional.competitive_loss(values, values[..., None], ids[:, :1], mask),
}


@pytest.mark.parametrize("name", LOSSES)
@given(flags=st.lists(st.booleans(), max_size=9))
def test_masked_tokens_count_as_removed_even_if_they_hold_nan(name, flags):
    mask = torch.tensor(flags, dtype=torch.bool)
    values = torch.rand(len(flags), 4).where(mask[:, None], torch.nan).requires_grad_()
    ids = torch.randint(4, (len(flags), 2))
    masked, removed = LOSSES[name](values, ids, mask), LOSSES[name](values[mask], ids[mask], None)
    assert_close(masked, removed)
    assert_close(torch.autograd.grad(masked, values), torch.autograd.grad(removed, values))
    assert any(flags) or masked == 0


@given(tokens=st.integers(1, 7), experts=st.integers(1, 6), top_k=st.integers(1, 3))
def test_the_balance_loss_matches_a_loop_and_skips_the_id_for_no_expert(tokens, experts, top_k):
    probs = torch.randn(tokens, experts, dtype=torch.float64).softmax(-1)
    ids = torch.randint(experts + 1, (tokens, top_k))
    live = [expert for expert in ids.flatten().tolist() if expert < experts]
    expected = experts * sum(live.count(e) / max(len(live), 1) * probs[:, e].mean().item() for e in range(experts))
    assert functional.balance_loss(probs, ids).item() == pytest.approx(expected)


def test_mismatched_arguments_are_refused():
    probs, ids = torch.full((4, 2), 0.5), torch.zeros(4, 1, dtype=torch.long)
    with pytest.raises(ValueError, match="for the same tokens"):
        functional.balance_loss(probs, ids[:3])
    with pytest.raises(ValueError, match="one flag per token"):
        functional.z_loss(probs, torch.ones(4, 1, dtype=torch.bool))
    with pytest.raises(TypeError, match="booleans or integers"):
        functional.z_loss(probs, torch.zeros(4))
    with pytest.raises(ValueError, match="num_devices=3"):
        functional.device_loss(probs, ids, 3)
    with pytest.raises(ValueError, match=r"\[\.\.\., E, N\]"):
        functional.competitive_loss(probs, torch.zeros(4, 3), torch.zeros(4, 3))
    with pytest.raises(TypeError, match="not their weights"):
        functional.balance_loss(probs, probs.topk(1).values)
    with pytest.raises(ValueError, match="for both"):
        functional.importance_loss(probs, ids, 2)


def test_padding_stays_out_when_the_ids_are_too_narrow_to_say_no_expert():
    probs, ids, mask = torch.randn(6, 256).softmax(-1), torch.randint(256, (6, 2)), torch.arange(6) < 3
    weights = probs.gather(1, ids)
    assert_close(functional.balance_loss(probs, ids.byte(), mask), functional.balance_loss(probs[:3], ids[:3]))
    assert_close(
        functional.importance_loss(weights, ids.byte(), 256, mask),
        functional.importance_loss(weights[:3], ids[:3], 256),
    )
