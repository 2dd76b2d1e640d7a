import json
import os
import shutil
from itertools import count
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import sparsegate as sg
from sparsegate.models.storage import output_folder
from sparsegate.training.folders import RUN_FILE, claim
from tests.checkpoints.samples import IDS, distance, our_model, their_model

COMMANDS = pytest.mark.parametrize("command", [sg.quantize, sg.export])


@pytest.fixture
def source(tmp_path):
    our_model().save(tmp_path / "source")
    return tmp_path / "source"


def bits(model):
    """The last two words of the names of the weights, by their width."""
    found = {}
    for name, weight in model.named_parameters():
        assert weight.requires_grad != sg.functional.is_quantized(weight)
        width = weight.format.code_bits if sg.functional.is_quantized(weight) else 8 * weight.itemsize
        found.setdefault(width, set()).add(".".join(name.split(".")[-2:]))
    return found


def test_routed_experts_take_four_bits_and_routers_and_norms_stay(tmp_path):
    their_model("qwen2_moe").save_pretrained(tmp_path)
    four, eight = bits(sg.load(tmp_path, quantize="int4")), bits(sg.load(tmp_path, quantize="int8"))
    assert four[4] == {"experts.up", "experts.down"}
    assert four[8] >= {"embedding", "head", "attention.qkv", "attention.out", "shared.up", "feed_forward.down"}
    assert four[32] >= {"router.weight", "feed_forward.shared_gate", "norm.weight", "attention.qkv_bias"}
    assert eight == {8: four[4] | four[8], 32: four[32]}


def test_a_dense_models_feed_forward_blocks_take_four_bits(tmp_path):
    our_model(None).save(tmp_path)
    assert bits(sg.load(tmp_path, quantize="int4"))[4] == {"feed_forward.up", "feed_forward.down"}


@pytest.mark.parametrize(("family", "kind", "tolerance"), [("granitemoe", "int8", 0.05), ("qwen2_moe", "int4", 0.2)])
def test_a_stored_model_is_the_one_quantised_at_load(family, kind, tolerance, tmp_path):
    theirs = their_model(family, num_experts_per_tok=5)  # so that no rounding changes a route
    theirs.save_pretrained(tmp_path / "in", max_shard_size="100KB")
    stored = sg.load(sg.quantize(tmp_path / "in", tmp_path / "out", kind))
    assert torch.equal(stored(IDS), sg.load(tmp_path / "in", quantize=kind)(IDS))
    assert torch.equal(stored(IDS), sg.load(tmp_path / "out", "bfloat16", kind)(IDS))
    assert 0 < distance(stored(IDS), theirs(IDS).logits) < tolerance
    exported = AutoModelForCausalLM.from_pretrained(sg.export(stored, tmp_path / "back"))
    assert distance(exported(IDS).logits, stored(IDS)) < 0.05


def test_a_model_larger_than_the_memory_is_quantised_and_runs(source, tmp_path, monkeypatch):
    wanted, free = sg.load(source, quantize="int8")(IDS), (source / "model.safetensors").stat().st_size * 9 // 10
    monkeypatch.setattr("sparsegate.checkpoints.precision.free_memory", lambda device: free)
    with pytest.raises(MemoryError):
        sg.load(source)
    assert torch.equal(sg.load(sg.quantize(source, tmp_path / "out", "int8"))(IDS), wanted)
    assert torch.equal(sg.load(source, quantize="int8")(IDS), wanted)


def test_a_matrix_of_another_width_stays_with_a_note(tmp_path, caplog):
    our_model(moe={"d_expert": 20}).save(tmp_path)
    assert bits(sg.load(tmp_path, quantize="int4"))[4] == {"experts.up"}
    assert "2 matrices, such as blocks.0.feed_forward.experts.down" in caplog.text


