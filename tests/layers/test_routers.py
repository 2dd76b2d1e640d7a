import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sparsegate.layers import LinearRouter, MoE, Routing, TokenChoiceRouter
from sparsegate.layers.routers.sinkhorn import sinkhorn_offsets
from sparsegate.layers.routing import top_indices
from tests.layers.builders import WIDTH, batch, small, step, transparent


class Sizes(TorchDispatchMode):
    """Notes the size of every tensor that torch computes."""

    def __init__(self):
        super().__init__()
        self.largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.largest = max([self.largest, *(each.numel() for each in tree_leaves(result) if torch.is_tensor(each))])
        return result


def test_a_single_choice_keeps_its_probability_so_that_the_router_learns():
    x = torch.tensor([[math.log(3), 0.0]], requires_grad=True)
    weight = transparent(2, balance_loss=0.0).route(x).weights.sum()
    weight.backward()
    assert weight.item() == pytest.approx(0.75)
    assert_close(x.grad, torch.tensor([[0.1875, -0.1875]]))


@pytest.mark.parametrize("name", ["shazeer", "shazeer-hierarchical", "gshard", "mixtral", "deepseek-v3"])
def test_no_preset_loses_the_routers_gradient_at_one_choice(name):
    moe = small(name, top_k=1).eval()
    moe(batch()[0]).square().sum().backward()
    assert all(weight.grad.abs().max() > 1e-3 for key, weight in moe.router.named_parameters() if "noise" not in key)


@given(rows=st.sampled_from([1, 70]), width=st.integers(4, 9), k=st.integers(1, 4))
def test_top_indices_are_distinct_and_best_first_despite_ties(rows, width, k):
    scores = torch.randint(3, (rows, width)).float()
    indices = top_indices(scores, k)
    assert torch.equal(scores.gather(1, indices), scores.sort(descending=True).values[:, :k])
    assert all(len(set(row)) == k for row in indices.tolist())


def test_the_bias_changes_the_choice_but_not_the_weights():
    moe = transparent(3, 2, score="sigmoid", selection_bias=True, routed_scale=2.5)
    moe.router.bias[2] = 1.0
    routing = moe.route(torch.tensor([[0.6, 0.5, 0.2]]).logit())
    assert routing.expert_ids.tolist() == [[2, 0]]
    assert_close(routing.weights, torch.tensor([[0.625, 1.875]]))


@pytest.mark.parametrize(("bias", "expected"), [(True, [2, 3]), (False, [0, 1])])
def test_groups_are_ranked_by_their_best_two_under_a_bias_and_else_by_their_best(bias, expected):
    moe = transparent(4, 2, score="sigmoid", num_groups=2, selection_bias=bias)
    assert moe.route(torch.tensor([[0.9, 0.1, 0.7, 0.6]]).logit()).expert_ids.tolist() == [expected]


@pytest.mark.parametrize(("name", "buffer"), [("deepseek-v3", "bias"), ("expert-choice", "threshold")])
def test_routing_state_keeps_float32_through_casts_and_loads(name, buffer):
    moe = small(name)
    getattr(moe.router, buffer).fill_(1.001)
    assert_close(getattr(moe.bfloat16().half().router, buffer), torch.full((16,), 1.001), rtol=0, atol=0)
    state = {key: value.bfloat16() if value.is_floating_point() else value for key, value in moe.state_dict().items()}
    moe.load_state_dict(state, assign=True)
    assert getattr(moe.router, buffer).dtype == torch.float32


def test_jitter_scales_each_feature_by_its_own_uniform_draw():
    factors = transparent(64, jitter=0.1).route(torch.ones(2000, 64)).logits
    assert 0.9 <= factors.min() < 0.901
    assert 1.099 < factors.max() <= 1.1
    assert factors.std(1).mean().item() == pytest.approx(0.1 / math.sqrt(3), rel=0.05)
    assert (factors.T.corrcoef() - torch.eye(64)).abs().max() < 0.1


def test_the_smooth_load_is_the_expected_load():
    moe = small("shazeer")
    routing = moe.route(batch(1, 1)[0][0].expand(20_000, -1))
    assert_close(routing.smooth_load, routing.expert_ids.flatten().bincount(minlength=16).float(), rtol=0, atol=250)


