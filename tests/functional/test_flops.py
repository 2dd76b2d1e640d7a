import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from sparsegate import functional
from sparsegate.layers import MoE

T, D, F, E, K, RANK = 10, 32, 64, 5, 2, 3


def counted(run):
    """The FLOPs of a call, and those of its backward pass."""
    with FlopCounterMode(display=False) as forward:
        out = run()
    with FlopCounterMode(display=False) as backward:
        if out.requires_grad:
            out.sum().backward()
    return forward.get_total_flops(), backward.get_total_flops()


def plain_loop(x, expert_ids, weights, up, down, up_lora=None, down_lora=None):
    def project(rows, stack, lora, expert):
        out = rows @ stack[expert].T
        return out if lora is None else out + rows @ lora[0][expert].T @ lora[1][expert].T

    total = 0
    for expert in range(E):
        tokens, choices = (expert_ids == expert).nonzero().T
        hidden = project(x[tokens], up, up_lora, expert).relu()
        total = total + (project(hidden, down, down_lora, expert) * weights[tokens, choices, None]).sum()
    return total


@pytest.mark.parametrize("activation", ["relu", torch.relu])
@pytest.mark.parametrize("trained", ["", "x", "up", "x up down", "x lora"])
def test_the_experts_count_as_a_plain_loop_does(trained, activation):
    def tensor(name, *shape):
        return torch.randn(shape, requires_grad=name in trained.split())

    expert_ids = torch.arange(T * K).view(T, K) % (E + 1)  # some pairs have no expert
    inputs = tensor("x", T, D), expert_ids, torch.rand(T, K), tensor("up", E, F, D), tensor("down", E, D, F)
    updates = {}
    if "lora" in trained:
        updates["up_lora"] = tensor("lora", E, RANK, D), tensor("lora", E, F, RANK)
        updates["down_lora"] = tensor("lora", E, RANK, F), tensor("lora", E, D, RANK)
    expected = counted(lambda: plain_loop(*inputs, **updates))
    assert counted(lambda: functional.experts(*inputs, activation, "torch", **updates)) == expected


@pytest.mark.parametrize("frozen", [False, True])
def test_a_dense_layer_counts_as_torchs_does(frozen):
    x, weight, bias = torch.randn(T, D, requires_grad=True), torch.randn(F, D, requires_grad=not frozen), torch.randn(F)
    expected = counted(lambda: torch.nn.functional.linear(x, weight, bias))
    assert counted(lambda: functional.linear(x, weight.bfloat16(), bias, "torch")) == expected


def test_quantised_weights_count_by_their_shape():
    weight = functional.quantize(torch.randn(F, D), "int4")
    assert counted(lambda: functional.linear(torch.randn(T, D), weight)) == (2 * T * D * F, 0)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_layer_counts_its_router_and_its_routed_and_shared_experts(device):
    with torch.device(device), torch.no_grad():
        moe = MoE(D, F, E, K, shared_experts=1).eval()
        assert counted(lambda: moe(torch.randn(T, D)))[0] == 2 * T * D * (E + (K + 1) * 3 * F)


def test_a_counter_that_was_made_before_our_operators_counts_them():
    counter = FlopCounterMode(display=False)
    counter.flop_registry.clear()
    with counter:
        functional.grouped_linear(torch.randn(T, D), torch.zeros(T, dtype=torch.int64), torch.randn(E, F, D))
    assert counter.get_total_flops() == 2 * T * D * F