def test_what_cannot_be_quantised_is_refused_and_leaves_nothing(source, tmp_path):
    our_model(None, d_model=24, d_ff=20).save(tmp_path / "narrow")
    their_model("mixtral", hidden_act="relu").save_pretrained(tmp_path / "relu")
    sg.quantize(source, tmp_path / "eight", "int8")
    spoilt = our_model()
    spoilt.head.data[3, 3] = torch.nan
    spoilt.save(tmp_path / "spoilt")
    for name, kind, message in [
        ("source", "int3", "choose int8 or int4"),
        ("narrow", "int8", "none can be quantised"),
        ("relu", "int8", "hidden_act='relu'.*--quantize int8"),
        ("eight", "int4", "quantised already"),
        ("spoilt", "int8", "In head of .*NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            sg.quantize(tmp_path / name, tmp_path / "out", kind)
        assert not (tmp_path / "out").exists()


@COMMANDS
def test_a_folder_with_anything_in_it_is_left_alone(command, source, tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/model.safetensors").write_text("precious")
    for folder in (source, tmp_path / "theirs", command(source, tmp_path / "done")):
        before = {file: file.read_bytes() for file in folder.iterdir()}
        with pytest.raises(FileExistsError, match="already holds"):
            command(source, folder)
        assert {file: file.read_bytes() for file in folder.iterdir()} == before
    with output_folder(tmp_path / "busy"), pytest.raises(BlockingIOError):
        command(source, tmp_path / "busy")


def test_a_run_and_a_conversion_keep_each_other_out(source, tmp_path):
    with claim(tmp_path / "out", RUN_FILE, "*.safetensors", resume=False), pytest.raises(BlockingIOError):
        sg.quantize(source, tmp_path / "out")


def test_a_refusal_removes_the_folders_that_it_made_and_no_other(tmp_path):
    (tmp_path / "mine").mkdir()
    with pytest.raises(FileNotFoundError):
        sg.quantize(tmp_path / "gone", tmp_path / "mine/new/out")
    assert list(tmp_path.rglob("*")) == [tmp_path / "mine"]


@COMMANDS
def test_a_write_that_fails_midway_leaves_nothing(command, source, tmp_path):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(done, total):
        resource.setrlimit(resource.RLIMIT_FSIZE, (total // 2, before[1]))

    try:
        with pytest.raises(OSError, match=r"Could not write in .*out"):
            command(source, tmp_path / "out", on_progress=fill_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not (tmp_path / "out").exists()


def upcycle_with_more_files(source, out, **options):
    if not (dense := source.with_name("dense")).exists():
        their_model("llama").save_pretrained(dense)
        (dense / "additional_chat_templates").mkdir()
        for name in ("vocab.json", "merges.txt", "additional_chat_templates/tools.jinja"):
            (dense / name).write_text("{}")
    return Path(sg.upcycle(dense, out, **options).out)


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("command", [sg.quantize, sg.export, upcycle_with_more_files])
def test_a_kill_at_any_moment_leaves_no_model_and_the_command_runs_again(command, source, tmp_path, monkeypatch):
    """A kill leaves the folder as it is at that moment, so copy it at each."""
    moments, replace = (tmp_path / f"killed-{i}" for i in count()), os.replace

    def snapshot(*_):
        shutil.copytree(tmp_path / "out", next(moments))

    with monkeypatch.context() as patched:
        patched.setattr(Path, "replace", lambda *paths: (snapshot(), replace(*paths)))
        command(source, tmp_path / "out", on_progress=lambda done, total: done == total and snapshot())
    whole = contents(tmp_path / "out")
    killed = list(tmp_path.glob("killed-*"))
    assert len(killed) == len(whole) + 1
    for folder in killed:
        with pytest.raises(FileNotFoundError, match=r"config\.json"):
            sg.load(folder)
        (folder / "LICENSE").write_text("put there since")
        with pytest.raises(FileExistsError, match="already holds LICENSE"):
            command(source, folder)
        (folder / "LICENSE").unlink()
        assert contents(command(source, folder)) == whole


@COMMANDS
def test_the_sampling_settings_are_kept(command, source, tmp_path):
    settings = {"do_sample": True, "temperature": 0.3, "eos_token_id": [0, 7]}
    (source / "generation_config.json").write_text(json.dumps(settings))
    assert json.loads((command(source, tmp_path / "out") / "generation_config.json").read_text()) == settings


def test_a_full_disk_is_refused_before_the_work(source, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    with pytest.raises(OSError, match="the disk has"):
        sg.quantize(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()