def test_the_hierarchical_router_never_scores_all_experts():
    moe, x = small("shazeer-hierarchical", num_experts=4096, d_expert=1), batch(4, 128)[0]
    with Sizes() as sizes:
        _, gradients, metrics = step(moe, x)
    assert sizes.largest <= 512 * 4 * 64  # two groups of 64, logits and noise
    assert sum(metrics[0]["load"]) == 512 * 4
    assert all(gradient.isfinite().all() for gradient in gradients.values())


def test_the_losses_hold_nothing_larger_than_the_logits():
    moe, x = small("deepseek-moe", num_experts=32), batch(4, 64)[0]
    with Sizes() as sizes:
        step(moe, x)
    assert sizes.largest < 256 * 6 * 32 / 2


@pytest.mark.parametrize("spread", [1.0, 1000.0])
def test_sinkhorn_balances_a_router_that_shuns_an_expert(spread):
    logits = torch.randn(256, 8) + spread * torch.arange(8.0)
    offsets = sinkhorn_offsets(logits)
    assert offsets.isfinite().all()
    if spread == 1:
        assert ((logits + offsets).softmax(-1).mean(0) - 1 / 8).abs().sum() < 0.01
    assert (logits + offsets).argmax(-1).bincount(minlength=8).min() > 0


def test_expert_choice_is_exactly_balanced_and_its_causal_rule_learns_to_match():
    moe = small("expert-choice")
    for _ in range(8):
        assert step(moe, batch(8, 64)[0])[2][0]["load"] == [64] * 16
    x = batch(8, 256)[0]
    trained, causal = moe.route(x).expert_ids < 16, moe.eval().route(x).expert_ids < 16
    assert causal.sum(1).float().mean().item() == pytest.approx(2, abs=0.1)
    assert (trained & causal).sum() / trained.sum() > 0.93


def test_expert_choice_in_an_encoder_chooses_over_the_batch_in_eval_too():
    routing = small("expert-choice", causal=False, eval_capacity_factor=2.0).eval().route(batch()[0])
    assert (routing.expert_ids < 16).sum(0).tolist() == [10] * 16


def test_the_hash_router_asks_for_integer_token_ids():
    moe, (x, ids) = small("hash"), batch()
    with pytest.raises(ValueError, match="token_ids=ids"):
        moe(x)
    with pytest.raises(ValueError, match="one id per token"):
        moe(x, token_ids=ids.T)
    with pytest.raises(TypeError, match="integer ids"):
        moe(x, token_ids=ids.float())


def test_a_users_scores_combine_with_the_bias_and_capacity():
    class Cosine(TokenChoiceRouter):
        def logits(self, x):
            return 10 * torch.nn.functional.normalize(x) @ torch.nn.functional.normalize(self.weight).T

    moe = MoE(WIDTH, 5, 8, 2, router=Cosine, bias_rate=0.01, capacity_factor=0.5, backend="torch")
    x = batch()[0]
    assert torch.equal(moe.route(x).expert_ids, moe.route(8 * x).expert_ids)
    assert step(moe, x)[2][0]["dropped"] >= 0.5
    assert moe.router.bias.any()
    assert isinstance(MoE.from_config(moe.config, router=Cosine).router, Cosine)
    with pytest.raises(ValueError, match="router=MyRouter"):
        MoE.from_config(moe.config)


def test_a_users_router_can_bring_a_loss_of_its_own():
    class Fixed(LinearRouter):
        def forward(self, x, tokens, picks=None):
            return Routing(torch.zeros(len(x), 1, dtype=torch.long), torch.ones(len(x), 1), loss=3 * self.weight.sum())

    moe, x = MoE(WIDTH, 5, 8, 1, router=Fixed, balance_loss=0.0, z_loss=0.0, backend="torch"), batch()[0]
    _, gradients, metrics = step(moe, x)
    assert_close(gradients["router.weight"], torch.full((8, WIDTH), 3.0))
    assert metrics[0]["router_loss"] == pytest.approx(3 * moe.router.weight.sum().item())
    with pytest.raises(ValueError, match=r"need Routing\.logits"):
        MoE(WIDTH, 5, 8, 1, router=Fixed)(x)
