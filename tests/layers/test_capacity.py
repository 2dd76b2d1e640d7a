import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.layers.builders import batch, small, transparent


def kept(routing, num_experts):
    return (routing.expert_ids < num_experts).tolist()


def test_a_full_expert_keeps_its_first_tokens_and_reports_the_rest():
    moe, x = transparent(4, capacity_factor=1.0), torch.eye(4)[[0] * 8]
    routing = moe.route(x)
    assert routing.expert_ids.flatten().tolist() == [0, 0, 4, 4, 4, 4, 4, 4]
    assert routing.dropped == 6
    assert not routing.weights[2:].any()
    assert not moe(x)[2:].any()


def test_capacity_is_not_rounded_up_by_floating_point_error():
    assert transparent(2, capacity_factor=1.1).route(torch.eye(2)[[0] * 100]).dropped == 45


def test_a_large_factor_equals_dropless_and_eval_drops_nothing():
    x = torch.randn(8, 4) + torch.arange(4)
    expected = transparent(4, 3).route(x)[:2]
    assert_close(transparent(4, 3, capacity_factor=100.0).route(x)[:2], expected)
    assert_close(transparent(4, 3, capacity_factor=0.1, eval_capacity_factor=0.1).eval().route(x)[:2], expected)


def test_an_encoder_keeps_its_surest_tokens_and_has_its_own_eval_capacity():
    moe = transparent(2, capacity_factor=0.5, eval_capacity_factor=1.0, drop_order="priority", causal=False)
    x = torch.tensor([[1.0, 0], [3, 0], [2, 0], [4, 0]])
    assert kept(moe.route(x), 2) == [[False], [False], [False], [True]]
    assert kept(moe.eval().route(x), 2) == [[False], [True], [False], [True]]
    assert small("st-moe", causal=False).config.drop_order == "priority"


@given(
    order=st.sampled_from(["position", "rank", "priority"]),
    flags=st.lists(st.booleans(), min_size=1, max_size=24),
    top_k=st.integers(1, 3),
    factor=st.sampled_from([0.25, 0.5, 1.0]),
    group=st.none() | st.integers(1, 9),
)
def test_drops_match_a_loop_over_groups_of_real_tokens(order, flags, top_k, factor, group):
    x, mask = torch.randn(len(flags), 4) + torch.arange(4), torch.tensor(flags)
    moe = transparent(4, top_k, capacity_factor=factor, capacity_group=group, drop_order=order)
    real, expected = mask.nonzero().flatten().tolist(), [[4] * top_k for _ in flags]
    for start in range(0, len(real), group or 99):
        members = real[start : start + (group or 99)]
        if order == "priority":
            members.sort(key=lambda t: -x[t].softmax(0).max())
        queue = [(t, k) for t in members for k in range(top_k)]
        if order != "position":
            queue.sort(key=lambda choice: choice[1])
        free = [math.ceil(factor * top_k * len(members) / 4)] * 4
        for t, k in queue:
            expert = int(x[t].argsort(descending=True)[k])
            if free[expert]:
                free[expert] -= 1
                expected[t][k] = expert
    assert moe.route(x, mask).expert_ids.tolist() == expected


def test_the_second_expert_runs_in_proportion_to_its_weight():
    routing = transparent(2, 2, skip_below=0.5).route(torch.tensor([[0.8, 0.2]]).log().expand(4000, -1))
    assert (routing.expert_ids < 2).float().mean(0).tolist() == pytest.approx([1.0, 0.4], abs=0.03)
    assert_close(routing.weights[:, 0], torch.full((4000,), 0.8))


def test_a_smaller_factor_drops_more():
    x, moe = batch(4, 32)[0], small("switch", jitter=0.0)
    dropped = []
    for factor in (0.5, 1.0, 2.0):
        other = small("switch", jitter=0.0, capacity_factor=factor)
        other.load_state_dict(moe.state_dict())
        dropped.append(other.route(x).dropped)
    assert dropped[0] > dropped[1] > dropped[2]
