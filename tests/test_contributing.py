import re

import pytest
import torch
from torch.testing import assert_close
from transformers import Ernie4_5Config, Ernie4_5ForCausalLM

import sparsegate as sg
from sparsegate.checkpoints.families import FAMILIES
from sparsegate.kernels.quantization import FORMATS
from sparsegate.layers import record_routes, replay_routes
from sparsegate.models import Decoder
from tests.checkpoints.samples import IDS, distance, randomized
from tests.layers.builders import step
from tests.test_docs import ROOT, samples

PAGE = ROOT / "CONTRIBUTING.md"


@pytest.fixture
def names():
    """What the samples define, after they have run in order. The backend's sample checks itself."""
    names = {}
    for sample in samples(PAGE.name, "python"):
        exec(compile(sample, PAGE, "exec"), names)
    return names


def test_the_sample_router_weighs_its_best_experts_by_the_root_of_a_softplus(names):
    moe, x = names["moe"], torch.zeros(1, 32)
    with torch.no_grad():
        moe.router.weight.copy_(torch.eye(8, 32))
    x[0, [5, 2]] = torch.tensor([9.0, 1.0]).expm1().log()
    routing = moe.route(x)
    assert routing.expert_ids.tolist() == [[5, 2]]
    assert_close(routing.weights, torch.tensor([[0.75, 0.25]]))


def test_the_sample_router_learns_from_replayed_routes(names):
    moe, x = names["moe"], torch.randn(2, 10, 32)
    with record_routes(moe) as routes:
        step(moe, x)
    with replay_routes(moe, routes):
        replayed = moe.route(-x)
        _, gradients, _ = step(moe, -x)
    assert torch.equal(replayed.expert_ids, moe.route(x).expert_ids)
    assert (replayed.weights[:, 0] < replayed.weights[:, 1]).all()  # the recorded order is now the wrong way round
    assert gradients["router.weight"].any()


def test_the_sample_family_loads_and_exports_with_the_logits_of_transformers(names, tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "ernie4_5", names["Ernie"]())
    sizes = {"vocab_size": 260, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
    theirs = randomized(Ernie4_5ForCausalLM(Ernie4_5Config(**sizes, num_attention_heads=4, rope_theta=100.0)))
    theirs.save_pretrained(tmp_path / "in")
    ours = sg.load(tmp_path / "in")
    assert isinstance(ours, Decoder)
    assert distance(ours(IDS), theirs(IDS).logits) < 1e-5
    back = Ernie4_5ForCausalLM.from_pretrained(sg.export(ours, tmp_path / "out"))
    assert_close(back.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_the_sample_format_reads_its_blocks(names, monkeypatch):
    monkeypatch.setitem(FORMATS, "nibbles", names["NIBBLES"])
    blocks = torch.tensor([[0x00, 0x38, *(low + 16 * 9 for low in range(16))]], dtype=torch.uint8)  # the scale is 0.5
    weight = sg.functional.QuantizedTensor(blocks, names["NIBBLES"], 32)
    assert sg.functional.dequantize(weight).tolist() == [[(code - 8) / 2 for code in [*range(16), *[9] * 16]]]


def test_the_files_and_targets_that_the_page_names_exist():
    text = PAGE.read_text("utf-8")
    paths = re.findall(r"`(\w+/[\w/.]*)`", text) + re.findall(r"\]\(([\w/.]+)", text)
    assert paths
    assert [path for path in paths if not any((base / path).exists() for base in (ROOT, ROOT / "src/sparsegate"))] == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text("utf-8"), re.MULTILINE)
    assert set(re.findall(r"`make ([\w-]+)`", text)) <= set(targets)
