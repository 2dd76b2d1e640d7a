import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import sparsegate as sg
from sparsegate.layers import PRESETS
from sparsegate.training import evaluate, train
from sparsegate.training.metrics import read_records

pytestmark = pytest.mark.usefixtures("no_plots")


class PowerCut(BaseException):
    pass


def after(step, action):
    return lambda progress: action() if progress.record["step"] == step else None


def cut_power():
    raise PowerCut


def outcome(folder):
    """All that a run leaves, less its timings."""
    records = [record | {"tokens_per_second": None} for record in read_records(folder)]
    return records, (folder / "model.safetensors").read_bytes()


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def halted(story, small, tmp_path):
    """A run that stopped in step 3, with a checkpoint of step 2."""
    with pytest.raises(PowerCut):
        train([story], tmp_path / "run", small, on_step=after(3, cut_power))
    return tmp_path / "run"


def test_a_run_learns_its_text_and_its_folder_is_a_model(story, small, tmp_path):
    result = train([story], tmp_path, small | {"steps": 80, "learning_rate": 0.02, "checkpoint_every": 40})
    records = read_records(tmp_path)
    assert [record["step"] for record in records] == list(range(1, 81))
    assert [record["step"] for record in records if "valid_loss" in record] == [40, 80]
    assert [sum(layer["load"]) for layer in records[-1]["layers"]] == pytest.approx([1, 1])
    assert result.valid_loss < 1.5 < 5 < records[0]["loss"]
    assert evaluate(sg.load(tmp_path), [story], windows=30).loss < 1.5
    assert " the " in result.sample


@pytest.mark.parametrize("preset", ["dense", *PRESETS])
def test_every_preset_resumes_bit_for_bit_and_says_if_it_sees_later_tokens(story, small, tmp_path, caplog, preset):
    settings = small | {"preset": preset, "steps": 4, "micro_batch_size": 3}
    with pytest.raises(PowerCut):
        train([story], tmp_path / "resumed", settings, on_step=after(3, cut_power))
    train([], tmp_path / "resumed", resume=True)
    train([story], tmp_path / "straight", settings)
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "straight")
    assert ("sees later tokens" in caplog.text) == (preset in ("gshard", "st-moe", "expert-choice", "sinkhorn"))


def test_a_killed_process_loads_and_resumes_bit_for_bit(story, small, tmp_path):
    settings = small | {"steps": 30, "checkpoint_every": 1, "moe": {"jitter": 0.1, "bias_rate": 0.01}}
    killed = tmp_path / "killed"
    script = "import json, sys; from sparsegate.training import train; train(*json.loads(sys.argv[1]))"
    with subprocess.Popen([sys.executable, "-c", script, json.dumps([[str(story)], str(killed), settings])]) as child:
        while child.poll() is None and not ((killed / "config.json").exists() and (killed / ".staging").exists()):
            time.sleep(0.001)
        child.kill()
    assert child.returncode == -signal.SIGKILL
    assert (killed / "metrics.jsonl").read_text().count("\n") < 30
    assert sg.load(killed)(torch.tensor([[1, 2]])).isfinite().all()
    train([story], killed, settings, resume=True)
    train([story], tmp_path / "straight", settings)
    assert outcome(killed) == outcome(tmp_path / "straight")


def test_a_stop_between_any_two_renames_loses_nothing(story, small, tmp_path, monkeypatch):
    settings, snapshots, replace = small | {"steps": 2, "checkpoint_every": 1}, [], Path.replace

    def snapshot_then_replace(source, target):
        if target.parent in (tmp_path / "run", tmp_path / "run/tokens"):
            snapshots.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(snapshots))))
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", snapshot_then_replace)
    train([story], tmp_path / "run", settings)
    assert len(snapshots) >= 12
    for folder in snapshots:
        if (folder / "config.json").exists():
            assert sg.load(folder).tokenizer is not None
        train([story], folder, settings, resume=True)
        assert outcome(folder) == outcome(tmp_path / "run")


def test_ctrl_c_saves_the_step_in_progress(story, small, tmp_path, caplog):
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt):
        train([story], tmp_path / "stopped", small, on_step=after(3, lambda: signal.raise_signal(signal.SIGTERM)))
    assert signal.getsignal(signal.SIGTERM) is handler
    with pytest.raises(ValueError, match="already at step 3"):
        train([], tmp_path / "stopped", {"steps": 3}, resume=True)
    steps = []
    train([], tmp_path / "stopped", resume=True, on_step=lambda progress: steps.append(progress.record["step"]))
    train([story], tmp_path / "straight", small)
    assert steps == [4, 5, 6]
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "straight")


