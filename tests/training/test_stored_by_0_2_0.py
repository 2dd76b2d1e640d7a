"""`stored_by_0_2_0` holds a folder of each kind that release 0.2.0 wrote, with random weights and generated text.

The unfinished runs stopped in step 4 of 6, saved at step 3. `logits.safetensors` has that release's logits for each
folder, and `losses.json` its losses for each run left unbroken. Never write these files again with a later release.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import sparsegate as sg
from sparsegate.checkpoints import Source
from sparsegate.training import train
from sparsegate.training.metrics import read_records

STORED = Path(__file__).with_name("stored_by_0_2_0")
IDS = torch.tensor([[2, 5, 10, 3, 8, 4]])
LOGITS = load_file(STORED / "logits.safetensors")
LOSSES = json.loads((STORED / "losses.json").read_text())
QUANTIZED = ["int8", "int4", "base-int4", "lora-int4-unfinished"]


@pytest.fixture
def folder(name, tmp_path):
    """A copy of the folder `name`, which finds its base here."""
    if "transformers" in name:
        pytest.importorskip("peft")
    copy = shutil.copytree(STORED, tmp_path / "models") / name
    for file in copy.glob("*.json"):
        file.write_bytes(file.read_bytes().replace(b'"/models/', f'"{copy.parent.as_posix()}/'.encode()))
    return copy


def logits_error(folder, expected):
    with torch.no_grad():
        logits = sg.load(folder)(IDS)[0, :, :16]
    return ((logits - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("name", sorted(folder.name for folder in STORED.iterdir() if folder.is_dir()))
def test_a_folder_gives_its_logits(name, folder):
    # Quantised matmuls round their activations, and another processor may round one the other way.
    assert logits_error(folder, LOGITS[name]) < (1e-2 if name in QUANTIZED else 1e-5)


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_folder_stands_for_the_same_weights(name, folder, tmp_path):
    assert logits_error(sg.export(folder, tmp_path / "exported"), LOGITS[f"{name}/exported"]) < 1e-5


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize("name", LOSSES)
def test_an_unfinished_run_resumes_as_it_would_have_gone_on(name, folder):
    tolerance = 2e-3 if "int4" in name else 2e-5
    assert train([], folder, resume=True).valid_loss == pytest.approx(LOSSES[name]["valid"], rel=tolerance)
    assert [record["loss"] for record in read_records(folder)] == pytest.approx(LOSSES[name]["train"], rel=tolerance)


@pytest.mark.parametrize("name", ["int4"])
def test_version_1_is_multiplied_where_it_lies_and_saved_as_version_2(folder, tmp_path):
    name = "blocks.0.feed_forward.experts.up"
    stored = Source(str(folder)).tensors()[name]
    weight, raw = stored.map(), load_file(folder / "model.safetensors")[name]
    assert (weight.format.name, weight.shape) == ("int4", (3, 64, 160))
    assert torch.equal(weight.blocks, raw[..., :-3])  # a spare byte for every 32 numbers of padding
    stored.extents[0].file.mapping[stored.extents[0].offset] ^= 0xFF
    assert weight.blocks[0, 0, 0] == raw[0, 0, 0] ^ 0xFF

    sg.load(folder).save(tmp_path / "saved")
    with safe_open(tmp_path / "saved" / "model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["quantized"])[name] == {"format": "int4", "shape": [3, 64, 160]}
        assert torch.equal(file.get_tensor(name), raw[..., :-3])
    assert json.loads((tmp_path / "saved" / "config.json").read_text())["format_version"] == 2
    assert torch.equal(sg.load(tmp_path / "saved")(IDS), sg.load(folder)(IDS))


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize("name", ["transformers-lora-int4-unfinished"])
def test_a_run_that_quantised_only_its_experts_keeps_that_base_at_every_resume(name, folder):
    def stop(progress):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train([], folder, resume=True, on_step=stop)
    assert train([], folder, resume=True).valid_loss == pytest.approx(LOSSES[name]["valid"], rel=2e-3)
    assert json.loads((folder / "sparsegate-run.json").read_text())["settings"]["quantize_experts_only"]
