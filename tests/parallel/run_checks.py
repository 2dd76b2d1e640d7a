"""Runs and checkpoints on several ranks. They leave folders, which the next set of ranks and the tests take up."""

import errno
import json
import shutil
import signal
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from sparsegate.parallel import shard
from sparsegate.training import compare, plots, save_model, summary, train
from sparsegate.training.checkpoint import TrainState, load_checkpoint, save_checkpoint
from tests.parallel.numbered import check_numbered, numbered, unnumbered
from tests.parallel.ranks import FSDP
from tests.training.test_run import PowerCut, after, cut_power

RANK, SIZE = dist.get_rank(), dist.get_world_size()
# The plot and the sample would take longer than these runs.
plots.plot_run, summary._SAMPLE_TOKENS = lambda records, file: None, 3


def given(folder):
    return [folder / "story.txt"], json.loads((folder / "settings.json").read_text())


def copied(source, target):
    if RANK == 0:
        shutil.copytree(source, target)
    dist.barrier()
    return target


def numbered_experts_are_saved(folder):
    model, optimizer = numbered(lambda model: shard(model, init_device_mesh("cpu", (SIZE,))))
    (folder / "numbered").mkdir(exist_ok=True)
    save_checkpoint(folder / "numbered", model, optimizer, TrainState(step=1))
    with patch("sparsegate.parallel.storage._PIECE_NUMBERS", 100):
        save_model(model, folder / "numbered model")


def numbered_experts_are_loaded(folder):
    model, optimizer = unnumbered(lambda model: shard(model, init_device_mesh("cpu", (SIZE,)), fsdp=FSDP))
    load_checkpoint(folder / "numbered", model, optimizer)
    check_numbered(model, optimizer, torch.arange(8).chunk(SIZE)[RANK])


def runs_start(folder):
    data, settings = given(folder)
    result = train(data, folder / "two", settings)
    assert (result.ranks, result.expert_parallel) == (2, 2)
    with pytest.raises(PowerCut):
        train(data, folder / "two, halted", settings | {"fsdp": FSDP}, on_step=after(3, cut_power))
    train([], copied(folder / "one, halted", folder / "one, then two"), resume=True)
    train(data, folder / "one row", settings | {"batch_size": 1, "steps": 2, "expert_parallel": 1})


def a_signal_to_one_rank_stops_all_and_a_noisy_run_resumes(folder):
    data, settings = given(folder)
    settings |= {"preset": "shazeer", "moe": {"num_experts": 8}, "batch_size": 5, "steps": 4}
    train(data, folder / "noisy", settings)
    stop = after(1, lambda: RANK and signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        train(data, folder / "noisy, resumed", settings, on_step=stop)
    train([], folder / "noisy, resumed", resume=True)


def a_full_disk_on_one_rank_is_reported_by_all(folder):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    def full_after_a_piece(path, tensors, *_):
        full(next(iter(tensors["blocks.0.feed_forward.experts.up"].pieces())))

    run = copied(folder / "two, halted", folder / "full")
    for rank, name, fault in [
        (1, "safetensors.torch.save", full),
        (0, "sparsegate.models.lazy_checkpoint.write_safetensors", full_after_a_piece),
    ]:
        with pytest.MonkeyPatch.context() as patcher:
            if rank == RANK:
                patcher.setattr(name, fault)
            with pytest.raises(OSError, match=r"Could not write in .*No space left"):
                train([], run, resume=True)
        assert RANK or len(list(run.glob("shards-*"))) == 1
    train([], run, resume=True)


def models_are_fine_tuned(folder):
    data, _ = given(folder)
    for name, tuning in json.loads((folder / "tunings.json").read_text()).items():
        train(data, folder / f"{name}, two", tuning)


def what_cannot_work_is_refused_before_any_work(folder):
    data, settings = given(folder)
    ours, theirs = {"from_model": folder / "one"}, {"from_model": folder / "theirs"}
    for changes, message in [
        (settings | {"expert_parallel": 2, "moe": {"num_experts": 9}}, "num_experts=9 does not divide over 2"),
        (settings | {"expert_parallel": 4}, "does not divide the 2 process"),
        (settings | {"expert_parallel": 2, "preset": "dense", "moe": {}}, "a dense model has no experts"),
        (ours | {"expert_parallel": 2, "lora": 2, "quantize": "int8"}, "sparsegate quantize"),
        (ours | {"fsdp": True, "lora": 2}, "fsdp=true is for"),
        (theirs | {"expert_parallel": 2}, "runs in transformers"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(data, folder / "refused", changes)
        dist.barrier()
        assert not (folder / "refused").exists()
        dist.barrier()
    with pytest.raises(FileNotFoundError, match="Rank 1 does not see the folder"):
        train(data, folder / f"disk {RANK}", settings)
    with pytest.raises(OSError, match="already holds a run"):
        train(data, folder / "two", settings)
    with pytest.raises(ValueError, match="compare runs in one process"):
        compare(data, folder / "refused", ["mixtral"])


def the_sample_of_the_docs_runs():
    page = (Path(__file__).parents[2] / "docs/distributed.md").read_text()
    exec(page.partition("```python")[2].partition("```")[0], names := {})
    assert names["balancer"].metrics()[0]["tokens"] == 4 * 4 * 16


def on_two_ranks(folder):
    numbered_experts_are_saved(folder)
    numbered_experts_are_loaded(folder)
    runs_start(folder)
    a_signal_to_one_rank_stops_all_and_a_noisy_run_resumes(folder)
    a_full_disk_on_one_rank_is_reported_by_all(folder)
    models_are_fine_tuned(folder)
    what_cannot_work_is_refused_before_any_work(folder)


def on_four_ranks(folder):
    the_sample_of_the_docs_runs()
    numbered_experts_are_loaded(folder)
    train(
        [], copied(folder / "two, halted", folder / "two, then four"), {"expert_parallel": 2, "fsdp": FSDP}, resume=True
    )
