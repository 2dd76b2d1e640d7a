"""Every writer stores the live model or refuses, and none replaces another model."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune

import sparsegate as sg
from sparsegate import hf
from sparsegate.layers import TokenChoiceRouter
from sparsegate.layers.experts import LoraExperts
from sparsegate.models import Tokenizer
from sparsegate.models.storage import output_folder
from sparsegate.training import save_model
from tests.checkpoints.samples import IDS, distance, our_model, their_model

WRITERS = {"save": lambda model, out: model.save(out), "export": sg.export, "save_model": save_model}
EACH_WRITER = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


class Sharpened(TokenChoiceRouter):
    def logits(self, x):
        return 3 * super().logits(x)


def put(path, make):
    """A change that replaces what a model has at `path` by `make` of it."""
    owner, _, name = path.rpartition(".")
    return lambda model: setattr(model.get_submodule(owner), name, make(getattr(model.get_submodule(owner), name)))


CHANGES = {
    "config.router is 'custom'": put("blocks.1.feed_forward", lambda _: sg.MoE(64, 32, 16, 2, router=Sharpened)),
    "router has its own `logits`": put("blocks.0.feed_forward.router", lambda old: Sharpened(old.config)),
    "router.config.top_k is 3": put(
        "blocks.0.feed_forward.router.config", lambda old: old.model_copy(update={"top_k": 3})
    ),
    "norm.eps is 0.1": put("norm.eps", lambda _: 0.1),
    "norm is a LayerNorm": put("norm", lambda _: nn.LayerNorm(64, bias=False)),
    "norm has its own `forward`": put("norm.forward", lambda _: lambda x: x),
    r"embedding has shape \[300": put("embedding", lambda _: nn.Parameter(torch.zeros(300, 64))),
    "blocks.1 was removed": put("blocks", lambda old: old[:1]),
    "head was removed": put("head", lambda _: None),
    "model.value was added": lambda model: model.add_module("value", nn.Linear(64, 1)),
    "parametrization": lambda model: parametrizations.weight_norm(model.blocks[0].feed_forward.router),
    "norm.weight was removed": lambda model: prune.l1_unstructured(model.norm, "weight", 0.5),
    "The tokenizer has": put("tokenizer", lambda _: Tokenizer.train(["the cat sat on the mat"], 270)),
}


@EACH_WRITER
@pytest.mark.parametrize("reason", CHANGES)
def test_a_model_that_would_load_as_another_is_refused(reason, write, tmp_path):
    CHANGES[reason](model := our_model())
    with pytest.raises(ValueError, match=reason):
        write(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@EACH_WRITER
def test_changes_that_the_files_hold_are_written(write, tmp_path):
    model = our_model()
    first, second = (block.feed_forward for block in model.blocks)
    first.experts = LoraExperts(first.experts, 2, merged=True)
    nn.init.normal_(first.experts.up_b)
    second.experts.backend = "torch"
    model.blocks[1] = checkpoint_wrapper(model.blocks[1])
    model.forward = torch.autocast("cpu", enabled=False)(model.forward)
    write(model, tmp_path)
    assert distance(sg.load(tmp_path)(IDS), model(IDS)) < 1e-5


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("top_k is 4", put("model.layers.0.mlp.gate.top_k", lambda _: 4)),
        ("mlp is a MoE", put("model.layers.0.mlp", lambda _: sg.MoE(64, 32, 4, 2))),
        ("layers.1 was removed", put("model.layers", lambda old: old[:1])),
    ],
)
def test_a_changed_model_of_transformers_is_refused(reason, change, tmp_path):
    change(theirs := their_model("mixtral"))
    with pytest.raises(ValueError, match=reason):
        hf.CausalLM(theirs).save(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_resized_model_of_transformers_is_written(tmp_path):
    model = hf.CausalLM(their_model("mixtral"))
    model.model.resize_token_embeddings(270, mean_resizing=False)
    model.save(tmp_path)
    assert distance(sg.load(tmp_path)(IDS), model(IDS)) < 1e-5


@pytest.mark.parametrize("write", [*WRITERS.values(), lambda _, out: hf.CausalLM(their_model("mixtral")).save(out)])
def test_no_writer_replaces_another_model_or_joins_another_writer(write, tmp_path):
    our_model().save(tmp_path / "taken")
    before = {file: file.read_bytes() for file in (tmp_path / "taken").iterdir()}
    with pytest.raises(FileExistsError, match="already holds"):
        write(our_model(), tmp_path / "taken")
    assert {file: file.read_bytes() for file in (tmp_path / "taken").iterdir()} == before
    with output_folder(tmp_path / "busy"), pytest.raises(BlockingIOError):
        write(our_model(), tmp_path / "busy")
