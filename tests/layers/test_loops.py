"""The auxiliary losses keep their weight in anyone's loop. Each loop takes one SGD step on the same 8 rows."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from sparsegate.layers import Balancer, MoE

ROWS, LENGTH, WIDTH, EXPERTS, Z_LOSS, RATE = 8, 5, 6, 4, 0.5, 0.01
DATA = torch.randn(ROWS, LENGTH, WIDTH, generator=torch.Generator().manual_seed(0)).double() + 0.5
SECOND = torch.tensor([False, True])


def fresh(**settings):
    torch.manual_seed(0)
    settings = {"balance_loss": 0.0, "z_loss": Z_LOSS, "bias_rate": RATE, "backend": "torch", **settings}
    return MoE(WIDTH, 3, EXPERTS, 2, **settings).double()


def mean_loss(moe, x):
    return moe(x).square().mean()


def normalised_loss(moe, x):
    """The same value, in a form that cannot be told from a loss that was divided for accumulation."""
    return moe(x).square().sum() / torch.tensor(x.numel())


def assert_took_the_step(moe):
    """Compare with a step of size 1 on the task loss plus a z-loss that is written out."""
    start = fresh().eval()
    logits = DATA.flatten(0, 1) @ start.router.weight.T
    (mean_loss(start, DATA) + Z_LOSS * logits.logsumexp(1).square().mean()).backward()
    for weight, before in zip(moe.parameters(), start.parameters(), strict=True):
        assert (before - weight - before.grad).norm() <= 1e-9 * before.grad.norm()
    load = logits.topk(2).indices.flatten().bincount(minlength=EXPERTS).double()
    assert_close(moe.router.bias, RATE * (load.mean() - load).sign())


def in_place_after(attach, loss, n, scale):
    loss = attach(loss)
    loss /= n
    return scale(loss)


def in_place_before(attach, loss, n, scale):
    loss /= n
    return scale(attach(loss))


RIGHT = {
    "after": lambda attach, loss, n, scale: scale(attach(loss) / n),
    "in place": in_place_after,
    "after the loss scale": lambda attach, loss, n, scale: scale(attach(loss)) / n,
    "by a tensor": lambda attach, loss, n, scale: scale(torch.tensor(1 / n) * attach(loss)),
    "in a sum": lambda attach, loss, n, scale: scale(torch.stack([attach(loss), loss * 0]).sum() / n),
    "stated": lambda attach, loss, n, scale: scale(attach(loss / n, scaled_by=1 / n)),
}
UNKNOWN = {
    "before": lambda attach, loss, n, scale: scale(attach(loss / n)),
    "in place": in_place_before,
    "by a tensor": lambda attach, loss, n, scale: scale(attach(loss * torch.tensor(1 / n)) / 1),
    "in a sum": lambda attach, loss, n, scale: scale(attach((loss / n)[None].sum() + 0)),
    "inside a sum": lambda attach, loss, n, scale: scale(attach((loss[None] / n).sum())),
    "under a mask": lambda attach, loss, n, scale: scale(attach((loss.repeat(2) / n).masked_fill(SECOND, 0).sum())),
    "out of sight": lambda attach, loss, n, scale: scale(
        attach(checkpoint(torch.div, loss, n, use_reentrant=True).mean())
    ),
}


def plain_loop(moe, way, criterion, n, scaled, lr=1.0):
    optimizer, scaler = torch.optim.SGD(moe.parameters(), lr), torch.amp.GradScaler("cpu", enabled=scaled)
    balancer = Balancer(moe, optimizer)
    for x in DATA.chunk(n):
        way(balancer.attach, criterion(moe, x), n, scaler.scale).backward()
    scaler.step(optimizer)
    return moe


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("criterion", [mean_loss, normalised_loss])
@pytest.mark.parametrize("way", RIGHT)
def test_a_plain_loop_that_accumulates_takes_the_step_of_one_batch(way, criterion, scaled):
    assert_took_the_step(plain_loop(fresh(), RIGHT[way], criterion, 4, scaled))


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("way", UNKNOWN)
def test_a_loss_that_was_divided_before_attach_stops_the_loop_before_its_step(way, scaled):
    moe = fresh()
    with pytest.raises(RuntimeError, match=r"not divided after attach.*scaled_by=1 / n"):
        plain_loop(moe, UNKNOWN[way], mean_loss, 2, scaled)
    assert_close(moe.state_dict(), fresh().state_dict())
    assert_took_the_step(plain_loop(fresh(), UNKNOWN[way], mean_loss, 1, scaled))
    plain_loop(fresh(z_loss=0.0), UNKNOWN[way], mean_loss, 2, scaled)  # no loss, so no weight to keep


@pytest.mark.parametrize("criterion", [mean_loss, normalised_loss])
@pytest.mark.parametrize(
    "average",
    [
        lambda each: sum(each) / 4,
        lambda each: 0.25 * sum(each),
        lambda each: sum(loss / 4 for loss in each),
        lambda each: torch.stack(each).mean(),
    ],
)
def test_one_loss_that_averages_several_calls_stops_unless_its_factor_is_stated(average, criterion):
    def step(parts, scaled_by):
        moe = fresh()
        balancer = Balancer(moe, optimizer := torch.optim.SGD(moe.parameters(), 1.0))
        balancer.attach(average(parts(moe)), scaled_by=scaled_by).backward()
        optimizer.step()
        return moe

    def four_calls(moe):
        return [criterion(moe, x) for x in DATA.chunk(4)]

    with pytest.raises(RuntimeError, match=r"called several times.*scaled_by=1 / n"):
        step(four_calls, None)
    assert_took_the_step(step(four_calls, 1 / 4))
    assert_took_the_step(step(lambda moe: [y.square().mean() for y in moe(DATA).chunk(4)], None))


@pytest.mark.parametrize(("criterion", "stated"), [(mean_loss, None), (normalised_loss, 1)])
def test_passes_may_add_up_where_that_is_plain_or_stated(criterion, stated):
    moe = plain_loop(fresh(), lambda attach, loss, *_: attach(loss, scaled_by=stated), criterion, 4, False, lr=1 / 4)
    assert_took_the_step(moe)


@pytest.mark.parametrize("n", [1, 2])
def test_a_loss_scale_before_attach_is_refused(n):
    with pytest.raises(ValueError, match=r"multiplied by 65536 before attach.*scaler\.scale\(balancer"):
        plain_loop(fresh(), lambda attach, loss, n, scale: attach(scale(loss)) / n, mean_loss, n, True)
    weighted = plain_loop(
        fresh(), lambda attach, loss, n, _: attach(loss * 1024) / n, lambda *call: mean_loss(*call) / 1024, n, False
    )
    assert_took_the_step(weighted)


def test_a_loss_scale_that_overflows_a_half_loss_only_skips_the_step():
    moe = plain_loop(fresh(), RIGHT["after"], lambda moe, x: normalised_loss(moe, x).half(), 4, True)
    assert_close(moe.state_dict(), fresh().state_dict())


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("n", [1, 4])
@pytest.mark.parametrize(
    "criterion",
    [lambda moe, x: moe(x).square().sum(), lambda moe, x: nn.functional.mse_loss(moe(x), 0 * x, reduction="sum")],
)
def test_a_summed_loss_is_divided_by_its_tokens_before_attach(criterion, n, scaled):
    def after(attach, loss, n, scale):
        return scale(attach(loss) / DATA.numel())

    def before(attach, loss, n, scale):
        return scale(attach(loss / DATA.numel(), scaled_by=1 / n))

    with pytest.raises(RuntimeError, match=rf"divided by 240 after attach.*scaled_by=1 / {n}"):
        plain_loop(fresh(), after, criterion, n, scaled)
    assert_took_the_step(plain_loop(fresh(), before, criterion, n, scaled))
    plain_loop(fresh(), RIGHT["after"], criterion, n, scaled)  # by the micro-batches alone, as any loss may be


@pytest.fixture
def fully_sharded():
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = nn.Sequential(fresh(), nn.Tanh())
    yield fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
    dist.destroy_process_group()


def test_fsdp_accumulates_while_it_holds_gradients_back(fully_sharded):
    balancer = Balancer(fully_sharded, torch.optim.SGD(fully_sharded.parameters()))
    fully_sharded.set_requires_gradient_sync(False)
    balancer.attach(mean_loss(fully_sharded, DATA) / 2).backward()
    with pytest.raises(RuntimeError, match="not divided after attach"):
        balancer.attach(mean_loss(fully_sharded, DATA) / 2).backward()


def test_fsdp_discards_the_counts_of_a_skipped_step(fully_sharded):
    optimizer = torch.optim.SGD(fully_sharded.parameters())
    balancer = Balancer(fully_sharded, optimizer)
    for _ in range(2):
        optimizer.zero_grad()
        balancer.attach(normalised_loss(fully_sharded, DATA)).backward()
    optimizer.step()
    assert balancer.metrics()[0]["tokens"] == ROWS * LENGTH


def test_passes_whose_gradients_are_cleared_in_between_are_no_accumulation():
    moe = fresh()
    optimizer = torch.optim.LBFGS(moe.parameters(), max_iter=3)
    balancer = Balancer(moe, optimizer)

    def closure():
        optimizer.zero_grad(set_to_none=False)
        (loss := balancer.attach(normalised_loss(moe, DATA))).backward()
        return loss.detach()

    optimizer.step(closure)
    assert balancer.metrics()[0]["tokens"] == ROWS * LENGTH


@pytest.mark.filterwarnings("ignore:backward hook")
def test_an_attached_loss_is_logged_and_stored_as_any_other():
    moe = fresh()
    loss = normalised_loss(moe, DATA)
    attached = Balancer(moe, torch.optim.SGD(moe.parameters())).attach(loss) / 1
    assert (f"{attached:.3f}", attached.item()) == (f"{loss:.3f}", loss.item())
    assert repr(attached).startswith("tensor(")
    for kept in (attached.detach(), copy.deepcopy(attached.detach()), pickle.loads(pickle.dumps(attached))):
        assert type(kept) is torch.Tensor


@pytest.mark.compiles
def test_a_compiled_step_may_attach_and_divide():
    torch.compiler.reset()
    assert_took_the_step(
        plain_loop(fresh(), torch.compile(RIGHT["after"], backend="aot_eager"), normalised_loss, 2, True)
    )


def two_optimisers(moe):
    return [torch.optim.SGD(part.parameters(), 1.0) for part in (moe.router, moe.experts)]


@pytest.mark.parametrize("given", [0, 1, slice(None)])
def test_several_optimisers_end_a_batch_once(given):
    moe = fresh()
    optimizers = two_optimisers(moe)
    balancer = Balancer(moe, optimizers[given])
    for x in DATA.chunk(2):
        (balancer.attach(normalised_loss(moe, x)) / 2).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    assert_took_the_step(moe)
    assert balancer.metrics()[0]["tokens"] == ROWS * LENGTH


def test_optimisers_that_take_turns_each_end_their_batch():
    moe = fresh()
    optimizers = two_optimisers(moe)
    balancer = Balancer(moe, optimizers)
    for rows, optimizer in enumerate(2 * optimizers, 1):
        balancer.attach(normalised_loss(moe, DATA[:rows])).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert balancer.metrics()[0]["tokens"] == rows * LENGTH


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("n", [1, 4])
def test_accelerate(n, scaled):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True, gradient_accumulation_steps=n)
    if scaled:  # it makes one itself only on an accelerator
        accelerator.scaler = torch.amp.GradScaler("cpu")
    moe = fresh()
    moe, *optimizers = accelerator.prepare(moe, *two_optimisers(moe))
    balancer = Balancer(moe, optimizers)
    for x in DATA.chunk(n):
        with accelerator.accumulate(moe):
            accelerator.backward(balancer.attach(normalised_loss(moe, x)))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert_took_the_step(moe)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(("automatic", "n"), [(True, 1), (True, 4), (False, 4)])
@pytest.mark.filterwarnings("ignore")
def test_lightning(automatic, n, scaled):
    lightning = pytest.importorskip("lightning.pytorch")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.moe, self.automatic_optimization = fresh(), automatic

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0) if automatic else two_optimisers(self.moe)

        def on_train_start(self):
            self.balancer = Balancer(self, self.optimizers())

        def training_step(self, x, index):
            loss = self.balancer.attach(normalised_loss(self.moe, x))
            self.log("loss", loss)
            if automatic:
                return loss
            self.manual_backward(loss / n)
            for optimizer in self.optimizers() if index == n - 1 else ():
                optimizer.step()
            return None

    plugins = [lightning.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))] if scaled else []
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    accumulation = n if automatic else 1
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, accumulate_grad_batches=accumulation, plugins=plugins, **quiet
    )
    trainer.fit(model := Model(), torch.utils.data.DataLoader(DATA, ROWS // n))
    assert_took_the_step(model.moe)
    assert model.balancer.metrics()[0]["tokens"] == ROWS * LENGTH


class Regression(nn.Module):
    """Like transformers' own models, it divides by the items of the whole step, if it is told their number."""

    def __init__(self):
        super().__init__()
        self.moe = fresh()

    def forward(self, x, labels, num_items_in_batch=None, **_):
        return {"loss": self.moe(x).square().sum() / (num_items_in_batch or labels.numel())}