@pytest.mark.parametrize("bad_step", [3, 4])
def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(halted, monkeypatch, bad_step):
    good = {name: (halted / name).read_bytes() for name in ("model.safetensors", "checkpoint.safetensors")}
    monkeypatch.setattr("sparsegate.training.Settings.learning_rate_at", lambda _, n: 1e38 if n == bad_step else 1e-3)
    with pytest.raises(FloatingPointError, match=r"diverged at step 4.*checkpoint of step 2 is kept.*another folder"):
        train([], halted, resume=True)
    assert good == {name: (halted / name).read_bytes() for name in good}


def test_a_full_disk_is_reported_and_the_run_resumes_afterwards(halted, monkeypatch):
    def full(descriptor):
        if os.fstat(descriptor).st_size > 20_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    good = (halted / "checkpoint.safetensors").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match=r"Could not write in .*run.*No space left"):
            train([], halted, resume=True)
    assert (halted / "checkpoint.safetensors").read_bytes() == good
    assert not (halted / ".staging").exists()
    assert train([], halted, resume=True).steps == 6


@pytest.mark.parametrize("resume", [False, True])
def test_a_folder_of_someone_elses_is_never_touched(story, small, tmp_path, resume):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(FileExistsError, match="already holds"):
        train([story], tmp_path, small, resume=resume)
    assert contents(tmp_path) == {tmp_path / "config.json": b"mine"}


@pytest.mark.parametrize(
    ("data", "settings", "resume", "message"),
    [
        ([], {}, False, "--resume"),
        ([], {"learning_rate": 0.5}, True, "was started with learning_rate"),
        ([], {"moe": {"top_k": 1}}, True, "was started with moe"),
        ([], {"steps": 1}, True, "already at step 2"),
        ([__file__], {}, True, "was started on"),
    ],
)
def test_a_run_is_never_replaced_by_another(halted, data, settings, resume, message):
    before = contents(halted)
    with pytest.raises((ValueError, FileExistsError), match=message):
        train(data, halted, settings, resume=resume)
    assert contents(halted) == before


def test_a_second_run_cannot_enter_a_folder_in_use(story, small, tmp_path):
    def intrude():
        with pytest.raises(BlockingIOError, match="Another run"):
            train([story], tmp_path, small, resume=True)

    train([story], tmp_path, small, on_step=after(1, intrude))
    assert len(read_records(tmp_path)) == 6


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "metrics.jsonl", "tokens/tokens.bin", "tokens/rows.bin"])
@pytest.mark.parametrize("size", [0, 101])
def test_a_truncated_file_is_named(halted, name, size):
    os.truncate(halted / name, size)
    with pytest.raises(ValueError, match=rf"{name} is (cut short|shorter)"):
        train([], halted, resume=True)


def test_a_model_without_its_checkpoint_is_not_trained_over(halted):
    (halted / "checkpoint.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="--from"):
        train([], halted, resume=True)


def test_a_finished_run_can_be_made_longer(halted):
    finished = train([], halted, resume=True)
    assert train([], halted, resume=True) == finished
    assert train([], halted, {"steps": 9}, resume=True).steps == len(read_records(halted)) == 9


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"context": 100_000}, "too few"), ({"expansion": 10**9}, "GiB"), ({"device": "tpu"}, "not available")],
)
def test_a_refused_run_leaves_no_folder(story, small, tmp_path, settings, message):
    with pytest.raises((ValueError, MemoryError), match=message):
        train([story], tmp_path / "run", small | settings)
    assert not (tmp_path / "run").exists()


def test_a_run_in_bfloat16_ends_with_its_sample(story, small, tmp_path):
    result = train([story], tmp_path, small | {"precision": "bfloat16", "steps": 1})
    assert (result.precision, bool(result.sample)) == ("bfloat16", True)


def test_a_given_tokenizer_is_used(story, small, tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    train([story], tmp_path / "run", small | {"tokenizer": tmp_path / "tokenizer.json", "vocab_size": 257, "steps": 1})
    assert sg.load(tmp_path / "run").config.vocab_size == tokenizer.vocab_size > 257


def test_tensorboard_shows_each_step_once_after_a_resume(story, small, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    with pytest.raises(PowerCut):
        train([story], tmp_path, small | {"tensorboard": True}, on_step=after(3, cut_power))
    train([], tmp_path, resume=True)
    events = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([record["loss"] for record in read_records(tmp_path)])


def test_a_copy_of_the_text_does_not_leak_into_the_validation(story, small, tmp_path):
    copy = shutil.copy(story, tmp_path / "story (1).txt")
    train([story, copy], tmp_path / "both", small)
    train([story], tmp_path / "one", small)
    assert outcome(tmp_path / "both") == outcome(tmp_path / "one")
