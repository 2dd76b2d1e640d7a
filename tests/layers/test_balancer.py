import copy
import gc
import json
import math
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from sparsegate import functional
from sparsegate.layers import Balancer, Balancing, Ledger, LinearRouter, MoE, Routing, Tokens
from tests.layers.builders import balanced, batch, small, step, transparent

LEFT, RIGHT = torch.tensor([[0.9, 0.1]] * 4).log(), torch.tensor([[0.1, 0.9]] * 4).log()


def test_the_balance_loss_trains_the_router_when_the_task_does_not():
    moe, x = transparent(2), torch.tensor([[0.75, 0.25]]).log().requires_grad_()
    balanced(moe)[0].attach(moe(x).sum() * 0).backward()
    assert_close(x.grad, torch.tensor([[0.00375, -0.00375]]))


def test_attach_keeps_the_value_of_the_loss():
    moe = transparent(2)
    loss = moe(LEFT).sum()
    assert balanced(moe)[0].attach(loss) == loss


def test_layers_that_collapse_onto_different_experts_each_report_it():
    layers = nn.ModuleList([transparent(2), transparent(2)])
    metrics = step(layers, forward=lambda: layers[0](LEFT) + layers[1](RIGHT))[2]
    assert [layer["balance_loss"] for layer in metrics] == pytest.approx([1.8, 1.8])


def test_metrics_describe_the_last_step_in_plain_numbers():
    moe = transparent(4, capacity_factor=1.0, z_loss=0.001)
    assert balanced(moe)[0].metrics() == []
    x = torch.eye(4)[[0, 0, 0, 0, 0, 0, 1, 1]] * 2
    step(moe, -x)
    (metrics,) = json.loads(json.dumps(step(moe, x)[2]))
    high, low = math.exp(2) / (math.exp(2) + 3), 1 / (math.exp(2) + 3)
    assert metrics.pop("load") == [6, 2, 0, 0]
    assert metrics == pytest.approx(
        {
            "tokens": 8,
            "max_vio": 2.0,
            "dropped": 0.5,
            "unrouted": 0.5,
            "entropy": -0.75 * math.log(0.75) - 0.25 * math.log(0.25),
            "dead_experts": 2,
            "logit_rms": 1.0,
            "balance_loss": 4 * (0.75 * (0.75 * high + 0.25 * low) + 0.25 * (0.25 * high + 0.75 * low)),
            "z_loss": math.log(math.exp(2) + 3) ** 2,
        }
    )


@pytest.mark.parametrize("scope", ["sequence", "micro-batch", "global-batch"])
@pytest.mark.parametrize("loss_scale", [1.0, 1024.0])
def test_accumulation_and_loss_scaling_leave_the_gradient_as_in_one_batch(scope, loss_scale):
    moe, (x, _) = small("olmoe", balance_scope=scope, balance_loss=1.0), batch(1)
    balancer, optimizer = balanced(moe)
    balancer.attach(moe(x.expand(4, -1, -1)).mean()).backward()
    expected = moe.router.weight.grad
    optimizer.step()
    optimizer.zero_grad()
    for _ in range(4):
        (balancer.attach(moe(x).mean()) / 4 * loss_scale).backward()
    optimizer.step()
    assert_close(moe.router.weight.grad / loss_scale, expected)
    assert balancer.metrics()[0]["tokens"] == 80


@pytest.mark.parametrize("reentrant", [None, True, False])
@pytest.mark.parametrize(("scope", "expected"), [("micro-batch", 1.8), ("global-batch", 1.4)])
def test_the_global_scope_uses_the_steps_running_counts(scope, expected, reentrant):
    moe = transparent(2, balance_scope=scope)
    balancer, optimizer = balanced(moe)
    for _ in range(2):  # the second step must start from nothing
        for x in (LEFT, RIGHT):
            x = x.clone().requires_grad_()
            y = moe(x) if reentrant is None else checkpoint(moe, x, use_reentrant=reentrant)
            balancer.attach(y.sum() * 0).backward()
        optimizer.step()
        assert balancer.metrics()[0]["balance_loss"] == pytest.approx(expected)
        # Under running counts, the second micro-batch evens out the first and needs no push.
        assert (x.grad.abs().max() < 1e-9) == (scope == "global-batch")


def test_the_sequence_scope_balances_each_sequence():
    x = torch.stack([LEFT, RIGHT])
    assert step(transparent(2, balance_scope="sequence"), x)[2][0]["balance_loss"] == pytest.approx(1.8)
    assert step(transparent(2), x)[2][0]["balance_loss"] == pytest.approx(1.0)


def test_the_bias_moves_once_a_step_against_the_whole_steps_load():
    moe = transparent(3, bias_rate=0.001)
    balancer, optimizer = balanced(moe)
    for expert, count in enumerate([257, 256, 255]):
        balancer.attach(moe(torch.eye(3)[[expert] * count]).sum()).backward()
        moe.eval()(torch.eye(3)[[2] * 9]).sum().backward()
        with torch.no_grad():
            moe.train()(torch.eye(3)[[2] * 9])
    state = moe.state_dict()
    assert not state["router.bias"].any()
    optimizer.step()
    assert_close(state["router.bias"], torch.tensor([-0.001, 0, 0.001]))