def transformers_trainer(folder, n, divides_first):
    from tests.hf.families import trainer

    sizes = {"per_device_train_batch_size": ROWS // n, "gradient_accumulation_steps": n}
    runner = trainer(Regression(), folder, {"x": DATA, "labels": torch.ones_like(DATA)}, **sizes)
    runner.model_accepts_loss_kwargs = divides_first
    return runner


@pytest.mark.parametrize("divides_first", [False, True])
@pytest.mark.parametrize("n", [1, 4])
def test_transformers_trainer(tmp_path, n, divides_first):
    hf = pytest.importorskip("sparsegate.hf")
    runner = transformers_trainer(tmp_path, n, divides_first)
    with pytest.raises(ValueError, match="has its own settings"):
        hf.balance(runner, z_loss=1.0)
    report = hf.balance(runner)
    runner.train()
    assert_took_the_step(runner.model.moe)
    assert report.metrics()[0]["tokens"] == ROWS * LENGTH


@pytest.mark.parametrize("divides_first", [False, True])
def test_attaching_in_a_trainers_compute_loss_is_right_or_stops(tmp_path, divides_first):
    pytest.importorskip("transformers")
    runner = transformers_trainer(tmp_path, 4, divides_first)
    balancer, compute = Balancer(runner.model, runner.create_optimizer()), runner.compute_loss
    runner.compute_loss = lambda *args, **options: balancer.attach(compute(*args, **options))
    if divides_first:
        with pytest.raises(RuntimeError, match=r"hf\.balance\(trainer\)"):
            runner.train()
    else:
        runner.train()
        assert_took_the_step(runner.model.moe)
