import json

import pytest

from sparsegate.training import compare, train
from sparsegate.training.comparison import steps_to_reach
from sparsegate.training.metrics import read_records

pytestmark = pytest.mark.usefixtures("no_plots")


def test_a_comparison_trains_each_run_as_train_would_and_resumes(story, small, tmp_path):
    variants = {
        "tight": {"preset": "switch", "moe": {"capacity_factor": 0.5}, "seed": 1},
        "hot": {"learning_rate": 1e38},
    }
    settings, out, seen = small | {"variants": variants, "moe": {"num_experts": 8}}, tmp_path / "all", []

    def stop_in_second_run(progress):
        if (progress.name, progress.record["step"]) == ("mixtral", 3):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compare([story], out, ["mixtral"], settings, on_step=stop_in_second_run)
    with pytest.raises(ValueError, match="steps=7, not 6"):
        compare([], out, [], {"steps": 7}, resume=True)
    result = compare([], out, ["hash"], resume=True, on_step=lambda p: seen.append((p.name, p.record["step"])))
    assert seen[0] == ("mixtral", 3)
    assert [path.parent for path in out.rglob("tokens.bin")] == [out / "tokens"]
    assert json.loads((out / "results.json").read_text())["runs"] == result.runs
    assert (out / "comparison.png").read_bytes().startswith(b"\x89PNG")

    runs = {run["name"]: run for run in result.runs}
    assert list(runs) == ["dense", "mixtral", "tight", "hot", "hash"]
    assert len({tuple(run) for run in result.runs}) == 1
    assert (runs["dense"]["steps_to_dense_loss"], runs["dense"]["max_vio"]) == (6, None)
    assert runs["hash"]["active_parameters"] == runs["dense"]["active_parameters"] < runs["hash"]["total_parameters"]
    assert runs["tight"]["dropped_share"] >= 0.5
    assert runs["mixtral"]["dropped_share"] == 0 < runs["mixtral"]["logit_rms"]
    assert runs["hot"]["valid_loss"] is None
    assert "diverged" in runs["hot"]["error"]
    loads = [layer["load"] for layer in read_records(out / "mixtral")[-1]["layers"]]
    assert runs["mixtral"]["max_over_mean_load"] == pytest.approx(sum(8 * max(load) for load in loads) / 2)
    assert runs["hash"]["d_expert"] == 2 * runs["mixtral"]["d_expert"]  # both gated, though the preset's are not
    moe = {"num_experts": 8, "capacity_factor": 0.5, "activation": "swiglu"}
    alone = train([story], tmp_path / "alone", small | variants["tight"] | {"moe": moe})
    assert runs["tight"]["valid_loss"] == alone.valid_loss


@pytest.mark.parametrize(
    ("presets", "variants", "message"),
    [
        ([], {}, "nothing to compare"),
        (["mixtral", "swich"], {}, "no preset 'swich'"),
        ([], {"long": {"context": 32}}, "same tokens"),
        ([], {"../up": {}}, "cannot name"),
        ([], {"a": {"moe": {"topk": 2}}}, "In the run a: topk"),
        ([], {"a": 3}, "table of settings"),
    ],
)
def test_every_run_is_checked_before_any_starts(story, small, tmp_path, presets, variants, message):
    with pytest.raises(ValueError, match=message):
        compare([story], tmp_path / "all", presets, small | {"variants": variants})
    assert not (tmp_path / "all").exists()


@pytest.mark.parametrize(("target", "expected"), [(5, 10), (3.5, 15), (2, 30), (1.9, None)])
def test_steps_to_a_loss_are_interpolated_between_validations(target, expected):
    assert steps_to_reach([10, 20, 30], [4, 3, 2], target) == expected
