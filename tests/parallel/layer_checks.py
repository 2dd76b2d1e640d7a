"""What every rank checks of `shard`: at 2 ranks, and at 2 x 2. Each computes the one-process result for itself."""

import copy
from functools import cache, partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from sparsegate import Balancer, MoE
from sparsegate.functional.row_parts import RowParts
from sparsegate.layers import PRESETS
from sparsegate.models import Decoder
from sparsegate.parallel import clip_grad_norm_, materialize, shard
from sparsegate.training import Batch, Settings, TrainStep
from tests.layers.builders import WIDTH, batch, small, transparent
from tests.parallel.ranks import FSDP

RANK, SIZE = dist.get_rank(), dist.get_world_size()
DECODER = {"d_model": 16, "num_layers": 2, "num_heads": 2, "d_ff": 36, "preset": "deepseek-v3"}
MOE = {"num_experts": 8, "top_k": 2, "balance_loss": 0.1, "z_loss": 0.01, "bias_rate": 0.01, "init_std": 0.2}


@cache
def mesh():
    shape, names = ((2,), None) if SIZE == 2 else ((SIZE // 2, 2), ("data", "expert"))
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


@cache
def alone():
    return dist.new_subgroups(1)[0]


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def assert_same(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        error = (whole(actual[name]).double() - tensor).norm()
        assert error <= tolerance * tensor.double().norm(), f"{name} is off by {error} of {tensor.double().norm()}"


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


class Net(nn.Module):
    def __init__(self, moe, recompute=None):
        super().__init__()
        self.before, self.layers, self.recompute = nn.Linear(WIDTH, WIDTH), nn.ModuleList([moe]), recompute

    def forward(self, x, ids, mask):
        if self.recompute is None:
            return self.layers[0](self.before(x), mask, ids).mul_(2)
        return checkpoint(self.layers[0], self.before(x), mask, ids, use_reentrant=self.recompute) * 2


def sgd_step(model, parts, ranks, group=None, scale=1.0):
    """One step on the parts of `ranks`, each with its own noise. Gives this rank's output and input gradient too."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01 / scale)
    balancer, results = Balancer(model, optimizer, group=group), {}
    for rank in ranks:
        torch.manual_seed(rank)
        x = parts[rank][0].detach().requires_grad_()
        y = model(x, *parts[rank][1:])
        (balancer.attach(y.float().square().sum() / 100) * scale / len(ranks)).backward()
        if rank == RANK:
            results = {"y": y.detach(), "x.grad": x.grad * len(ranks)}
    results |= {f"{name}.grad": grad.clone() for name, grad in gradients(model).items()}
    optimizer.step()
    return results | model.state_dict() | {"load": torch.tensor(balancer.metrics()[0]["load"])}


def compare_with_one_process(model, parts, tolerance=1e-5, scale=1.0, **options):
    expected = sgd_step(copy.deepcopy(model), parts, range(SIZE), alone(), scale)
    shard(model, mesh(), **options)
    assert_same(sgd_step(model, parts, [RANK], scale=scale), expected, tolerance)


def uneven_parts():
    parts = [(*batch(2, 5 + rank), None) for rank in range(SIZE)]
    return [(*parts[0][:2], torch.rand(2, 5) < 0.7), *parts[1:]]


def every_preset_takes_a_ranks_pass_as_one_process_takes_a_micro_batch(_):
    for number, name in enumerate(PRESETS):
        torch.manual_seed(0)
        compare_with_one_process(Net(small(name, backend="auto")), uneven_parts(), fsdp=FSDP and number % 2 == 0)


def options_of_the_layer_and_of_the_loop_change_nothing(_):
    for settings, recompute, options in [
        ({"balance_loss": 0.0}, None, {}),
        ({"shared_experts": 1, "shared_gate": True, "backend": "auto"}, None, {"fsdp": FSDP}),
        ({"shared_experts": 1, "bias_rate": 0.1}, True, {"scale": 1024.0}),
        ({"shared_experts": 1, "bias_rate": 0.1}, False, {"fsdp": FSDP}),
        ({"activation": "linear"}, False, {}),
    ]:
        torch.manual_seed(0)
        compare_with_one_process(Net(small("mixtral", **settings), recompute), uneven_parts(), **options)

    torch.manual_seed(0)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        compare_with_one_process(Net(small("mixtral", backend="auto")), uneven_parts(), tolerance=0.02)

    torch.manual_seed(0)
    moe, x = small("jacobs"), batch()[0] + RANK
    expected = moe.expert_outputs(x)
    shard(moe, mesh())
    assert_close(moe.expert_outputs(x), expected)


def a_rank_with_no_tokens_or_no_work_holds_nobody_up(_):
    for name in ("deepseek-v3", "expert-choice", "hash"):
        torch.manual_seed(0)
        parts = [(*batch(2 * (rank == 1), 6), None) for rank in range(SIZE)]
        compare_with_one_process(Net(small(name, backend="auto")), parts, fsdp=FSDP and name == "hash")

    # All tokens choose expert 3, and only one rank's input wants a gradient.
    moe = transparent(4, backend="auto", balance_loss=0.0)
    moe.router.requires_grad_(False)
    shard(moe, mesh())
    x = torch.eye(4)[[3] * 5 * (RANK == 0)].requires_grad_(RANK == 0)
    moe(x).sum().backward()
    assert [bool(each.any()) for each in whole(moe.experts.up.grad)] == [False, False, False, True]
    assert RANK or x.grad.any()


def a_token_travels_once_to_each_rank_and_is_counted(_):
    moe = transparent(8, top_k=4, balance_loss=0.0)
    sharding = shard(moe, mesh())
    # Experts 0 to 3 are on the even rank. Three tokens choose all of them, and two choose two on each rank.
    x = torch.tensor([[1.0, 1, 1, 1, 0, 0, 0, 0]] * 3 + [[1.0, 1, 0, 0, 1, 1, 0, 0]] * 2, requires_grad=True)
    moe(x).sum().backward()
    own, served, load = (5, 2, 8) if RANK % 2 else (2, 5, 32)
    row, choices = 8 * 4, 4 * 4
    traffic = sharding.take_traffic()
    assert traffic.load == load
    assert traffic.bytes_sent == own * (2 * row + 2 * choices) + served * (2 * row + choices)
    assert sharding.take_traffic().bytes_sent == 0


def biases_move_by_the_counts_of_all_ranks(_):
    moe = transparent(4, bias_rate=0.001)
    shard(moe, mesh())
    counts = [[257, 6, 0, 200], [0, 250, 255, 56], [0] * 4, [0] * 4][RANK]
    balancer = Balancer(moe, optimizer := torch.optim.SGD(moe.parameters(), lr=0))
    balancer.attach(moe(torch.eye(4).repeat_interleave(torch.tensor(counts), 0)).sum()).backward()
    optimizer.step()
    assert_close(moe.router.bias, torch.tensor([-0.001, 0, 0.001, 0]))


def the_norm_is_global_and_so_is_an_inf(_):
    for fsdp in (False, FSDP):
        moe = transparent(4)
        shard(moe, mesh(), fsdp=fsdp)
        for weight in moe.parameters():
            weight.grad = torch.zeros_like(weight)
        router, experts = moe.router.weight.grad, moe.experts.up.grad.to_local()
        if RANK == 0 or not fsdp:
            (router.to_local() if fsdp else router)[0, 0] = 3
        experts[0, 0, 0] = 12 if RANK % 2 else 4
        assert clip_grad_norm_(moe.parameters(), 6.5).item() == pytest.approx(13)
        assert experts[0, 0, 0].item() == pytest.approx(6 if RANK % 2 else 2)

    step = TrainStep(sharded_decoder())
    before = {name: whole(weight).clone() for name, weight in step.model.state_dict().items()}
    if RANK == 1:
        step.model.blocks[0].feed_forward.experts.down.register_hook(lambda grad: grad * float("inf"))
    with pytest.raises(FloatingPointError):
        step([Batch(*torch.randint(50, (2, 2, 8)))], 1e-3)
    assert_same(step.model.state_dict(), before, 0)


def decoder_config(**moe):
    return Settings.of(DECODER | {"moe": MOE | moe}).decoder_config(50, 16)


def sharded_decoder(config=None, **options):
    with torch.device("meta"):
        model = Decoder(config or decoder_config())
    torch.manual_seed(0)
    shard(model, mesh(), **options)
    return model


def one_seed_gives_one_model_at_every_layout(_):
    for config in (decoder_config(), decoder_config(init_cutoff=2.0)):
        torch.manual_seed(0)
        expected = Decoder(config).state_dict()
        assert len(expected["blocks.0.feed_forward.experts.up"].flatten(1).unique(dim=0)) == 8
        for fsdp in (False, FSDP):
            assert_same(sharded_decoder(config, fsdp=fsdp).state_dict(), expected, 0)
        with torch.device("meta"):
            model = Decoder(config)
        torch.manual_seed(0)
        materialize(model)
        assert_same(model.state_dict(), expected, 0)

    torch.manual_seed(RANK)  # as when the ranks were never seeded
    model = Decoder(config)
    shard(model, mesh())
    copies = [None] * SIZE
    dist.all_gather_object(copies, {name: whole(weight) for name, weight in model.state_dict().items()})
    assert_same(copies[-1], copies[0], 0)


def no_rank_ever_holds_all_the_experts_of_a_layer(_):
    with torch.device("meta"):
        moe = MoE(64, 64, 16, 2)
    with torch.profiler.profile(profile_memory=True) as profile:
        shard(moe, mesh())
    assert max(event.cpu_memory_usage for event in profile.events()) == moe.experts.up.nbytes // 2

    step = TrainStep(sharded_decoder())
    step([Batch(*torch.randint(50, (2, 2, 8)))], 1e-3)
    up = step.model.blocks[0].feed_forward.experts.up
    for tensor in (up, step.optimizer.state[up]["exp_avg"], step.optimizer.state[up]["exp_avg_sq"]):
        assert tensor.to_local().untyped_storage().nbytes() == up.nbytes // 2


def twenty_steps_equal_those_of_one_process_on_the_whole_batch(_):
    def curve(step, rows):
        first, outcomes = {}, []
        step.optimizer.register_step_pre_hook(lambda *_: None if first else first.update(raw_gradients(step.model)))
        for ids in text:
            outcomes.append(step([Batch(each[:, :-1], each[:, 1:]) for each in rows(ids)], 3e-3))
            if len(outcomes) == 1:
                first |= {name: bias.clone() for name, bias in step.model.named_buffers()}
        return first, torch.tensor(outcomes)

    def raw_gradients(model):
        return {name: whole(grad).clone() for name, grad in gradients(model).items()}

    text = torch.randint(7, (20, 8, 13), generator=torch.Generator().manual_seed(1)).cumsum(-1) % 50

    @cache
    def in_one_process(config):
        torch.manual_seed(0)
        single = TrainStep(Decoder(config), clip_norm=0.5, balance=partial(Balancer, group=alone()))
        return curve(single, lambda ids: [ids])

    cases = [("sequence", False, 2), ("sequence", FSDP, 1), ("global-batch", False, 1)]
    for scope, fsdp, passes in cases if SIZE == 2 else [("sequence", False, 1)]:
        config = decoder_config(balance_scope=scope)
        expected_first, expected = in_one_process(config)
        spread = TrainStep(sharded_decoder(config, fsdp=fsdp), clip_norm=0.5)
        first, outcomes = curve(spread, lambda ids, passes=passes: ids.chunk(SIZE)[RANK].chunk(passes))
        assert_same(first, expected_first)
        assert expected[0, 1] > 0.5  # so that clipping acts
        assert_close(outcomes[0], expected[0], rtol=1e-5, atol=0)
        assert_close(outcomes[:, 0], expected[:, 0], rtol=0.005, atol=0)


def a_sharded_decoder_generates_but_does_not_save_alone(folder):
    torch.manual_seed(0)
    prompt = torch.tensor([[1 + RANK, 5]])
    expected = Decoder(decoder_config()).eval().generate(prompt, 6)
    for fsdp in (False, FSDP):
        model = sharded_decoder(fsdp=fsdp).eval()
        assert torch.equal(model.generate(prompt, 6), expected)
    with pytest.raises(ValueError, match="save_model"):
        model.save(folder / "never")


def a_model_that_cannot_be_sharded_is_refused_untouched(_):
    class Undrawable(nn.Module):
        def __init__(self):
            super().__init__()
            self.moe, self.scale = transparent(4), nn.Parameter(torch.empty(3, device="meta"))

    in_parts = transparent(4)
    RowParts.replace(in_parts.experts, "up", map(nn.Parameter, in_parts.experts.up.detach().chunk(2, 1)))
    for model, message in [
        (in_parts, "held as a GGUF file has them"),
        (nn.Sequential(transparent(4), transparent(3)), "num_experts=3 does not divide over 2"),
        (nn.Linear(2, 2), "holds no sparsegate.MoE"),
        (Undrawable(), "Undrawable has tensors on the meta device"),
    ]:
        with pytest.raises(ValueError, match=message):
            shard(model, mesh())
        assert not any(isinstance(weight, DTensor) for weight in model.parameters())
    with pytest.raises(ValueError, match="sharded already"):
        shard(sharded_decoder(), mesh())
    with patch("sparsegate.parallel.sharding.has_fsdp", lambda: False), pytest.raises(ValueError, match="leave fsdp"):
        shard(transparent(4), mesh(), fsdp=True)


def everything(folder):
    every_preset_takes_a_ranks_pass_as_one_process_takes_a_micro_batch(folder)
    options_of_the_layer_and_of_the_loop_change_nothing(folder)
    a_token_travels_once_to_each_rank_and_is_counted(folder)
    no_rank_ever_holds_all_the_experts_of_a_layer(folder)
    a_sharded_decoder_generates_but_does_not_save_alone(folder)
    a_model_that_cannot_be_sharded_is_refused_untouched(folder)
    what_depends_on_the_layout(folder)


def what_depends_on_the_layout(folder):
    a_rank_with_no_tokens_or_no_work_holds_nobody_up(folder)
    biases_move_by_the_counts_of_all_ranks(folder)
    the_norm_is_global_and_so_is_an_inf(folder)
    one_seed_gives_one_model_at_every_layout(folder)
    twenty_steps_equal_those_of_one_process_on_the_whole_batch(folder)