def test_the_bias_alone_balances_a_skewed_router():
    moe = small("deepseek-v3", top_k=2, balance_loss=0.0, bias_rate=0.01)
    x = batch(4, 64)[0]
    violations = [step(moe, x)[2][0]["max_vio"] for _ in range(60)]
    assert violations[0] > 1.5
    assert violations[-1] < 0.5


@pytest.mark.parametrize("name", ["deepseek-v3", "hash"])
def test_load_is_counted_when_the_routing_weights_need_no_gradient(name):
    moe, (x, ids) = small(name), batch()
    moe.router.requires_grad_(False)
    assert sum(step(moe, x.detach(), None, ids)[2][0]["load"]) == 40 * moe.config.top_k


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_step_that_amp_skips_leaves_no_counts(fused, set_to_none):
    moe, scaler = transparent(2, bias_rate=0.1), torch.amp.GradScaler("cpu")
    balancer, optimizer = balanced(moe, fused=fused)
    for x, factor in ((LEFT.repeat(3, 1), math.inf), (RIGHT, 1.0)):
        assert not moe.router.bias.any()
        optimizer.zero_grad(set_to_none=set_to_none)
        scaler.scale(balancer.attach(moe(x).sum() * factor)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert balancer.metrics()[0]["load"] == [0, 4]
    assert_close(moe.router.bias, torch.tensor([0.1, -0.1]))


def test_an_optimiser_that_runs_backward_in_a_closure_is_followed():
    moe = transparent(2)
    balancer, optimizer = balanced(moe)
    optimizer.step(lambda: balancer.attach(moe(LEFT).sum()).backward())
    assert balancer.metrics()[0]["load"] == [4, 0]


@pytest.mark.parametrize("name", ["mixtral", "shazeer", "expert-choice"])
def test_training_without_a_balancer_or_without_attach_names_the_fix(name):
    moe, (x, _) = small(name), batch()
    with pytest.raises(RuntimeError, match=r"sparsegate.Balancer\(model, optimizer\)"):
        moe(x).sum().backward()
    balancer, _ = balanced(moe)
    balancer.attach(moe(x).sum()).backward()
    with pytest.raises(RuntimeError, match=r"attach\(loss\).backward\(\) instead"):
        moe(x).sum().backward()


def test_a_layer_without_balancing_or_in_eval_mode_needs_no_balancer():
    for moe in (transparent(2, balance_loss=0.0), transparent(2).eval()):
        moe(LEFT).sum().backward()
        assert moe.router.weight.grad.any()


@pytest.mark.parametrize("name", ["deepseek-v3", "olmoe", "shazeer"])
def test_training_through_route_is_balanced_as_the_layer_is(name):
    moe, (x, _) = small(name, shared_experts=0, activation="swiglu"), batch()
    twin = copy.deepcopy(moe)

    def by_hand(x):
        moe.route(x)  # only looked at
        ids, weights, *_ = moe.route(x)
        return functional.experts(x.flatten(0, 1), ids, weights, moe.experts.up, moe.experts.down).view_as(x)

    with torch.random.fork_rng():
        actual = step(moe, x, forward=by_hand)
    twin.route(x)
    assert_close(actual, step(twin, x), rtol=1e-4, atol=1e-4)
    assert_close(moe.state_dict(), twin.state_dict())
    with pytest.raises(RuntimeError, match="not attached"):
        by_hand(x).sum().backward()


def test_training_through_the_logits_of_route_alone_is_refused():
    moe = transparent(2)
    with pytest.raises(RuntimeError, match=r"route\(\) alone"):
        step(moe, LEFT, forward=lambda x: moe.route(x).logits)
    assert step(moe, LEFT, forward=lambda x: moe(x) + moe.route(x).logits)[2][0]["tokens"] == 4
    unbalanced = transparent(2, balance_loss=0.0)
    unbalanced.route(LEFT).logits.sum().backward()
    assert unbalanced.router.weight.grad.any()


@pytest.mark.parametrize("width", [3, 6])
@pytest.mark.parametrize("field", ["logits", "probs", "smooth_load", "observed"])
def test_a_routing_with_columns_that_are_not_the_experts_is_refused(field, width):
    class Odd(LinearRouter):
        def forward(self, x, tokens, picks=None):
            logits = self.logits(x)
            odd = torch.ones(len(x), width) if field in ("logits", "probs") else torch.ones(width)
            return Routing(*reversed(logits.topk(1)), logits)._replace(**{field: odd})

    with pytest.raises(ValueError, match=f"Routing.{field} has shape .* each of the 4 experts"):
        MoE(8, 4, 4, 1, router=Odd)(torch.randn(5, 8))


def test_a_replica_of_data_parallel_is_refused_in_training():
    moe = transparent(2)
    balanced(moe)
    replica = moe._replicate_for_data_parallel()
    with pytest.raises(RuntimeError, match="DataParallel"):
        replica(LEFT)
    assert_close(replica.eval()(LEFT), moe(LEFT))


def test_misuse_is_refused():
    with pytest.raises(ValueError, match=r"Linear holds no sparsegate\.MoE"):
        balanced(nn.Linear(2, 2))
    moe = transparent(2)
    with pytest.raises(ValueError, match="attach one number"):
        balanced(moe)[0].attach(moe(LEFT))


def test_a_later_balancer_replaces_an_earlier_one():
    moe = transparent(2, bias_rate=0.1)
    first, optimizer = balanced(moe)
    second = Balancer(moe, optimizer)
    second.attach(moe(LEFT).sum()).backward()
    optimizer.step()
    assert second.metrics()[0]["load"] == [4, 0]
    assert_close(moe.router.bias, torch.tensor([-0.1, 0.1]))
    second.close()
    for balancer in (first, second):
        with pytest.raises(RuntimeError, match="closed, or replaced"):
            balancer.attach(moe(LEFT).sum())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda moe: pickle.loads(pickle.dumps(moe))])
