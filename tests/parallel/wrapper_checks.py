"""What two ranks check of the Balancer under torch's own wrappers, DDP and FSDP2."""

import copy
from functools import partial
from pathlib import Path

import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import sparsegate as sg
from sparsegate import Balancer
from tests.layers.builders import batch, small, step, transparent
from tests.parallel.layer_checks import RANK, alone, mesh, whole


def train(model, moe, micro_batches, group=None):
    balancer = Balancer(model, optimizer := torch.optim.SGD(model.parameters(), lr=0), group=group)
    for x in micro_batches:
        (balancer.attach(model(x).square().mean()) / len(micro_batches)).backward()
    optimizer.step()
    return whole(moe.router.weight.grad), moe.router.bias, balancer.metrics()


def two_ranks_train_as_one(_):
    torch.manual_seed(0)
    x = batch(4)[0].detach()
    for scope, passes in (("sequence", 2), ("global-batch", 1)):
        original = small("deepseek-v3", balance_scope=scope, balance_loss=1.0)
        expected = train(moe := copy.deepcopy(original), moe, [x], alone())
        for wrap in (DistributedDataParallel, partial(fully_shard, mesh=mesh())):
            actual = train(wrap(moe := copy.deepcopy(original)), moe, x.chunk(2)[RANK].chunk(passes))
            assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def a_rank_may_leave_experts_idle_or_have_no_tokens(_):
    # Loads of (257, 256, 255), split so that each rank leaves an expert idle; then all on one rank.
    for counts in ([[257, 6, 0], [0, 250, 255]], [[257, 256, 255], [0, 0, 0]]):
        moe = transparent(3, bias_rate=0.001, balance_scope="global-batch")
        tokens = torch.eye(3).repeat_interleave(torch.tensor(counts[RANK]), 0)
        _, gradients, metrics = step(DistributedDataParallel(moe), tokens)
        assert all(gradient is not None for gradient in gradients.values())
        assert metrics[0]["load"] == [257, 256, 255]
        assert_close(moe.router.bias, torch.tensor([-0.001, 0, 0.001]))


def quantised_weights_survive_ddp(_):
    model = sg.load(Path(__file__).parents[1] / "training/stored_by_0_2_0/lora-int4-unfinished")
    before = model.blocks[0].feed_forward.experts.up.blocks.clone()
    wrapped, ids = DistributedDataParallel(model), torch.arange(6)[None]
    assert torch.equal(model.blocks[0].feed_forward.experts.up.blocks, before)
    assert torch.equal(wrapped(ids), model(ids))
