"""Several real processes against one. The checks that run inside them are in the `*_checks` modules."""

import json
import os
import shutil
import signal
import time

import pytest
import torch
from torch.testing import assert_close

import sparsegate as sg
from sparsegate.parallel import load_shards
from sparsegate.parallel.world import World
from sparsegate.training import train
from sparsegate.training.checkpoint import load_checkpoint
from sparsegate.training.metrics import read_records
from tests.parallel import ranks
from tests.parallel.numbered import check_numbered, unnumbered
from tests.training.conftest import no_plots, small, story  # noqa: F401
from tests.training.test_run import PowerCut, after, cut_power, outcome

pytestmark = pytest.mark.usefixtures("no_plots")

MOE = {"num_experts": 8, "top_k": 2, "balance_loss": 0.1, "bias_rate": 0.01, "init_std": 0.2}
TUNING = {"batch_size": 4, "micro_batch_size": 2, "steps": 2, "learning_rate": 0.01, "valid_tokens": 48, "context": 16}
EXACT = {"precision": "float32"}  # auto may take bf16, whose rounding depends on how a batch is split


def assert_same_run(actual, expected):
    for key in ("step", "tokens", "loss", "grad_norm", "valid_loss", "initial_valid_loss", "max_vio"):
        ours, theirs = ([record[key] for record in read_records(run) if key in record] for run in (actual, expected))
        assert ours == pytest.approx(theirs, rel=1e-3), key
    ids = torch.arange(40, 50)[None]
    assert_close(sg.load(actual)(ids), sg.load(expected)(ids), rtol=0.01, atol=0.01)


@pytest.mark.parametrize(("count", "checks"), [(2, "everything"), (4, "what_depends_on_the_layout")])
def test_sharded_layers_equal_those_of_one_process(tmp_path, count, checks):
    ranks.run(count, ranks.check, tmp_path, f"layer_checks.{checks}", f"loop_checks.{checks}")


def test_the_balancer_works_under_ddp_and_fsdp(tmp_path):
    checks = (
        "two_ranks_train_as_one",
        "a_rank_may_leave_experts_idle_or_have_no_tokens",
        "quantised_weights_survive_ddp",
    )
    ranks.run(2, ranks.check, tmp_path, *(f"wrapper_checks.{check}" for check in checks))


def take_two_jobs():
    for job in range(2):
        with World.joined(60, "") as world:
            assert world.gather((job, world.rank)) == [(job, 0), (job, 1)]
        time.sleep(0.2 * world.rank)  # the main rank comes first, and finds only what the last job left in the store


def test_a_script_under_torchrun_may_run_one_job_after_another():
    ranks.run(2, take_two_jobs)


def test_two_and_four_ranks_train_as_one_process_and_take_up_each_others_checkpoints(story, small, tmp_path):  # noqa: F811
    data, settings = [shutil.copy(story, tmp_path)], small | EXACT | {"preset": "deepseek-v3", "moe": MOE}
    train(data, tmp_path / "one", settings)
    with pytest.raises(PowerCut):
        train(data, tmp_path / "one, halted", settings, on_step=after(3, cut_power))
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/config.json").write_text('{"model_type": "gpt_oss"}')
    sg.load(tmp_path / "one", "bfloat16").save(tmp_path / "narrow")
    train(data, tmp_path / "mixtral", settings | {"preset": "mixtral", "moe": {}, "steps": 1})
    published = TUNING | EXACT | {"from_model": str(sg.export(tmp_path / "mixtral", tmp_path / "published"))}
    tunings = {
        "published": published,
        "adapter": published | {"lora": 2},
        "full": TUNING | EXACT | {"from_model": str(tmp_path / "narrow"), "freeze": ["router"]},
        "lora": TUNING | EXACT | {"from_model": str(tmp_path / "one"), "lora": 2},
    }
    (tmp_path / "settings.json").write_text(json.dumps(settings))
    (tmp_path / "tunings.json").write_text(json.dumps(tunings))

    ranks.run(2, ranks.check, tmp_path, "run_checks.on_two_ranks")
    ranks.run(4, ranks.check, tmp_path, "run_checks.on_four_ranks")

    model, optimizer = unnumbered()
    load_checkpoint(tmp_path / "numbered", model, optimizer)
    check_numbered(model, optimizer, torch.arange(8))
    check_numbered(sg.load(tmp_path / "numbered model"), None, torch.arange(8))

    check_that_a_damaged_shard_is_named(tmp_path / "two, halted", tmp_path / "damaged")
    train([], tmp_path / "two, halted", resume=True)
    for name in ("two", "one, then two", "two, then four", "two, halted", "full"):
        assert_same_run(tmp_path / name, tmp_path / "one")
    train(data, tmp_path / "one row, alone", settings | {"batch_size": 1, "steps": 2})
    assert_same_run(tmp_path / "one row", tmp_path / "one row, alone")
    for name, tuning in tunings.items():
        train(data, tmp_path / f"{name}, one", tuning)
        assert_same_run(tmp_path / f"{name}, two", tmp_path / f"{name}, one")
    assert outcome(tmp_path / "noisy, resumed") == outcome(tmp_path / "noisy")

    for record in read_records(tmp_path / "two"):
        assert sum(record["rank_load"]) == 2 * 2 * 4 * 16  # layers, choices, rows, tokens
        assert [sent > 0 for sent in record["rank_bytes_sent"]] == [True, True]
    assert [folder.name for folder in (tmp_path / "two").glob("shards-*")] == ["shards-6"]
    assert {file.suffix for file in (tmp_path / "two/shards-6").iterdir()} == {".safetensors"}
    assert not list((tmp_path / "two, halted").glob("shards-*"))


