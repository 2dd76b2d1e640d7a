"""A pruned model against the whole one with the removed experts' router logits masked."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

import sparsegate as sg
from sparsegate.checkpoints import Source
from sparsegate.hf.introspection import find_blocks
from sparsegate.layers.routers import base, noisy
from sparsegate.surgery.cutting import plan_cut
from sparsegate.surgery.saliency import best
from tests.checkpoints.samples import IDS, distance, edit_config, our_model, their_model
from tests.hf.families import EXPERTS, tiny_config, tiny_model, tokens

pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")

MASK = -1e4
# One for each way of storing experts or of routing to them.
KINDS = ["mixtral", "granitemoe", "qwen2_moe", "deepseek_v3", "gpt_oss", "ernie4_5_moe", "gemma4_text", "inkling_text"]
KINDS += ["ergo", "longcat_flash", "nemotron_h", "granitemoehybrid"]


def cut_at_random(folder, keep, **options):
    """Write `folder / "out"` from `folder / "in"`, and give the experts that were removed from each layer."""
    cut = plan_cut(Source(str(folder / "in")), keep, None, **options)
    kept = best(torch.rand(cut.layers, cut.experts), keep, cut.groups)
    (folder / "out").mkdir()
    cut.apply(kept).write(folder / "out", lambda done, total: None)
    return [sorted(set(range(cut.experts)) - set(layer)) for layer in kept.tolist()]


class Masking(TorchFunctionMode):
    """Masks the results of products with the routers' matrices, and the routing biases."""

    def __init__(self, model, removed):
        super().__init__()
        self.masks = []
        for block, gone in zip(find_blocks(model), removed, strict=True):
            for name, weight in block.module.state_dict().items():
                if name.endswith(("correction_bias", "expert_bias", "balancing_biases")):
                    weight[..., gone] = MASK
            matrices = [
                each for each in (block.router or block.module.gate).parameters() if each.ndim == 2 and len(each) > 1
            ]
            self.masks.append((matrices[-1], gone))

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.nn.functional.linear:
            for weight, gone in self.masks:
                if args[1].data_ptr() == weight.data_ptr():
                    result[..., gone] = MASK
        return result


