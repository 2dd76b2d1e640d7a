import gc
import itertools
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from sparsegate.layers import PRESETS, LinearRouter, MoE, Routes, Routing, Tape, Tokens, record_routes, replay_routes
from tests.layers.builders import balanced, batch, small, step


def scramble(moe):
    for weight in moe.router.parameters():
        weight.data.normal_()


@pytest.mark.parametrize("name", PRESETS)
def test_replay_repeats_a_training_pass_and_outlives_a_change_of_router(name):
    moe, (x, ids) = small(name, bias_rate=0.0), batch()
    mask = torch.rand(ids.shape) < 0.8
    torch.manual_seed(1)
    with record_routes(moe) as routes:
        expected = step(moe, x, mask, ids)
    with replay_routes(moe, routes):
        torch.manual_seed(1)
        assert_close(step(moe, x, mask, ids)[:2], expected[:2])
        scramble(moe)
        assert torch.equal(moe.route(x, mask, ids + 1).expert_ids, routes.layers[0].expert_ids.flatten(0, 1))
    assert not torch.equal(moe.route(x, mask, ids + 1).expert_ids, routes.layers[0].expert_ids.flatten(0, 1))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("backward_inside", [True, False])
def test_padded_routes_replay_packed_and_checkpointed(reentrant, backward_inside):
    moe, (x, ids) = small("mixtral", num_experts=300), batch()
    moe.router.weight.data[299] = 2.0
    mask = torch.rand(ids.shape) < 0.6
    with record_routes(moe) as routes, torch.no_grad():
        moe.eval()(x, mask)
    recorded = routes.layers[0].expert_ids
    assert (recorded[mask] == 299).any()
    assert (recorded[~mask] == 300).all()

    scramble(moe.train())
    with replay_routes(moe, routes):
        expected = step(moe, x, mask)[1]
    moe.zero_grad()
    balancer, optimizer = balanced(moe)
    with replay_routes(moe, routes):
        loss = balancer.attach(checkpoint(moe, x[mask], use_reentrant=reentrant).square().sum())
        if backward_inside:
            loss.backward()
    if not backward_inside:
        loss.backward()
    optimizer.step()
    assert balancer.metrics()[0]["load"] == recorded[mask].flatten().bincount(minlength=300).tolist()
    assert moe.router.weight.grad.any()
    assert_close({name: weight.grad for name, weight in moe.named_parameters()}, expected, rtol=1e-4, atol=1e-4)


def checkpointed(function, *kinds):
    """The function inside a checkpoint for each of `kinds`, innermost first. True is the reentrant kind."""
    for reentrant in kinds:
        function = partial(checkpoint, function, use_reentrant=reentrant)
    return function


def random_routes(layers, length):
    return Routes.from_ids(torch.rand(1, length, 16).topk(2).indices for _ in range(layers))


@pytest.mark.parametrize("kinds", [(True,), (False,), *itertools.product((True, False), repeat=2)])
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_checkpointed_passes_keep_their_own_routes_in_any_order(kinds, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(*(small("mixtral", balance_loss=0.0) for _ in range(2)))
    x = batch(1, 6)[0]  # one input for all, so that only the pass tells its routes
    passes = [random_routes(2, 6), None, random_routes(2, 6), random_routes(2, 6), None]
    events = (torch.randperm(2 * len(passes)) // 2).tolist()  # each pass's forward, and then its backward

    def gradients(kinds):
        inner = [checkpointed(lambda x, moe=moe: (x + moe(x.tanh())).sin(), *kinds[:1]) for moe in model]
        run = checkpointed(lambda x: inner[1](inner[0](x)), *kinds[1:])
        losses, found = {}, []
        for index in events:
            is_forward = index not in losses
            routes = passes[index if is_forward else index - 1]  # a backward pass may run in another's block
            with replay_routes(model, routes) if routes else nullcontext():
                if is_forward:
                    losses[index] = run(x).square().sum()
                else:
                    model.zero_grad()
                    losses[index].backward()
                    found.append([weight.grad for weight in model.parameters()])
        return found

    assert_close(gradients(kinds), gradients(()))


@pytest.mark.parametrize("reentrant", [True, False])
def test_replay_blocks_may_lie_inside_a_checkpoint_and_outside_another(reentrant):
    moe, x, routes = small("mixtral", balance_loss=0.0), batch(1, 6)[0], [random_routes(1, 6) for _ in range(3)]

    def twice(x):
        for each in routes[:2]:
            with replay_routes(moe, each):
                x = moe(x)
        return x

    def gradient(*kinds):
        moe.zero_grad()
        with replay_routes(moe, routes[2]):
            y = checkpointed(moe, *kinds)(x)
        loss = checkpointed(twice, *kinds)(y).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return moe.experts.up.grad

    assert_close(gradient(reentrant), gradient())


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("ending", ["backward", "dropped", "no_grad"])
def test_replayed_routes_are_let_go_with_their_pass(reentrant, ending):
    moe, routes = small("mixtral", balance_loss=0.0), random_routes(1, 6)
    track = weakref.ref(routes.layers[0])
    with replay_routes(moe, routes), torch.set_grad_enabled(ending != "no_grad"):
        y = checkpoint(moe, batch(1, 6)[0], use_reentrant=reentrant)
    if ending == "backward":
        y.sum().backward()
    del y, routes
    gc.collect(1)
    assert track() is None
    assert not moe.tape.running


def test_cached_decoding_records_the_routes_of_the_full_pass():
    model, x = nn.Sequential(small("mixtral"), small("olmoe")).eval(), batch(3, 6)[0]
    with record_routes(model) as routes:
        for part in x.split([4, 1, 1], 1):
            model(part)
    with record_routes(model) as whole:
        y = model(x)
    assert_close([track.expert_ids for track in routes.layers], [track.expert_ids for track in whole.layers])
    with replay_routes(model, routes[1:, :-1]):
        assert_close(model(x[1:, :-1]), y[1:, :-1])


def test_a_recomputed_pass_is_not_recorded_twice():
    moe, x = small("mixtral"), batch()[0]
    with record_routes(moe) as routes:
        step(moe, x, forward=lambda x: checkpoint(moe, x, use_reentrant=True))
    assert routes.layers[0].expert_ids.shape == (2, 20, 2)


def test_a_recomputed_pass_keeps_the_replayed_experts_though_tied_logits_move():
    moe, x = small("switch"), batch()[0]
    moe.router.weight.data.zero_()
    with record_routes(moe) as routes:
        moe(x)
    seen = []
    moe.router.register_forward_pre_hook(lambda *_: scramble(moe))
    moe.experts.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1].int()))
    with replay_routes(moe, routes):
        step(moe, x, forward=lambda x: checkpoint(moe, x, use_reentrant=True))
    assert_close(seen, [routes.layers[0].expert_ids[:, :, 0].view(-1, 1)] * 2)


