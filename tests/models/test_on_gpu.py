"""Whole models on a GPU, held to the same models on the CPU. `pytest --device cuda` runs these."""

import copy

import pytest
import torch

import sparsegate as sg
from sparsegate import functional
from sparsegate.layers import MoEConfig
from sparsegate.models import Decoder, DecoderConfig

pytestmark = pytest.mark.skipif("config.getoption('device') == 'cpu'", reason="needs --device cuda")


@pytest.fixture
def model():
    moe = MoEConfig(d_model=128, d_expert=96, num_experts=8, top_k=2)
    sizes = {"vocab_size": 99, "max_length": 512, "d_model": 128, "num_layers": 2, "num_heads": 4, "num_kv_heads": 2}
    return Decoder(DecoderConfig(**sizes, d_ff=64, moe=moe))


def error(got, expected):
    return (got.cpu() - expected).norm() / expected.norm()


def test_logits_and_gradients(model, device):
    def step(model, ids):
        balancer, logits = sg.Balancer(model, torch.optim.SGD(model.parameters())), model(ids)
        balancer.attach(torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten())).backward()
        return logits

    moved, ids = copy.deepcopy(model).to(device), torch.randint(99, (3, 70))
    assert error(step(moved, ids.to(device)), step(model, ids)) < 1e-4
    for (name, ours), theirs in zip(moved.named_parameters(), model.parameters(), strict=True):
        assert error(ours.grad, theirs.grad) < 1e-3, name


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_each_generated_token_is_the_likeliest_of_a_whole_pass(model, device, quantize, tmp_path):
    model.save(tmp_path / "model")
    moved = sg.load(tmp_path / "model", quantize=quantize, device=device)
    ids = moved.generate(torch.randint(99, (2, 150), device=device), 20)
    logits = moved(ids)[:, 149:-1]
    torch.testing.assert_close(logits.gather(2, ids[:, 150:, None])[..., 0], logits.amax(2), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("dtype", "window"), [(torch.bfloat16, 1000), (torch.float32, None)])
def test_attention_with_shared_heads_never_holds_every_score(device, dtype, window):
    queries, keys = (torch.randn(1, 8192, heads, 64, dtype=dtype, device=device) for heads in (32, 4))
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    out = functional.attention(queries, keys, keys, window=window)
    assert torch.cuda.max_memory_allocated(device) - before < 2**30  # the scores are 2**31 numbers
    few = [each[:, :1100].cpu().float() for each in (queries, keys, keys)]
    assert error(out[:, :1100], functional.attention(*few, window=window)) < 1e-2