def check_against_masking(model, folder, keep, ids):
    removed = cut_at_random(folder, keep)
    pruned, report = AutoModelForCausalLM.from_pretrained(folder / "out", output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        whole = model(ids, use_cache=False).logits
        with Masking(model, removed):
            wanted = model(ids, use_cache=False).logits
        assert distance(whole, wanted) > 1e-4
        assert distance(pruned(ids, use_cache=False).logits, wanted) < 1e-5
        assert distance(sg.load(folder / "out")(ids), wanted) < 1e-5
    return pruned


@pytest.mark.parametrize("family", KINDS)
def test_a_family_of_transformers_equals_itself_masked(family, tmp_path):
    model = tiny_model(family, "eager")
    model.save_pretrained(tmp_path / "in")
    check_against_masking(model, tmp_path, 6, tokens())


@pytest.mark.parametrize("saving", [{"save_original_format": False}, {"max_shard_size": "100KB"}], ids=str)
def test_stacked_and_sharded_files_and_a_top_k_above_what_remains(saving, tmp_path):
    model = their_model("qwen3_moe", num_experts_per_tok=4)
    model.save_pretrained(tmp_path / "in", **saving)
    assert check_against_masking(model, tmp_path, 3, IDS).config.num_experts_per_tok == 3


def test_layers_that_only_draft_tokens_are_left_out_and_other_unused_weights_stay(tmp_path, caplog):
    tiny_model("deepseek_v3", "eager").save_pretrained(tmp_path / "in")
    edit_config(tmp_path / "in", num_nextn_predict_layers=1)
    weights = load_file(file := tmp_path / "in/model.safetensors")
    drafting = {name.replace(".3.", ".4.", 1): each.clone() for name, each in weights.items() if "layers.3." in name}
    save_file(weights | drafting | {"visual.weight": torch.ones(EXPERTS)}, file)
    cut_at_random(tmp_path, 4)
    written = load_file(tmp_path / "out/model.safetensors")
    assert len(written["visual.weight"]) == EXPERTS
    assert not written.keys() & drafting.keys()
    assert json.loads((tmp_path / "out/config.json").read_text())["num_nextn_predict_layers"] == 0
    assert "Leaving out" in caplog.text


@pytest.mark.parametrize(
    ("preset", "moe", "keep", "in_transformers"),
    [
        ("mixtral", {}, 12, True),
        ("olmoe", {}, 5, True),  # of which a token wants 8
        ("deepseek-moe", {}, 10, True),  # shared experts, and 4 devices
        ("deepseek-v3", {"num_groups": 4, "top_groups": 2, "top_k": 3}, 12, False),
        ("deepseek-v3", {"num_groups": 4, "top_groups": 2, "top_k": 6}, 8, False),
        ("shazeer", {}, 7, False),
        ("expert-choice", {}, 9, False),
    ],
    ids=str,
)
def test_our_model_equals_itself_masked(preset, moe, keep, in_transformers, tmp_path, monkeypatch):
    model = our_model(preset, moe, num_layers=3, dense_layers=[1])
    routers = [model.blocks[layer].feed_forward.router for layer in (0, 2)]
    for buffer in (each for router in routers for each in router.buffers() if each.is_floating_point()):
        buffer.uniform_(0, 0.2).add_(0.01)
    model.save(tmp_path / "in")
    removed = dict(zip((router.weight for router in routers), cut_at_random(tmp_path, keep), strict=True))
    pruned = sg.load(tmp_path / "out")(IDS)
    if in_transformers:
        assert distance(AutoModelForCausalLM.from_pretrained(tmp_path / "out")(IDS).logits, pruned) < 1e-5
    else:
        assert "format_version" in (tmp_path / "out/config.json").read_text()

    for router in routers:
        if getattr(router, "bias", None) is not None:
            router.bias[removed[router.weight]] = MASK
    for module in (base, noisy):
        masked = lambda _, x, weight: (x @ weight.T).index_fill(1, torch.tensor(removed[weight]), MASK)  # noqa: E731
        monkeypatch.setattr(module, "project", masked)
    assert distance(pruned, model(IDS)) < 1e-5


def test_a_hierarchical_router_keeps_its_groups_and_their_remaining_rows(tmp_path):
    model = our_model("shazeer-hierarchical", {"num_groups": 4})
    model.save(tmp_path / "in")
    removed = cut_at_random(tmp_path, 12)[0]
    kept = [expert for expert in range(16) if expert not in removed]
    old, new = (each.blocks[0].feed_forward.router for each in (model, sg.load(tmp_path / "out")))
    assert [expert // 4 for expert in removed] == [0, 1, 2, 3]
    assert torch.equal(new.group_weight, old.group_weight)
    assert torch.equal(new.weight, old.weight[kept])
    assert torch.equal(new.noise_weight, old.noise_weight[kept])


def test_a_quantised_model_stays_quantised_bit_for_bit(tmp_path):
    our_model().save(tmp_path / "floats")
    sg.quantize(tmp_path / "floats", tmp_path / "in", "int4")
    removed = cut_at_random(tmp_path, 12)[1]
    old, new = (sg.load(tmp_path / name).blocks[1].feed_forward.experts.up for name in ("in", "out"))
    assert torch.equal(new, old[[expert for expert in range(16) if expert not in removed]])


@pytest.mark.parametrize(
    ("family", "size", "reason"),
    [
        ("llama", {}, "it is dense"),
        ("jetmoe", {}, "outside transformers' experts interface"),
        ("deepseek_v4", {}, "fixed table"),
        ("deepseek_v3", {"keep": 5}, "keep from 4 to 6, in steps of 2"),
        ("mixtral", {"keep": 8}, "keep=8 does not suit"),
        ("mixtral", {"keep": 1}, "keep from 2 to 7"),
        ("mixtral", {"remove": 0.01}, "remove=0.01 leaves 8"),
        ("mixtral", {"remove": 25}, "not a share"),
        ("mixtral", {"remove": 0.5, "keep": 4}, "give one of them"),
    ],
    ids=str,
)
def test_what_cannot_be_pruned_is_refused_from_the_config_alone(family, size, reason, tmp_path):
    tiny_config(family).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=reason):
        sg.prune(tmp_path, tmp_path / "out", tmp_path / "config.json", **size)
    assert not (tmp_path / "out").exists()


def test_a_config_past_a_limit_is_refused_before_it_is_built(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mixtral", "num_hidden_layers": 1000000}')
    with pytest.raises(ValueError, match="the limit is 1,024"):
        sg.prune(tmp_path, tmp_path / "out", tmp_path / "config.json")


@pytest.mark.parametrize(("preset", "reason"), [(None, "is dense"), ("hash", "routes by token id")])
def test_our_models_without_a_choice_of_experts_are_refused(preset, reason, tmp_path):
    our_model(preset).save(tmp_path)
    with pytest.raises(ValueError, match=reason):
        plan_cut(Source(str(tmp_path)), None, None)