def test_a_foreign_router_records_and_replays_through_a_tape():
    tape, ids = Tape(num_experts=4, choices=1), torch.tensor([[3], [2], [1]])
    with record_routes(nn.Module(), tapes=[tape]) as routes:
        tape.write(Routing(ids, torch.ones(3, 1)), Tokens.of((1, 3), torch.tensor([[1, 1, 0]])))
    assert not tape.running
    with replay_routes(nn.Module(), routes, tapes=[tape]):
        replayed = tape.read(Tokens.of((1, 3), torch.tensor([[0, 1, 1]])), ids.device)
    assert (replayed.picks.tolist(), replayed.expert_ids.tolist()) == ([[0], [3], [2]], [[4], [3], [2]])


@pytest.mark.compiles
def test_a_compiled_layer_replays_and_then_stops():
    torch.compiler.reset()
    moe, x = small("mixtral").eval(), batch()[0]
    compiled = torch.compile(moe, backend="eager")
    free = compiled(x)
    with replay_routes(moe, Routes.from_ids([torch.tensor([3, 5]).expand(2, 20, 2)])):
        forced = compiled(x)
        assert_close(forced, moe(x))
    assert not torch.allclose(forced, free)
    assert_close(compiled(x), free)


def test_routes_that_do_not_fit_are_refused():
    moe, x = small("mixtral").eval(), batch()[0]
    ids = torch.tensor([3, 5]).expand(2, 20, 2)
    for routes, message in [
        (Routes.from_ids([ids[:1]]), "40 real tokens, but the routes are for 20"),
        (Routes.from_ids([ids, ids]), "for 2 layers"),
        (Routes.from_ids([ids + 20]), "name expert 23"),
        (Routes.from_ids([ids + 11]), "name expert 16"),
        (Routes.from_ids([ids[..., :1]]), "1 choices per token"),
    ]:
        with pytest.raises(ValueError, match=message), replay_routes(moe, routes):
            moe(x)
    with pytest.raises(ValueError, match="integer"):
        Routes.from_ids([ids.float()])


def test_a_recording_is_of_one_batch():
    moe, x = small("mixtral").eval(), batch()[0]
    with pytest.raises(RuntimeError, match="never ran"), record_routes(moe):
        pass
    with record_routes(moe):
        moe(x)
        with pytest.raises(ValueError, match="start another for a new batch"):
            moe(x[:1])
        with pytest.raises(RuntimeError, match="already recording"), record_routes(moe):
            pass


def test_a_custom_router_that_picks_no_expert_is_replayed():
    class Choosy(LinearRouter):
        def forward(self, x, tokens, picks=None):
            if picks is None:
                best = self.logits(x).topk(2)
                picks = best.indices.where(best.values > 0, 4)
            return Routing(picks, torch.ones(picks.shape))

    moe, x = MoE(8, 4, 4, 2, router=Choosy).eval(), torch.randn(2, 20, 8)
    with record_routes(moe) as routes:
        expected = moe(x)
    assert (moe.route(x).expert_ids == 4).any()
    scramble(moe)
    with replay_routes(moe, routes):
        assert torch.equal(moe(x), expected)
