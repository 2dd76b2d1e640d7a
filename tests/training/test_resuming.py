"""A run resumes only from its own files. Otherwise it names the one at fault, and changes nothing."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import sparsegate as sg
from sparsegate.machine import cgroups
from sparsegate.models.tensors import read_safetensors
from sparsegate.training import train
from tests.training.test_run import PowerCut, after, contents, cut_power, outcome

pytestmark = pytest.mark.usefixtures("no_plots")

TUNING = {"batch_size": 2, "steps": 4, "checkpoint_every": 2, "valid_tokens": 64, "lora": 2}


def halt(data, folder, settings, step=3):
    with pytest.raises(PowerCut):
        train([data], folder, settings, on_step=after(step, cut_power))
    return folder


def flip_a_bit(file, share=0.9):
    content = bytearray(file.read_bytes())
    content[int(share * len(content))] ^= 1
    file.write_bytes(content)


def assert_refused(folder, message):
    before = contents(folder)
    with pytest.raises(ValueError, match=message):
        train([], folder, {"steps": 9}, resume=True)
    assert contents(folder) == before


def test_one_wrong_bit_in_any_file_is_found(story, small, tmp_path):
    run = halt(story, tmp_path / "run", small)
    tokens = [f"tokens/{file.name}" for file in (run / "tokens").iterdir()]
    for name in ("checkpoint.safetensors", "metrics.jsonl", *tokens):
        good = (run / name).read_bytes()
        for share in (0.01, 0.3, 0.6):
            flip_a_bit(run / name, share)
            assert_refused(run, name)
            (run / name).write_bytes(good)


def test_tokens_are_checked_before_the_first_checkpoint_too(story, small, tmp_path):
    flip_a_bit(halt(story, tmp_path, small, step=1) / "tokens/tokens.bin")
    assert_refused(tmp_path, "tokens.bin")


def test_the_checkpoint_and_log_of_another_run_are_refused(story, small, tmp_path):
    run, other = (halt(story, tmp_path / str(seed), small | {"seed": seed}) for seed in (0, 1))
    for name in ("checkpoint.safetensors", "metrics.jsonl"):
        shutil.copy(other / name, run)
    assert_refused(run, "checkpoint.safetensors is of another run")


def test_deleted_tokens_are_made_again_only_from_the_same_data(story, small, tmp_path):
    data = shutil.copy(story, tmp_path / "data.txt")
    run = halt(data, tmp_path / "run", small)
    shutil.rmtree(run / "tokens")
    data.write_text(story.read_text().replace("owl", "bat"))
    assert_refused(run, "data no longer gives")
    shutil.copy(story, data)
    train([], run, resume=True)
    train([data], tmp_path / "straight", small)
    assert outcome(run) == outcome(tmp_path / "straight")


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_changed_base_is_refused(story, small, tmp_path, name):
    base = tmp_path / "base"
    train([story], base, small | {"steps": 1})
    run = halt(story, tmp_path / "run", TUNING | {"from_model": base})
    if name.endswith(".json"):
        (base / name).write_text((base / name).read_text().replace('"NFC"', '"NFD"').replace("10000.0", "20000.0"))
    else:
        flip_a_bit(base / name)
    assert_refused(run, f"base/{name} has changed")


def test_a_disk_too_small_for_the_checkpoints_is_refused_at_the_start(story, small, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    with pytest.raises(OSError, match="checkpoints take at least"):
        train([story], tmp_path, small, on_step=lambda _: pytest.fail("it trained"))


def test_memory_is_checked_against_what_is_free_for_the_widened_base(story, small, tmp_path, monkeypatch):
    train([story], tmp_path / "trained", small | {"steps": 1})
    (base := sg.load(tmp_path / "trained", torch.bfloat16)).save(tmp_path / "base")
    adapters = 16 * sum(each[:, 0].numel() + each[:, :, 0].numel() for each in base.parameters() if each.ndim == 3)
    free = adapters + 3 * base.config.total_parameters
    monkeypatch.setattr("sparsegate.training.setup.free_memory", lambda _: free)
    with pytest.raises(MemoryError, match="This run needs"):
        train([story], tmp_path / "run", TUNING | {"from_model": tmp_path / "base", "lora": 1})


def test_a_run_is_held_to_a_containers_limit(story, small, tmp_path, monkeypatch):
    files = {
        "cgroup": "0::/",
        "mountinfo": f"30 22 0:26 / {tmp_path} rw - cgroup2 cgroup2 rw",
        "memory.max": "100000",
        "memory.stat": "anon 0\nshmem 0",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "_PROC", tmp_path)
    with pytest.raises(MemoryError, match="This run needs"):
        train(story, tmp_path / "run", small)


def test_the_disk_must_hold_the_frozen_weights_that_are_saved_too(story, small, tmp_path, monkeypatch):
    train([story], tmp_path / "base", small | {"steps": 1})
    free = (tmp_path / "base/model.safetensors").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    settings = TUNING | {"from_model": tmp_path / "base", "lora": 1, "steps": 1}
    with pytest.raises(OSError, match="checkpoints take at least"):
        train([story], tmp_path / "run", settings, on_step=lambda _: pytest.fail("it trained"))


@pytest.mark.parametrize("release", ["this one", "0.2.0"])
def test_frozen_weights_are_not_drawn_again(story, small, tmp_path, monkeypatch, release):
    settings = small | {"freeze": ["router"]}
    whole, run = train([story], tmp_path / "whole", settings), halt(story, tmp_path / "run", settings)
    if release == "0.2.0":
        tensors, metadata = read_safetensors(run / "checkpoint.safetensors")
        trained = {name: tensor.read() for name, tensor in tensors.items() if ".router." not in name}
        position = json.dumps(json.loads(metadata["position"]) | {"run_id": None})
        del tensors
        save_file(trained, run / "checkpoint.safetensors", {"position": position})
    monkeypatch.setattr(torch, "manual_seed", lambda seed: None)  # as a release that initialises otherwise
    assert train([], run, resume=True).valid_loss == whole.valid_loss