def test_a_copy_of_a_layer_keeps_its_own_accounts(duplicate):
    moe = transparent(2)
    balancer, optimizer = balanced(moe)
    balancer.attach(moe(LEFT).sum()).backward()
    assert step(duplicate(moe), RIGHT)[2][0]["load"] == [0, 4]
    optimizer.step()
    assert balancer.metrics()[0]["load"] == [4, 0]


def test_no_tensors_pile_up_when_metrics_are_never_read():
    moe = transparent(2)
    balancer, optimizer = balanced(moe)

    def live_tensors_after(steps):
        for _ in range(steps):
            moe(LEFT)
            balancer.attach(moe(LEFT).sum()).backward()
            optimizer.step()
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    assert live_tensors_after(3) >= live_tensors_after(100)  # what earlier tests left may be freed in between


def test_a_foreign_router_gets_the_same_loss_and_bias_updates():
    class Adapter:
        def __init__(self):
            self.ledger = Ledger(2, Balancing(balance_loss=0.01, bias_rate=0.5))
            self.bias = torch.zeros(2)

        def settle(self, totals):
            totals.move_bias(self.bias, self.ledger.settings.bias_rate)

    logits = nn.Parameter(torch.tensor([[0.75, 0.25], [0.1, 0.9]]).log())
    adapter, optimizer = Adapter(), torch.optim.SGD([logits], lr=0.0)
    balancer = Balancer(nn.Module(), optimizer, layers=[adapter])
    weights, ids = logits.softmax(-1).bfloat16().topk(1)
    weights = adapter.ledger.track(Routing(ids.int(), weights, logits), Tokens.of((1, 2), torch.tensor([[1, 0]])))
    balancer.attach(weights.sum() * 0).backward()
    optimizer.step()
    assert_close(logits.grad, torch.tensor([[0.00375, -0.00375], [0, 0]]))
    assert_close(adapter.bias, torch.tensor([-0.5, 0.5]))
    assert balancer.metrics()[0]["load"] == [1, 0]


@pytest.mark.compiles
def test_compiled_layers_share_one_graph_and_keep_their_own_counts():
    torch.compiler.reset()
    layers = nn.ModuleList(MoE(4, 3, 4, 2, balance_scope="global-batch", backend="torch") for _ in range(3))
    twins = copy.deepcopy(layers)
    call = torch.compile(lambda moe, x: moe(x), fullgraph=True, backend="aot_eager", dynamic=True)
    call(layers[0], torch.randn(2, 7, 4))
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in range(3, 23):
            x = torch.randn(2, length, 4)
            actual = step(layers, x, forward=lambda x: sum(call(moe, x) for moe in layers))
            assert_close(actual, step(twins, x, forward=lambda x: sum(moe(x) for moe in twins)))


def test_two_attached_losses_in_one_backward_need_one_factor():
    moe, x = MoE(8, 4, 4, 2), torch.randn(2, 5, 8)
    balancer = Balancer(moe, torch.optim.SGD(moe.parameters()))

    def router_gradient(combine):
        moe.zero_grad()
        combine(moe(x[0]).sum() * 0, moe(x[1]).sum() * 0).backward()
        return moe.router.weight.grad

    with pytest.raises(RuntimeError, match="Attach their sum"):
        router_gradient(lambda a, b: 0.1 * balancer.attach(a) + 0.9 * balancer.attach(b))
    apart = router_gradient(lambda a, b: (balancer.attach(a) + balancer.attach(b)) / 2)
    assert apart.any()
    assert torch.equal(apart, router_gradient(lambda a, b: balancer.attach(a + b) / 2))