def test_lora_on_a_quantised_base_trains_on_two_ranks_as_on_one(story, small, tmp_path):  # noqa: F811
    data, sizes = [shutil.copy(story, tmp_path)], {"d_model": 32, "moe": MOE | {"d_expert": 32}, "steps": 1}
    train(data, tmp_path / "base", small | EXACT | sizes)
    base = sg.quantize(tmp_path / "base", tmp_path / "int4", "int4")
    tuning = TUNING | EXACT | {"from_model": str(base), "lora": 2}
    tunings = {f"{count} expert ranks": tuning | {"expert_parallel": count} for count in (1, 2)}
    (tmp_path / "settings.json").write_text("{}")
    (tmp_path / "tunings.json").write_text(json.dumps(tunings))
    ranks.run(2, ranks.check, tmp_path, "run_checks.models_are_fine_tuned")
    train(data, tmp_path / "one", tuning)
    for name in tunings:
        assert_same_run(tmp_path / f"{name}, two", tmp_path / "one")
        saved, stored = (
            sg.load(each).blocks[1].feed_forward.experts.down for each in (tmp_path / f"{name}, two", base)
        )
        assert torch.equal(saved.blocks, stored.blocks)


def check_that_a_damaged_shard_is_named(run, copy):
    shutil.copytree(run, copy)
    shard = sorted((copy / "shards-2").iterdir())[0]
    for damage in (lambda: os.truncate(shard, 100), shard.unlink):
        damage()
        with pytest.raises(ValueError, match=f"{shard.name} is missing, cut short"):
            train([], copy, resume=True)
    with pytest.raises(ValueError, match="has no whole"):
        load_shards(copy / "shards-2", {"model/embedding": sg.load(copy).embedding.detach().clone()})


@pytest.mark.parametrize(("fate", "timeout"), [(signal.SIGKILL, 600), (signal.SIGSTOP, 5)])
def test_a_rank_that_dies_or_stalls_ends_the_job_and_the_run_resumes(story, small, tmp_path, fate, timeout):  # noqa: F811
    run, settings = tmp_path / "run", small | {"steps": 100_000, "timeout": timeout}
    options = ["--out", run, "--expert-parallel", 2, *(f"--set={key}={value}" for key, value in settings.items())]
    with ranks.started(2, ranks.command, tmp_path, "train", story, *options) as (lead, other):
        ranks.wait_until(lambda: (run / "config.json").exists() or not lead.is_alive())
        os.kill(other.pid, fate)
        lead.join(timeout=60)
        assert lead.exitcode == 1
    said = (tmp_path / "stderr 0").read_text()
    assert "2 ranks  max/mean rank load" in said
    assert said.splitlines()[-1].startswith("Error: Rank 0 lost contact with another rank")
    assert not (tmp_path / "stderr 1").read_text()

    steps = len(read_records(run)) + 1
    assert train([], run, {"steps": steps}, resume=True).steps == steps
    assert [record["step"] for record in read_records(run)] == list(range(1, steps + 1))


def test_a_collective_that_anothers_timeout_closed_is_a_lost_rank():
    with pytest.raises(ConnectionError, match="lost contact"), World.joined(5, ""):
        raise RuntimeError("Application timeout caused pair closure")


def test_one_process_is_told_how_to_start_more(story, small, tmp_path):  # noqa: F811
    with pytest.raises(ValueError, match="torchrun --nproc-per-node 2"):
        train([story], tmp_path / "run", small | {"expert_parallel": 2})
    assert not (tmp_path / "run").exists()
