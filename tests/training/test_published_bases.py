"""Fine-tuning a checkpoint of transformers on our decoder. The oracle is transformers with PEFT, in float32."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import sparsegate as sg
from sparsegate.checkpoints import Source
from sparsegate.parallel.world import World
from sparsegate.training import Settings, train
from sparsegate.training.checkpoint import began_in_transformers
from sparsegate.training.metrics import read_records
from sparsegate.training.saving import format_of_run, replace_model
from sparsegate.training.setup import pretrained_model
from tests.checkpoints.samples import FAMILIES, HYBRIDS, IDS, SPARSE, distance, edit_config
from tests.checkpoints.test_adapters import ATTENTION, EXPERTS, adapted

pytestmark = [pytest.mark.usefixtures("no_plots"), pytest.mark.filterwarnings("ignore::UserWarning:peft")]

TUNING = {"batch_size": 2, "steps": 2, "learning_rate": 0.01, "valid_tokens": 32, "context": 16, "precision": "float32"}


def with_gradients_for_weights(model, loss):
    """Whatever saves the model's trained weights then saves their gradients."""
    loss.backward()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.grad
    return model


@pytest.mark.parametrize(("family", "lora"), [*((each, None) for each in FAMILIES), *((each, 3) for each in SPARSE)])
def test_gradients_and_their_stored_names_are_those_of_transformers(tmp_path, family, lora):
    theirs = adapted(tmp_path, family, **EXPERTS if lora else ATTENTION)
    source = str(tmp_path / ("adapter" if lora else "base"))
    if not lora:
        theirs = AutoModelForCausalLM.from_pretrained(source, experts_implementation="eager")
    loss = torch.nn.functional.cross_entropy(theirs(IDS).logits.mT, IDS.flip(1))
    with_gradients_for_weights(theirs, loss).save_pretrained(
        tmp_path / "theirs", save_original_format=family != "qwen3_5_moe_text"
    )

    settings = Settings.of(TUNING | {"from_model": source, "lora": lora})
    ours = pretrained_model(Source(source), settings, World(), fit_context=False, in_transformers=False)[0].model.eval()
    replace_model(
        with_gradients_for_weights(ours, ours.loss(IDS, IDS.flip(1))), tmp_path / "ours", format_of_run(settings)
    )

    got, wanted = (load_file(next((tmp_path / name).glob("*.safetensors"))) for name in ("ours", "theirs"))
    assert got.keys() == wanted.keys()
    if family in HYBRIDS:  # which store these norms less 1
        got |= {name: each + 1 for name, each in got.items() if "norm" in name and "linear_attn" not in name}
    assert max(distance(got[name], wanted[name]) for name in wanted if not name.endswith("k_proj.bias")) < 1e-4


@pytest.mark.parametrize(("start", "lora"), [("base", None), ("adapter", None), ("adapter", 3)])
def test_a_run_is_the_same_on_our_decoder_and_in_transformers(story, tmp_path, monkeypatch, start, lora):
    adapted(tmp_path, "granitemoe", **EXPERTS)
    settings = TUNING | {"from_model": tmp_path / start, "lora": lora}
    train(story, tmp_path / "ours", settings)
    monkeypatch.setattr("sparsegate.training.run.began_in_transformers", lambda folder: True)
    train(story, tmp_path / "theirs", settings)
    assert [began_in_transformers(tmp_path / name) for name in ("ours", "theirs")] == [False, True]
    for ours, theirs in zip(read_records(tmp_path / "ours"), read_records(tmp_path / "theirs"), strict=True):
        for key in ("loss", "grad_norm", "balance_loss"):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-4)
    auto = AutoPeftModelForCausalLM if lora else AutoModelForCausalLM
    got, wanted = (auto.from_pretrained(tmp_path / name)(IDS).logits for name in ("ours", "theirs"))
    assert distance(got, wanted) < 1e-3
    if not lora:
        saved, base = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("ours", "base"))
        assert saved == base


@pytest.mark.parametrize("family", SPARSE)
def test_a_new_adapter_is_read_by_peft(story, tmp_path, family):
    adapted(tmp_path, family, **ATTENTION)
    train(story, tmp_path / "run", TUNING | {"from_model": tmp_path / "base", "lora": 2})
    theirs = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run")(IDS).logits
    assert not began_in_transformers(tmp_path / "run")
    assert (
        distance(sg.load(tmp_path / "run")(IDS), theirs)
        < 1e-5
        < 0.01
        < distance(sg.load(tmp_path / "base")(IDS), theirs)
    )


@pytest.mark.parametrize(
    ("family", "start", "options"),
    [
        ("llama", "base", ATTENTION),
        ("mixtral", "adapter", ATTENTION),
        ("mixtral", "adapter", EXPERTS | {"lora_alpha": 5}),
    ],
)
def test_adapters_that_the_decoder_lacks_train_in_transformers(story, tmp_path, family, start, options):
    adapted(tmp_path, family, **options)
    train(story, tmp_path / "run", TUNING | {"from_model": tmp_path / start, "lora": 3})
    assert began_in_transformers(tmp_path / "run")


@pytest.mark.parametrize("option", ["attention_dropout", "router_jitter_noise"])
def test_noise_that_a_base_asks_for_in_training_is_applied(story, tmp_path, option):
    adapted(tmp_path, **ATTENTION)
    settings = TUNING | {"from_model": tmp_path / "base", "steps": 1}
    train(story, tmp_path / "plain", settings)
    edit_config(tmp_path / "base", **{option: 0.5})
    train(story, tmp_path / "noisy", settings)
    (plain,), (noisy,) = read_records(tmp_path / "plain"), read_records(tmp_path / "noisy")
    assert noisy["initial_valid_loss"] == pytest.approx(plain["initial_valid_loss"], rel=1e-5)
    assert noisy["grad_norm"] != pytest.approx(plain["grad_norm"], rel=1e-3)


def test_only_the_experts_are_quantised_if_that_is_asked(tmp_path):
    adapted(tmp_path, **ATTENTION)
    source, asked = str(tmp_path / "base"), {"lora": 2, "quantize": "int8", "quantize_experts_only": True}
    settings = Settings.of(TUNING | asked | {"from_model": source})
    model = pretrained_model(Source(source), settings, World(), fit_context=False, in_transformers=False)[0].model
    assert {weight.ndim for weight in model.parameters() if sg.functional.is_quantized(weight)} == {3}
